foreach(name arguments corpus safetensors sharding)
  ringspan_test(${name} ringspan_app)
endforeach()

add_library(faults MODULE faults.c)
set_target_properties(faults PROPERTIES C_VISIBILITY_PRESET default)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
