# The device and our kernels, which need the CUDA runtime alone.
add_library(ringspan_gpu STATIC device.c gpu.c pass.c tables.c kernels/tensor_map.c)
target_link_libraries(ringspan_gpu PUBLIC ringspan_private_headers ringspan_cuda_headers)

set(portable_gpus ${RINGSPAN_PORTABLE_GPUS})
set(hopper_gpus "arch=compute_90a,code=sm_90a")
ringspan_add_kernel(ringspan_rows ringspan_gpu rows.cu ${RINGSPAN_PORTABLE_GPUS})
target_compile_options(ringspan_rows PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O3>)
ringspan_add_kernel(ringspan_losses ringspan_gpu loss.cu ${RINGSPAN_PORTABLE_GPUS})
if(RINGSPAN_CUDA_FP16)
  set(types bf16 f16)
else()
  set(types bf16)
  target_compile_definitions(ringspan_gpu PRIVATE RSP_WITHOUT_FP16)
endif()
foreach(type IN LISTS types)
  foreach(size 64 128 256)
    foreach(family hopper portable)
      foreach(direction forward backward)
        ringspan_add_kernel(ringspan_${family}_${direction}_${type}_${size} ringspan_gpu kernels/${family}_${direction}.cu ${${family}_gpus}
                   RSP_KERNEL_TYPE=${type} RSP_KERNEL_DIM=${size})
      endforeach()
    endforeach()
  endforeach()
endforeach()

target_sources(ringspan_python PRIVATE ${PROJECT_SOURCE_DIR}/src/python/gpu_binding.c)
target_link_libraries(ringspan_python PRIVATE ringspan_gpu)
target_link_options(ringspan_python PRIVATE LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(NOT RINGSPAN_CUDA STREQUAL "EMULATED")
  target_link_libraries(ringspan_python PRIVATE CUDA::cudart_static)
  target_link_options(ringspan_python PRIVATE LINKER:--as-needed)
endif()
if(RINGSPAN_CUDA STREQUAL "KERNELS" AND NOT RINGSPAN_PROGRAM_CUDA)
  return()
endif()

# The C library around them, with NCCL and cuDNN. The tests also link this part against the emulator.
add_library(ringspan_cuda_host OBJECT api.c context.c objective.c self_check.c cudnn/calls.c cudnn/cudnn.c cudnn/device.c
            cudnn/lowered.c transport/transport.c transport/nccl.c transport/one_gpu.c)
target_link_libraries(ringspan_cuda_host PRIVATE ringspan_private_headers ringspan_cuda_headers)

# For the program, which has no cuDNN and brings its own way to NCCL.
add_library(ringspan_cuda_static STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:ringspan_cuda_host> cudnn/absent.c)
target_link_libraries(ringspan_cuda_static PRIVATE ringspan_gpu $<TARGET_FILE:ringspan_static>) # in this order
add_dependencies(ringspan_cuda_static ringspan_static)
if(NOT RINGSPAN_CUDA STREQUAL "EMULATED")
  target_link_libraries(ringspan_cuda_static PRIVATE CUDA::cudart_static)
endif()
if(NOT RINGSPAN_CUDA STREQUAL "ON")
  return()
endif()

add_library(ringspan_cudnn OBJECT cudnn/graph.cpp)
target_link_libraries(ringspan_cudnn PRIVATE ringspan_private_headers ringspan_cuda_headers)
target_include_directories(ringspan_cudnn SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
target_compile_definitions(ringspan_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# The frontend only describes graphs, and optimising it takes minutes.
target_compile_options(ringspan_cudnn PRIVATE -O0)

# libringspan exports only its public functions, so this library takes its own copies of the private ones that
# it calls. They keep no state. The error text is the exception, and stays libringspan's.
add_library(ringspan_private STATIC "$<FILTER:$<TARGET_OBJECTS:ringspan_objects>,EXCLUDE,core/error\\.c>" ${kernels})
set_target_properties(ringspan_private PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(ringspan_private INTERFACE ringspan)

add_library(ringspan_cuda SHARED $<TARGET_OBJECTS:ringspan_cuda_host> $<TARGET_OBJECTS:ringspan_cudnn>)
target_link_libraries(ringspan_cuda PRIVATE $<BUILD_INTERFACE:ringspan_gpu> $<BUILD_INTERFACE:ringspan_private> ${CUDNN_LIBRARY} m
                      PUBLIC ringspan CUDA::cudart ${NCCL_LIBRARY})
target_include_directories(ringspan_cuda SYSTEM INTERFACE ${NCCL_INCLUDE_DIR})
set_target_properties(ringspan_cuda PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_link_options(ringspan_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs=ALL
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
