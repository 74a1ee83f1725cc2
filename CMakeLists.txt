cmake_minimum_required(VERSION 3.20)
project(ringspan VERSION 0.1.0 LANGUAGES C)

option(RINGSPAN_PROGRAM "Build the ringspan program" ON)
option(RINGSPAN_TESTS "Build the tests and the benchmark's library" OFF)
option(RINGSPAN_WERROR "Treat warnings as errors" OFF)
set(RINGSPAN_MPI AUTO CACHE STRING "Build the MPI transport: ON, OFF, or AUTO for where MPI is found")
set(RINGSPAN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_compile_definitions(_GNU_SOURCE)
# Without contraction, a multiply and an add are fused only where the source says so.
add_compile_options(-Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes
                    -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(RINGSPAN_WERROR)
  add_compile_options(-Werror)
endif()
if(RINGSPAN_SANITIZE)
  add_compile_options(-g -fsanitize=${RINGSPAN_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RINGSPAN_SANITIZE})
endif()

find_package(Threads REQUIRED)

add_subdirectory(src)
if(RINGSPAN_PROGRAM)
  add_subdirectory(app)
endif()
