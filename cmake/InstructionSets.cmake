# The instruction sets of this build, best first: a name (its header is base/vector/NAME.h), a C
# expression that says whether the processor has it, and compiler flags.

macro(ringspan_isa name present)
  list(APPEND RINGSPAN_ISAS ${name})
  set(RINGSPAN_ISA_FLAGS_${name} ${ARGN})
  string(APPEND RINGSPAN_ISA_ROWS " X(${name}, ${present})")
endmacro()

if(RINGSPAN_EMULATE)
  foreach(name avx512 avx2 neon)
    ringspan_isa(${name} true -DRSP_EMULATE -DSIMDE_ENABLE_NATIVE_ALIASES -Wno-psabi -O1)
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  ringspan_isa(avx512 "__builtin_cpu_supports(\"avx512f\") && __builtin_cpu_supports(\"avx512bw\")"
               -mavx512f -mavx512bw -mfma)
  ringspan_isa(avx2 "__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")" -mavx2 -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  ringspan_isa(neon true)
endif()
ringspan_isa(portable true ${RINGSPAN_PORTABLE_FLAGS})

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/isa_list.h
     CONTENT "#define RSP_EACH_ISA(X)${RINGSPAN_ISA_ROWS}\n")

# Compiles a source once for each set against the target `headers`, and lists the objects in the variable `objects`.
function(ringspan_compile_for_each_isa name source headers objects)
  foreach(isa IN LISTS RINGSPAN_ISAS)
    add_library(${name}_${isa} OBJECT ${source})
    target_link_libraries(${name}_${isa} PRIVATE ${headers})
    target_compile_definitions(${name}_${isa} PRIVATE RSP_ISA=${isa} RSP_ISA_HEADER="base/vector/${isa}.h")
    target_compile_options(${name}_${isa} PRIVATE ${RINGSPAN_ISA_FLAGS_${isa}})
    list(APPEND all $<TARGET_OBJECTS:${name}_${isa}>)
  endforeach()
  set(${objects} ${all} PARENT_SCOPE)
endfunction()
