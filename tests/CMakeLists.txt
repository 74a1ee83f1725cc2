# What the tests of the library, the GPU code and the program share.
add_library(test_support STATIC support/checking_transport.c support/draw.c support/plans.c support/problem.c
            support/gemm.c support/reference.c support/solve.c support/verify.c support/verify_lowering.c
            support/verify_work_lists.c)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(test_support PRIVATE -fopenmp-simd)
target_link_libraries(test_support PUBLIC ringspan_static ringspan_private_headers)

set(RINGSPAN_SWEEP 150 CACHE STRING "How many problems the property test draws")
if(NOT CMAKE_CROSSCOMPILING)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET GLOBAL cmocka)
  add_library(test_cases STATIC support/cases.c support/exact.c)
  target_link_libraries(test_cases PUBLIC test_support PkgConfig::CMOCKA)
endif()

# ringspan_test(NAME [LIBRARIES...]) builds test_NAME.c.
function(ringspan_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support PkgConfig::CMOCKA ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1800)
endfunction()

add_subdirectory(library)
if(RINGSPAN_CUDA MATCHES "^(ON|EMULATED)$")
  add_subdirectory(cuda)
endif()
if(RINGSPAN_PROGRAM)
  add_subdirectory(program)
  add_subdirectory(fuzz)
endif()
