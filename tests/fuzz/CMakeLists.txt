# Without libFuzzer the entry is only compiled, for the linter.
if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang")
  add_library(fuzz OBJECT fuzz.c)
  target_link_libraries(fuzz PRIVATE ringspan_io)
  return()
endif()

# The parsers alone are built again, with libFuzzer's coverage and the sanitizers.
get_target_property(io_sources ringspan_io SOURCES)
list(APPEND io_sources model/architectures.c model/config.c model/rope.c model/settings.c
     train/checkpoint_folder.c train/checksums.c)
list(TRANSFORM io_sources PREPEND ${PROJECT_SOURCE_DIR}/app/)
set(sanitize -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)

add_executable(fuzz fuzz.c ${io_sources})
target_include_directories(fuzz PRIVATE ${PROJECT_SOURCE_DIR}/app)
target_compile_options(fuzz PRIVATE -O1 -g ${sanitize})
target_link_options(fuzz PRIVATE ${sanitize})
target_link_libraries(fuzz PRIVATE ringspan_io)
