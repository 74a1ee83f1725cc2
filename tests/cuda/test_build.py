"""What nvcc made of our kernels, which `make test-cuda` reads without a GPU."""

import ctypes
import re
import subprocess
import sys

import manual
import pytest
from program import BUILD, FULL, PROGRAM, REPOSITORY, assert_fails, run

ARCHITECTURES = {"hopper": ["sm_90a"], "portable": ["sm_100", "sm_80", "sm_90"]}
LIBRARY = BUILD / "libringspan_python.so"


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("type_", ["bf16", "f16"] if FULL else ["bf16"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_plain_kernels_spill_nothing_and_general_ones_little(family, direction, type_, size):
    report = (BUILD / f"ptxas/ringspan_{family}_{direction}_{type_}_{size}.txt").read_text()
    assert "serialized" not in report and "ignored" not in report
    kernels = re.findall(
        r"variant(\d)\w+' for '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", report, re.S
    )
    assert sorted(kernel[:2] for kernel in kernels) == [(v, a) for v in "01" for a in ARCHITECTURES[family]]
    for general, _, stack, registers in kernels:
        assert int(stack) <= 16 * int(general)
        assert family != "hopper" or registers == "168"  # with fewer, setmaxnreg would wait for ever


@pytest.mark.parametrize(
    "source", [f"app_{path.stem}" for path in REPOSITORY.glob("app/gpu/*.cu")] + ["losses"]
)
def test_the_programs_kernels_spill_nothing(source):
    kernels = re.findall(
        r"for '(sm_\w+)'.*?(\d+) bytes stack frame",
        (BUILD / f"ptxas/ringspan_{source}.txt").read_text(),
        re.S,
    )
    assert sorted(set(kernels)) == [(architecture, "0") for architecture in ARCHITECTURES["portable"]]


def test_the_program_needs_no_library_of_cuda_and_says_why_it_finds_no_gpu():
    assert not re.search(
        "cuda|cublas|nccl",
        " ".join(re.findall(r"NEEDED.*", subprocess.check_output(["readelf", "-d", PROGRAM], text=True))),
    )
    assert_fails(
        run("verify", "--model", "any", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": "-1"}),
        "finds no GPU",
    )


def test_all_that_the_program_loads_later_is_in_the_real_libraries():
    names = re.findall(
        r"^(?:IN_\w+\(|FORWARD\(.*?\*, )(\w+)", (REPOSITORY / "app/gpu/libraries.c").read_text(), re.M
    )
    folder = re.findall(
        r"RUNPATH.*\[([^:\]]+)", subprocess.check_output(["readelf", "-d", PROGRAM], text=True)
    )[0]
    cublas, nccl = (ctypes.CDLL(f"{folder}/lib{name}.so") for name in ("cublasLt", "nccl"))
    assert len(names) > 20 and all(
        hasattr(nccl if name.startswith("nccl") else cublas, name) for name in names
    )


def test_the_packages_library_links_neither_cuda_nor_pytorch():
    needed = re.findall(
        r"NEEDED.*\[(?:lib)?([a-z+]+)", subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    )
    assert "c" in needed and set(needed) <= {"c", "m", "dl", "rt", "pthread", "gcc", "ld"}


def test_the_c_library_exports_only_its_own_functions():
    names = subprocess.check_output(["nm", "-Dj", "--defined-only", BUILD / "libringspan_cuda.so"], text=True)
    header = (REPOSITORY / "include/ringspan/cuda.h").read_text()
    assert set(names.split()) == set(re.findall(r"RSP_API \w+ \*?(\w+)\(", header))


def test_it_serves_cpus_and_says_why_not_a_gpu():
    script = """if True:
        import torch, ringspan
        from ringspan import _gpu
        x = torch.ones(9, 1, 8)
        print(ringspan.attention(x, x, x, ringspan.Plan(ringspan.Mask(9))).mean().item())
        print(_gpu.missing_support(torch.device("cuda", 0)))
    """
    variables = {
        "RINGSPAN_LIBRARY": LIBRARY,
        "PYTHONPATH": REPOSITORY / "python",
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    mean, absence = subprocess.check_output(
        [sys.executable, "-c", script], env=variables, text=True
    ).splitlines()
    assert float(mean) == pytest.approx(1) and "no NVIDIA GPU can be used" in absence


AROUND_A_GPU = """
#include <ringspan/cuda.h>

void use(cudaStream_t stream, ncclComm_t communicator, rsp_cuda *cuda, rsp_mask *mask, rsp_layout *layout,
         int rank, rsp_shape shape, rsp_plan *plan, rsp_cuda_plan *prepared, rsp_qkv in, rsp_tensor out,
         float *lse, rsp_outputs outputs, rsp_qkv gradients) {
    EXCERPT
}

int main(void) {}
"""


def test_the_excerpt_for_a_gpu_builds_with_the_manuals_command(tmp_path):
    (tmp_path / "app.c").write_text(AROUND_A_GPU.replace("EXCERPT", manual.in_language("c")["cuda-1"]))
    (tmp_path / "include").symlink_to(REPOSITORY / "include")
    (tmp_path / "build").mkdir()
    (tmp_path / "build/cuda").symlink_to(BUILD)
    command = "cc app.c " + manual.in_language("sh")["cuda-1"].partition("cc app.c")[2].strip() + " -Werror"
    assert subprocess.run(["bash", "-ec", command], cwd=tmp_path).returncode == 0
