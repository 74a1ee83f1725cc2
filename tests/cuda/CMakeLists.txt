# The library's own C code, and the tests' way to it. Below it goes the checking device, or the real one.
add_library(cuda_test_support STATIC cards.c $<TARGET_OBJECTS:ringspan_cuda_host>)
target_include_directories(cuda_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(cuda_test_support PUBLIC RINGSPAN_SWEEP=${RINGSPAN_SWEEP})
target_link_libraries(cuda_test_support PUBLIC test_cases ringspan_cuda_headers)

add_library(checking_device OBJECT checking/fused.c checking/memory.c checking/nccl.c checking/streams.c)
target_link_libraries(checking_device PUBLIC cuda_test_support)

# checked_test(NAME SOURCE [ARGUMENTS...])
function(checked_test name source)
  add_executable(checked_${name} ${source})
  target_link_libraries(checked_${name} PRIVATE checking_device)
  add_test(NAME cuda_${name} COMMAND checked_${name} ${ARGN})
  set_tests_properties(cuda_${name} PROPERTIES TIMEOUT 1800)
endfunction()

function(share_plans target)
  target_sources(${target} PRIVATE shared_plans.c)
  target_link_options(${target} PRIVATE LINKER:--wrap=rsp_fused_build,--wrap=rsp_fused_run)
endfunction()

set(example ${PROJECT_SOURCE_DIR}/examples/cuda_attention.c)
set(benchmark ${PROJECT_SOURCE_DIR}/bench/cuda/attention.c)
checked_test(numbers test_numbers.c)
target_link_options(checked_numbers PRIVATE LINKER:--wrap=rsp_self_check)
checked_test(faults test_faults.c)
target_link_options(checked_faults PRIVATE LINKER:--wrap=rsp_allocate,--wrap=rsp_grow)
# What is meant for real cards runs here too, so that it works on the day there is one.
checked_test(gpu_test test_on_gpu.c 2)
share_plans(checked_gpu_test)
checked_test(example ${example} 3)
add_test(NAME cuda_example_on_one_card COMMAND checked_example 17)
checked_test(benchmark ${benchmark} --small)
if(RINGSPAN_CUDA STREQUAL "CHECKING")
  return()
endif()

function(real_program name source)
  add_executable(${name} ${source} $<TARGET_OBJECTS:ringspan_cuda_kernels>)
  target_link_libraries(${name} PRIVATE cuda_test_support CUDA::cudart ${NCCL_LIBRARY} ${CUDNN_LIBRARY})
endfunction()

real_program(test_on_gpu test_on_gpu.c)
share_plans(test_on_gpu)
real_program(bench_cuda ${benchmark})
real_program(test_plans test_plans.c)
add_library(absent_driver SHARED absent_driver.c)
set_target_properties(absent_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME cuda_plans COMMAND test_plans)
set_tests_properties(cuda_plans PROPERTIES TIMEOUT 1800 ENVIRONMENT
                     "LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}:${CUDAToolkit_LIBRARY_DIR}:$ENV{LD_LIBRARY_PATH}")

add_executable(test_no_card test_no_card.c)
target_include_directories(test_no_card PRIVATE ../c ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_no_card PRIVATE ringspan_cuda PkgConfig::CMOCKA)
add_test(NAME cuda_no_card COMMAND test_no_card)
set_tests_properties(cuda_no_card PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)

add_custom_target(cuda_tests DEPENDS checked_numbers checked_faults checked_gpu_test checked_example checked_benchmark
                  test_on_gpu bench_cuda test_plans absent_driver test_no_card cuda_attention)
