# A script that turns the preprocessed src/python/binding.h into the text that cffi reads, and writes a C file
# that returns it. Usage: cmake -DINPUT=binding.i -DOUTPUT=declarations.c -P PythonDeclarations.cmake
file(READ ${INPUT} text)

# Drop what came from system headers, whose line markers have the flag 3. cffi knows the standard types itself.
string(REGEX REPLACE "\n *#pragma[^\n]*" "" text "\n${text}")
string(REGEX REPLACE "\n# [0-9]+ \"[^\n]*\"( [12])? 3[^\n]*" "\n@" text "${text}")
string(REGEX REPLACE "\n#[^\n]*" "`" text "${text}")
string(REGEX REPLACE "@[^`]*|`" "" text "${text}")

# Drop the inline functions, from their innermost braces outwards.
set(with_inner_braces "(static inline[^{]*{[^}]*){[^{}]*}")
while(text MATCHES "${with_inner_braces}")
  string(REGEX REPLACE "${with_inner_braces}" "\\1" text "${text}")
endwhile()
string(REGEX REPLACE "static inline[^}]*}" "" text "${text}")

# cffi takes neither of these, and neither changes the layout of our types.
string(REGEX REPLACE "__attribute__\\(\\((visibility|format)\\([^)]*\\)\\)\\)|_Atomic " "" text "${text}")

# Drop the prototypes that had no RSP_API, which are those that still start a line. They only cost time to parse.
string(REPLACE "\ntypedef" "\n typedef" text "${text}")
string(REGEX REPLACE "\n[a-z_][^;{}]*\\);" "" text "${text}")

string(REGEX REPLACE "\n[ \n]*\n" "\n" text "${text}")
string(REPLACE "\n" "\\n\"\n    \"" text "${text}")
file(WRITE ${OUTPUT} "#include \"python/binding.h\"\n\nconst char *rsp_py_declarations(void) {\n    return \"${text}\";\n}\n")
