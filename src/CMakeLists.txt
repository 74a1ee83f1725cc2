# What the library's own files and its tests see. The program does not.
add_library(ringspan_private_headers INTERFACE)
target_include_directories(ringspan_private_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ringspan_private_headers INTERFACE ringspan_base_headers)

add_library(ringspan_objects OBJECT
  ${PROJECT_SOURCE_DIR}/base/memory.c core/block.c core/error.c
  plan/balance.c plan/batch.c plan/choice.c plan/cost.c plan/inputs.c plan/layout.c plan/layout_kinds.c plan/mask.c
  plan/lower_grid.c plan/lower_tiles.c plan/mask_documents.c plan/mask_filter.c plan/needs.c plan/exact_order.c
  plan/key_steps.c plan/nodes.c plan/pacing.c plan/relay.c plan/routes.c plan/simulator.c plan/links.c plan/scripts.c plan/traffic.c plan/whole_documents.c
  plan/recurrence.c plan/sections.c
  plan/plan.c plan/stages.c plan/steps.c plan/ulysses.c plan/all_to_all.c plan/work_list.c plan/work_strips.c plan/workspace_bound.c
  kernel/cpu.c kernel/pool.c
  comm/collectives.c comm/consistency.c comm/group.c comm/threads.c
  attention/attention.c attention/call.c attention/cpu_device.c attention/executor.c attention/unshard.c
  loss/head.c loss/logprobs.c loss/objective.c loss/reductions.c loss/terms.c)
target_link_libraries(ringspan_objects PRIVATE ringspan_private_headers)
ringspan_compile_for_each_isa(ringspan_kernels kernel/simd/table.c ringspan_private_headers kernels)

add_library(ringspan_static STATIC $<TARGET_OBJECTS:ringspan_objects> ${kernels})
target_include_directories(ringspan_static PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ringspan_static PUBLIC Threads::Threads m)

add_library(ringspan SHARED $<TARGET_OBJECTS:ringspan_objects> ${kernels})
target_include_directories(ringspan PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ringspan PRIVATE Threads::Threads m)
set_target_properties(ringspan PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(ringspan_static PROPERTIES OUTPUT_NAME ringspan)

# What the Python package loads. It uses nothing of Python's, so one wheel serves every version. It carries its own
# declarations for cffi. With -E, the object file of ringspan_python_header is the preprocessed header.
file(CONFIGURE OUTPUT binding_header.c CONTENT "#include \"python/binding.h\"\n")
add_library(ringspan_python_header OBJECT ${CMAKE_CURRENT_BINARY_DIR}/binding_header.c)
target_link_libraries(ringspan_python_header PRIVATE ringspan_private_headers)
target_compile_options(ringspan_python_header PRIVATE -E -w $<$<C_COMPILER_ID:GNU>:-ftrack-macro-expansion=0>)
set_target_properties(ringspan_python_header PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
set(embed ${PROJECT_SOURCE_DIR}/cmake/PythonDeclarations.cmake)
add_custom_command(OUTPUT declarations.c VERBATIM
  COMMAND ${CMAKE_COMMAND} -DINPUT=$<TARGET_OBJECTS:ringspan_python_header> -DOUTPUT=declarations.c -P ${embed}
  DEPENDS ringspan_python_header $<TARGET_OBJECTS:ringspan_python_header> ${embed})
add_library(ringspan_python MODULE python/binding.c declarations.c $<TARGET_OBJECTS:ringspan_objects> ${kernels})
target_link_libraries(ringspan_python PRIVATE ringspan_private_headers Threads::Threads m)
if(SKBUILD)
  install(TARGETS ringspan_python LIBRARY DESTINATION ringspan)
endif()

if(MPI_C_FOUND)
  add_library(ringspan_mpi STATIC mpi/transport.c)
  target_link_libraries(ringspan_mpi PUBLIC ringspan_static MPI::MPI_C PRIVATE $<BUILD_INTERFACE:ringspan_private_headers>)
endif()

if(RINGSPAN_CUDA)
  add_subdirectory(cuda)
endif()
