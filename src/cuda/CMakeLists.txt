# All of the library that is plain C. The tests also link it against a checking device.
set(sources attention.c calls.c card.c device.c link.c lowered.c nccl.c one_card.c self_check.c support.c)
add_library(ringspan_cuda_host OBJECT ${sources})
target_link_libraries(ringspan_cuda_host PRIVATE ringspan_headers ringspan_cuda_headers)
if(RINGSPAN_CUDA STREQUAL "CHECKING")
  return()
endif()

add_library(ringspan_cuda_kernels OBJECT fused.cpp rows.cu)
target_link_libraries(ringspan_cuda_kernels PRIVATE ringspan_headers ringspan_cuda_headers)
target_include_directories(ringspan_cuda_kernels SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
target_compile_definitions(ringspan_cuda_kernels PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# The frontend only describes graphs, and optimising it takes minutes.
set_source_files_properties(fused.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_library(ringspan_cuda SHARED $<TARGET_OBJECTS:ringspan_cuda_host> $<TARGET_OBJECTS:ringspan_cuda_kernels>)
target_link_libraries(ringspan_cuda PUBLIC ringspan CUDA::cudart ${NCCL_LIBRARY} PRIVATE ${CUDNN_LIBRARY} m)
target_include_directories(ringspan_cuda SYSTEM INTERFACE ${NCCL_INCLUDE_DIR})
set_target_properties(ringspan_cuda PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_link_options(ringspan_cuda PRIVATE LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
