# Without libFuzzer the entry is only compiled, for the linter.
if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang")
  add_library(fuzz OBJECT fuzz.c)
  target_link_libraries(fuzz PRIVATE ringspan_app_headers)
  return()
endif()

# The folders that parse files are built again, with libFuzzer's coverage and the sanitizers.
get_target_property(parsers ringspan_app_objects SOURCES)
list(FILTER parsers INCLUDE REGEX "/app/(os|formats|tokenizer|data|model|checkpoint)/[^/]*$")
set(sanitize -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)

add_executable(fuzz fuzz.c ${parsers})
target_compile_options(fuzz PRIVATE -O1 -g ${sanitize})
# RapidJSON's empty stack is a null pointer, to which it adds a size.
target_compile_options(fuzz PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=pointer-overflow>)
target_link_options(fuzz PRIVATE ${sanitize})
target_link_libraries(fuzz PRIVATE ringspan_app)
