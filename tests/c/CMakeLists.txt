add_library(test_support STATIC support/checking_transport.c support/draw.c support/plans.c support/problem.c
            support/products.c support/reference.c support/solve.c)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(test_support PRIVATE -fopenmp-simd)
target_link_libraries(test_support PUBLIC ringspan_static)

set(RINGSPAN_SWEEP 600 CACHE STRING "How many problems the property test draws")
add_executable(sweep sweep.c)
target_link_libraries(sweep PRIVATE test_support)
add_test(NAME sweep COMMAND sweep ${RINGSPAN_SWEEP})
if(CMAKE_CROSSCOMPILING)
  return()
endif()

if(MPI_C_FOUND)
  add_executable(sweep_mpi sweep_mpi.c ${PROJECT_SOURCE_DIR}/src/mpi/transport.c)
  target_compile_definitions(sweep_mpi PRIVATE RSP_MPI_CHUNK_BYTES=1000)
  target_link_libraries(sweep_mpi PRIVATE test_support MPI::MPI_C)
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

function(ringspan_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support PkgConfig::CMOCKA ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1800)
endfunction()
