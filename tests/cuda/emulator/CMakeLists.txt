# CUDA's runtime and a GPU's thread blocks on a CPU. The Python package's library gets these; the program adds NCCL and
# cuBLASLt, and the C tests NCCL and cuDNN.
add_library(ringspan_emulator STATIC launch.c memory.c streams.c barriers.cpp block.cpp copies.cpp tensor_cores.cpp)
target_include_directories(ringspan_emulator PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(ringspan_emulator PRIVATE -ffp-contract=off -fno-strict-aliasing)
set_source_files_properties(tensor_cores.cpp PROPERTIES COMPILE_OPTIONS -march=native)
target_link_libraries(ringspan_emulator PUBLIC ringspan_private_headers ringspan_cuda_headers Threads::Threads m)
target_link_libraries(ringspan_gpu PUBLIC ringspan_emulator)

if(RINGSPAN_PROGRAM)
  add_library(emulated_for_program OBJECT cublas.c nccl.c program.c)
  target_include_directories(emulated_for_program PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/app)
  target_link_libraries(emulated_for_program PRIVATE ringspan_base_headers ringspan_cuda_headers)
  set_source_files_properties(cublas.c PROPERTIES COMPILE_OPTIONS -march=native)
endif()
