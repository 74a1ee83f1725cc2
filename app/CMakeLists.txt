find_package(PkgConfig REQUIRED)
# PCRE2 knows the White_Space property from 10.40, and libcurl takes protocols by name from 7.85.
pkg_check_modules(APP_LIBRARIES REQUIRED IMPORTED_TARGET RapidJSON libpcre2-8>=10.40 libutf8proc libcurl>=7.85
                  libcrypto zlib libzstd>=1.4)
include(${PROJECT_SOURCE_DIR}/cmake/FieldTable.cmake)

# What the program's sources need, except for the library itself.
add_library(ringspan_app_headers INTERFACE)
target_include_directories(ringspan_app_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ringspan_app_headers INTERFACE ringspan_base_headers PkgConfig::APP_LIBRARIES)

# Every source is built once, but for those that are named below.
file(GLOB sources CONFIGURE_DEPENDS */*.c */*.cpp)
list(FILTER sources EXCLUDE REGEX "/(main|cpu_kernels|mpi_job|no_mpi|no_cuda|app/gpu/[^/]*)[.]c$")
add_library(ringspan_app_objects OBJECT ${sources})
target_link_libraries(ringspan_app_objects PRIVATE ringspan_app_headers)
# RapidJSON's templates are too slow without inlining, also in a sanitized build.
target_compile_options(ringspan_app_objects PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O2>)
ringspan_compile_for_each_isa(ringspan_app_kernels device/cpu_kernels.c ringspan_app_headers kernels)

# All of the program but its main function, for the tests and the benchmark too.
add_library(ringspan_app STATIC $<TARGET_OBJECTS:ringspan_app_objects> ${kernels})
target_link_libraries(ringspan_app PUBLIC ringspan_app_headers ringspan_static)
if(MPI_C_FOUND)
  target_sources(ringspan_app PRIVATE launch/mpi_job.c)
  target_link_libraries(ringspan_app PRIVATE ringspan_mpi)
else()
  target_sources(ringspan_app PRIVATE launch/no_mpi.c)
endif()
if(RINGSPAN_PROGRAM_CUDA)
  add_subdirectory(gpu)
else()
  target_sources(ringspan_app PRIVATE device/no_cuda.c)
endif()

add_executable(ringspan_program cli/main.c)
set_target_properties(ringspan_program PROPERTIES OUTPUT_NAME ringspan)
target_link_libraries(ringspan_program PRIVATE ringspan_app)
if(RINGSPAN_PROGRAM_CUDA AND CUDAToolkit_LIBRARY_DIR) # where it looks for cuBLASLt and NCCL
  set_property(TARGET ringspan_program PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR} ${NCCL_INCLUDE_DIR}/../lib)
endif()

# The shared library exports only the public API, so this link fails if the program uses anything else.
if(RINGSPAN_TESTS)
  add_executable(ringspan_on_public_api cli/main.c launch/no_mpi.c device/no_cuda.c ${PROJECT_SOURCE_DIR}/base/memory.c
                 $<TARGET_OBJECTS:ringspan_app_objects> ${kernels})
  target_link_libraries(ringspan_on_public_api PRIVATE ringspan_app_headers ringspan Threads::Threads m)
endif()
