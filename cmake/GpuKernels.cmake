# Compiles a source of kernels into a library: with nvcc, or for the emulator with the C++ compiler.

# ringspan_add_kernel(NAME LIBRARY SOURCE GENCODE [DEFINITIONS...])
function(ringspan_add_kernel name library source gencode)
  add_library(${name} OBJECT ${source})
  target_link_libraries(${name} PRIVATE ringspan_cuda_headers)
  target_include_directories(${name} PRIVATE $<TARGET_PROPERTY:${library},INCLUDE_DIRECTORIES>)
  target_compile_definitions(${name} PRIVATE ${ARGN})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${name}>)
  if(RINGSPAN_CUDA STREQUAL "EMULATED")
    set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
    target_compile_options(${name} PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing)
  else()
    # Without exceptions or guarded statics, nothing needs the C++ library.
    target_compile_options(${name} PRIVATE -gencode=${gencode} -Xfatbin=-compress-all
                           -Xcompiler=-fno-exceptions,-fno-threadsafe-statics)
    if(RINGSPAN_TESTS)
      file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/ptxas)
      set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/tests/cuda/keep-ptxas-report
                   ${PROJECT_BINARY_DIR}/ptxas/${name}.txt)
    endif()
  endif()
endfunction()

# Code for sm_80 also runs on sm_86 to sm_89, and the driver compiles the PTX for what came after sm_100.
set(RINGSPAN_PORTABLE_GPUS "arch=compute_80,code=[sm_80,sm_90,sm_100,compute_80]")
