# Finds what RINGSPAN_CUDA needs: nvcc and the CUDA runtime, and for ON also cuDNN, its frontend and NCCL.
# CUDACXX, CUDAToolkit_ROOT and CMAKE_PREFIX_PATH say where. AUTO becomes KERNELS or OFF.
set(oldest_toolkit 12.8)
add_library(ringspan_cuda_headers INTERFACE)

if(RINGSPAN_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE version)
    string(REGEX MATCH "release ([0-9.]+)" version "${version}")
  endif()
  if(NOT CMAKE_CUDA_COMPILER OR CMAKE_MATCH_1 VERSION_LESS oldest_toolkit)
    set(notice "ringspan is built without its GPU kernels, which need nvcc ${oldest_toolkit} or later on the PATH.")
    message(WARNING ${notice})
    # pip shows a build's output only with -v, so this also goes to the terminal, if there is one.
    execute_process(COMMAND sh -c "echo \"$0\" >/dev/tty" ${notice} ERROR_QUIET)
    set(RINGSPAN_CUDA OFF)
    return()
  endif()
  set(RINGSPAN_CUDA KERNELS)
endif()

foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
enable_language(CXX)
if(RINGSPAN_CUDA STREQUAL "EMULATED")
  set(emulator ${PROJECT_SOURCE_DIR}/tests/cuda/emulator)
  target_include_directories(ringspan_cuda_headers INTERFACE ${emulator}/include ${emulator} ${emulator}/..)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF) # each kernel names its own
if(NOT CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit ${oldest_toolkit} REQUIRED)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # each library names its own
enable_language(CUDA)
find_package(CUDAToolkit ${oldest_toolkit} REQUIRED)
target_include_directories(ringspan_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
if(RINGSPAN_CUDA STREQUAL "KERNELS")
  return()
endif()

# NVIDIA's wheels have only the versioned names.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
target_include_directories(ringspan_cuda_headers SYSTEM INTERFACE ${NCCL_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
