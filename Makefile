# A thin layer over CMake that also installs what is missing. CMake alone never installs anything.
#
#   make            build/ringspan, the libraries and the example; with the GPU device where nvcc and NCCL are
#   make demo       fine-tune SmolLM2-135M-Instruct on the README, split over two ranks
#   make cuda       build/cuda/libringspan_cuda.so and its example, where the CUDA toolkit is
#   make emulator   build/emulator/ringspan and libringspan_python.so, whose GPU kernels run on a CPU, for tests
#   make test       a seeded sample of every kind of test; make test-full runs the whole sweeps
#   make test-gpu   check and time our kernels and the program on a GPU. PYTHON= picks the interpreter, and BUILT=1 builds nothing
#   make bench      measure beside the baselines and rewrite docs/performance.md; ONLY="attention ..." picks parts
#   make curves     train from random weights at several degrees, and draw docs/images/degrees.png
#   make format     apply the formatters

MAKEFLAGS += --no-print-directory
# make CUDA=OFF leaves the GPU device out.
CUDA = AUTO
JOBS ?= $(shell nproc)
CACHE = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ringspan
VENV ?= $(CACHE)/venv
FRONTEND_VERSION = 1.18.0
CUDNN_FRONTEND ?= $(CACHE)/cudnn-frontend-$(FRONTEND_VERSION)
PYTHON ?= $(if $(wildcard $(VENV)/bin/python),$(VENV)/bin/python,python3)
DEMO_OUT ?= out/demo-$(shell date +%Y%m%d-%H%M%S)

C_FILES = $(shell find include base src app tests bench examples -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
CUDA_FILES = $(filter app/gpu/% src/cuda/% src/python/gpu_% tests/cuda/% bench/cuda/% examples/cuda_%,$(C_FILES))
HAS_CUDA = $(shell nvcc -E -x c -include cudnn.h -include nccl.h /dev/null >/dev/null 2>&1 && echo yes)
PYTEST = $(VENV)/bin/python -m pytest -q
CTEST = ctest --output-on-failure --no-tests=error
# The checked builds share most of their objects through ccache.
CHECKED = -DRINGSPAN_TESTS=ON -DRINGSPAN_WERROR=ON $(foreach language,C CXX,-DCMAKE_$(language)_COMPILER_LAUNCHER=$(shell command -v ccache))

# $(call cmake,FOLDER,OPTIONS,TARGETS)
cmake = cmake -S . -B $1 --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF $2 >/dev/null && \
	MAKEFLAGS=-s cmake --build $1 -j $(JOBS) $(if $3,--target $3)

.PHONY: all demo test test-full checked-build lint test-library test-program test-pytorch test-project test-address test-thread \
	test-oldest test-emulated test-qemu test-clang cuda cuda-tools cuda-build gpu-build emulator test-cuda test-nvcc test-emulator lint-emulator test-gpu \
	test-gpu-kernels test-gpu-cases test-gpu-memory test-gpu-speed test-gpu-program test-gpu-step test-gpu-package test-gpu-queueing \
	test-gpu-vendor bench curves format clean

all:
	@scripts/install-packages build
	@echo "ringspan: building" >&2
	@$(call cmake,build,-DRINGSPAN_CUDA=$(CUDA) -DRINGSPAN_CUDA_FP16=OFF)
	@echo "ringspan: built build/ringspan" >&2

WITHOUT_PROGRAM = -DRINGSPAN_PROGRAM=OFF -DRINGSPAN_MPI=OFF
WITH_CUDA = -DRINGSPAN_CUDA=ON $(WITHOUT_PROGRAM) -DCUDNN_FRONTEND_INCLUDE_DIR=$(CUDNN_FRONTEND)/include
EMULATED = -DRINGSPAN_CUDA=EMULATED -DRINGSPAN_PROGRAM=ON -DRINGSPAN_MPI=AUTO
NO_CUDA = nvcc is not on the PATH, or finds no cudnn.h or nccl.h

cuda-tools:
	@[ -n "$(HAS_CUDA)" ] || { echo "ringspan: $(NO_CUDA)" >&2; exit 1; }
	@scripts/install-packages cuda
	@scripts/install-cudnn-frontend $(CUDNN_FRONTEND) $(FRONTEND_VERSION)

cuda: cuda-tools
	@$(call cmake,build/cuda,$(WITH_CUDA),cuda_attention)
	@echo "ringspan: built build/cuda/libringspan_cuda.so" >&2

emulator:
	@scripts/install-packages build
	@$(call cmake,build/emulator,$(EMULATED),ringspan_python ringspan_program)
	@echo "ringspan: built build/emulator/ringspan and libringspan_python.so" >&2

demo: all
	build/ringspan train --model HuggingFaceTB/SmolLM2-135M-Instruct --data README.md --out $(DEMO_OUT) \
		--cp 2 --seq-len 2048 --steps 6 --lr 1e-4

# Three at a time on two cores, since the tests of faults mostly wait.
test:
	@scripts/install-packages test
	@scripts/install-python $(VENV)
	@$(MAKE) checked-build
	@$(MAKE) -j 3 --output-sync=target test-program test-pytorch test-project test-emulator test-cuda lint test-address test-library test-thread test-emulated \
		$(if $(RINGSPAN_TEST_FULL),test-qemu test-clang test-oldest)
	@echo "ringspan: all tests passed" >&2

test-full:
	@RINGSPAN_TEST_FULL=1 $(MAKE) test

checked-build:
	$(call cmake,build,$(CHECKED) -DRINGSPAN_MPI=ON -DRINGSPAN_CUDA=OFF)
	$(call cmake,build/mpich,$(CHECKED) -DRINGSPAN_MPI=ON -DMPI_EXECUTABLE_SUFFIX=.mpich,ringspan_program)

# $(call tidy,FOLDER,FILES,OPTIONS). clang-tidy 14 misreads va_list in every file after its first, so each gets a run of its own.
tidy = printf '%s\n' $2 | xargs -n 1 -P $(JOBS) clang-tidy --quiet -p $1 --extra-arg=-fno-caret-diagnostics $3 \
	$(addprefix --extra-arg=,$(ANALYSIS))

# Outside the whole sweeps, the static analyser follows fewer paths than its default of 225,000 steps a function allows.
ANALYSIS = $(if $(RINGSPAN_TEST_FULL),,-Xclang -analyzer-config -Xclang max-nodes=20000)

lint:
	@clang-format --dry-run --Werror $(C_FILES)
	@$(call tidy,build,$(filter-out $(CUDA_FILES),$(filter %.c %.cpp,$(C_FILES))))
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

test-library:
	$(CTEST) --test-dir build $(if $(RINGSPAN_TEST_FULL),,-E peer_shapes)
	$(PYTEST) tests/library

test-project: $(if $(RINGSPAN_TEST_FULL),test-emulator)
	$(PYTEST) tests/project

test-program:
	$(PYTEST) tests/program --ignore=tests/program/gpu

test-pytorch:
	$(PYTEST) tests/pytorch

# The oldest transformers and Accelerate that pyproject.toml allows, in a folder ahead of the environment's own.
# The newer packages behind them announce pytest plugins that the older ones lack.
OLDEST ?= $(CACHE)/oldest
ON_TRANSFORMERS = $(addprefix tests/pytorch/test_,models.py new_families.py router.py vision.py layers.py replicas.py composing.py trainer.py prepare.py prepare_files.py)

test-oldest:
	@scripts/install-python $(VENV) $(OLDEST)
	RINGSPAN_TEST_FULL= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(OLDEST) $(PYTEST) $(ON_TRANSFORMERS)

# Open MPI leaks by design, so the sanitized builds leave it out. The portable kernels are slow to build with
# sanitizers and share their source with the other instruction sets, so only the whole sweeps sanitize them.
SANITIZED = $(CHECKED) -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-O1 -DRINGSPAN_MPI=OFF \
	-DRINGSPAN_PORTABLE_FLAGS=$(if $(RINGSPAN_TEST_FULL),,-fno-sanitize=all)

# The whole sweeps also put the CUDA library and the program's GPU device under the sanitizers, on the emulator.
SANITIZED_CUDA = -DRINGSPAN_CUDA=$(if $(RINGSPAN_TEST_FULL),EMULATED,OFF)

test-address:
	$(call cmake,build/address,$(SANITIZED) $(SANITIZED_CUDA) -DRINGSPAN_SWEEP=40 -DRINGSPAN_SANITIZE='address$(comma)undefined')
	$(CTEST) --test-dir build/address -E 'peer_shapes|cuda_'
	$(if $(RINGSPAN_TEST_FULL),RINGSPAN_TEST_FULL= $(CTEST) --test-dir build/address -R cuda_ -E barriers)
	CUDA_VISIBLE_DEVICES=-1 RINGSPAN_BUILD=build/address $(PYTEST) tests/program -m sanitized -k 'not mpi'
	$(if $(RINGSPAN_TEST_FULL),RINGSPAN_TEST_FULL= RINGSPAN_BUILD=build/address $(PYTEST) tests/program/gpu/test_on_any_gpu.py)

# ThreadSanitizer cannot map its shadow memory under some kernels' address randomisation.
test-thread:
	$(call cmake,build/thread,$(SANITIZED) -DRINGSPAN_SWEEP=10 -DRINGSPAN_SANITIZE=thread,sweep test_group ringspan_program)
	setarch -R $(CTEST) --test-dir build/thread -R 'sweep|group'
	RINGSPAN_BUILD=build/thread setarch -R $(PYTEST) tests/program -k 'must_not_change and not mpi'

# Every instruction set through SIMDe, whatever this processor has: the library's kernels and the model's.
test-emulated:
	$(call cmake,build/emulated,$(CHECKED) -DRINGSPAN_MPI=OFF -DRINGSPAN_EMULATE=ON,sweep ringspan_program)
	build/emulated/sweep 20
	RINGSPAN_BUILD=build/emulated RINGSPAN_TEST_ISAS='avx512 avx2 neon' $(PYTEST) tests/program -k every_instruction_set

test-clang:
	$(call cmake,build/clang,$(CHECKED) -DCMAKE_C_COMPILER=clang -DRINGSPAN_MPI=OFF,sweep ringspan_program fuzz)
	build/clang/sweep 10
	$(PYTEST) tests/fuzz

# Real NEON code, and the choice at run time on a processor without AVX.
test-qemu:
ifeq ($(shell uname -m),x86_64)
	$(call cmake,build/arm,$(CHECKED) --toolchain cmake/aarch64-qemu.cmake -DRINGSPAN_SWEEP=8 \
		-DRINGSPAN_PROGRAM=OFF -DRINGSPAN_MPI=OFF,sweep)
	$(CTEST) --test-dir build/arm
	qemu-x86_64 -cpu Nehalem build/sweep 1
endif

# $(call with_package,FOLDER): lets Python import the package from the checkout, on that build.
with_package = PYTHONPATH=python RINGSPAN_LIBRARY=$1/libringspan_python.so

KERNEL_TESTS = $(addprefix tests/pytorch/test_,kernels.py fine_tuning.py ahead.py \
	$(addprefix no_reads.py::test_,losses_and_sums_over_terms a_models_step_from_shard_to_backward))
NEEDS_TOOLKIT = app/gpu/libraries.c tests/cuda/test_plans.c tests/cuda/test_no_gpu.c tests/cuda/absent_driver.c src/cuda/cudnn/graph.cpp

# clang-tidy 14 cannot read CUDA 13, so it reads the kernels as the emulator builds them, in one or two of their instances.
KERNEL_FLAGS = -- -x c++ -std=c++17 $(addprefix -I$(CURDIR)/,. include src app tests/cuda tests/cuda/emulator tests/cuda/emulator/include)

test-emulator:
	$(call cmake,build/emulator,$(EMULATED) $(CHECKED),cuda_tests ringspan_program)
	$(CTEST) --test-dir build/emulator -R cuda_
	RINGSPAN_BUILD=build/emulator $(PYTEST) $(KERNEL_TESTS)
	RINGSPAN_BUILD=build/emulator $(PYTEST) tests/program/gpu
	@$(MAKE) lint-emulator

lint-emulator:
	@$(call tidy,build/emulator,$(filter-out $(NEEDS_TOOLKIT),$(filter %.c %.cpp,$(CUDA_FILES))))
	@$(foreach size,128 $(if $(RINGSPAN_TEST_FULL),256),printf '%s\n' $(filter %.cu,$(CUDA_FILES)) | xargs -I FILE -P $(JOBS) clang-tidy --quiet FILE \
		$(KERNEL_FLAGS) -DRSP_KERNEL_TYPE=bf16 -DRSP_KERNEL_DIM=$(size) -fno-caret-diagnostics $(ANALYSIS) &&) true

cuda-build: cuda-tools
	$(call cmake,build/cuda,$(WITH_CUDA) $(CHECKED),cuda_tests)

# All that needs the toolkit and no GPU. The fp16 kernels and what goes through cuDNN's frontend take minutes, and
# are for the whole sweeps.
NVCC_SAMPLE = -DRINGSPAN_CUDA_FP16=$(if $(RINGSPAN_TEST_FULL),ON,OFF)

test-cuda:
	@$(if $(HAS_CUDA),$(MAKE) test-nvcc,echo "ringspan: skipping test-cuda: $(NO_CUDA)" >&2)

test-nvcc: cuda-tools
	$(call cmake,build/nvcc,$(WITH_CUDA) -DRINGSPAN_PROGRAM=ON $(CHECKED) $(NVCC_SAMPLE),cuda_tests ringspan_program)
	$(CTEST) --test-dir build/nvcc -R cuda_ $(if $(RINGSPAN_TEST_FULL),,-E plans)
	RINGSPAN_BUILD=build/nvcc $(PYTEST) tests/cuda
	@$(call tidy,build/nvcc,$(filter $(if $(RINGSPAN_TEST_FULL),%,%.c),$(NEEDS_TOOLKIT)))

# A GPU is rare, so each part has a time limit, and one part's failure does not keep the others from running.
# The checks run side by side, and then each benchmark alone.
GPU_CHECKS = $(addprefix test-gpu-,kernels program package queueing cases memory)

test-gpu:
	@$(if $(BUILT),,$(MAKE) -j 1 gpu-build cuda-build)
	@failed=0; $(MAKE) -j --keep-going --output-sync=target BUILT=1 $(GPU_CHECKS) || failed=1; \
		$(MAKE) -j 1 --keep-going BUILT=1 test-gpu-speed test-gpu-step || failed=1; exit $$failed

# The parts in Python need nvcc alone, the program also NCCL, and the tests in C cuDNN and cmocka too.
gpu-build:
	@scripts/install-packages build
	$(call cmake,build/gpu,-DRINGSPAN_PROGRAM=ON -DRINGSPAN_MPI=OFF -DRINGSPAN_CUDA=KERNELS,ringspan_python ringspan_program)

unless_built = $(if $(BUILT),,$1)

# $(call on_gpu,SECONDS). Ranks are threads, which share the GPU. A fault there ends a process's use of it.
on_gpu = RINGSPAN_BUILD=build/gpu RINGSPAN_TEST_DEVICE=cuda timeout -s INT -k 3 $1 $(PYTHON) -u -m pytest -v --tb=short

test-gpu-kernels: $(call unless_built,gpu-build)
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("ringspan: PyTorch finds no GPU")'
	@failed=0; for tests in 'alone and 128' 'alone and not 128' 'not alone'; do \
		$(call on_gpu,40) tests/pytorch/test_kernels.py -k "$$tests" || failed=1; done; exit $$failed

test-gpu-speed: $(call unless_built,gpu-build)
	$(call with_package,build/gpu) timeout 170 $(PYTHON) bench/gpu_kernels.py

# With one GPU there is no NCCL, so the many short runs can load their kernels lazily.
test-gpu-program: $(call unless_built,gpu-build)
	$(if $(filter 1,$(shell nvidia-smi -L | wc -l)),CUDA_MODULE_LOADING=LAZY) $(call on_gpu,120) -s tests/program/gpu/test_on_any_gpu.py

test-gpu-step: $(call unless_built,gpu-build)
	RINGSPAN_BUILD=build/gpu timeout 290 $(PYTHON) bench/gpu_step.py

test-gpu-package: $(call unless_built,gpu-build)
	$(call on_gpu,80) -s $(addprefix tests/pytorch/test_,fine_tuning.py head.py objectives.py recurrent.py)

test-gpu-queueing: $(call unless_built,gpu-build)
	$(call on_gpu,45) tests/pytorch/test_no_reads.py tests/pytorch/test_ahead.py

test-gpu-cases: $(call unless_built,cuda-build)
	timeout 45 build/cuda/test_on_gpu cuda cases
	timeout 45 build/cuda/test_on_gpu cuda 96

# NCCL's start provokes errors of the API on purpose, and the library checks its own.
test-gpu-memory: $(call unless_built,cuda-build)
	@command -v compute-sanitizer >/dev/null || { echo "ringspan: compute-sanitizer is not on the PATH; NVIDIA's full toolkit has it" >&2; exit 1; }
	timeout 50 compute-sanitizer --tool memcheck --track-stream-ordered-races all --report-api-errors no \
		--error-exitcode 1 build/cuda/test_on_gpu cuda 6

# cuDNN from C, and PyTorch's kernels. They compile for each shape, so this takes far longer, and is no part of test-gpu.
test-gpu-vendor: $(call unless_built,gpu-build cuda-build)
	build/cuda/cuda_attention 3
	build/cuda/test_on_gpu cudnn cases
	build/cuda/test_on_gpu cudnn 12
	build/cuda/bench_cuda
	$(call on_gpu,0) tests/pytorch/test_backends.py
	$(call on_gpu,0) tests/pytorch/test_models.py -k 'every_family and (llama or gemma2) or grpo'
	$(call with_package,build/gpu) $(PYTHON) bench/gpu.py

# Variables that tie OpenBLAS to an older processor would weaken that baseline.
bench:
	@scripts/install-packages bench
	@scripts/install-python $(VENV)
	@$(MAKE) checked-build emulator
	$(call cmake,build/mpich,$(CHECKED) -DRINGSPAN_MPI=ON -DMPI_EXECUTABLE_SUFFIX=.mpich,bench_native)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(call with_package,build) $(VENV)/bin/python bench/run.py $(ONLY)

curves: all
	@scripts/install-packages bench
	@scripts/install-python $(VENV)
	PYTHONPATH=python $(VENV)/bin/python bench/degrees.py

format:
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff check --quiet --fix-only .
	$(VENV)/bin/ruff format --quiet .

clean:
	rm -rf build

comma = ,
