# The program and the tests also see the private headers, and link the static library.
add_library(ringspan_headers INTERFACE)
target_include_directories(ringspan_headers INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}
                           ${PROJECT_BINARY_DIR}/generated)

add_library(ringspan_objects OBJECT
  base/block.c base/memory.c base/pool.c base/status.c
  plan/balance.c plan/choice.c plan/cost.c plan/inputs.c plan/layout.c plan/layout_kinds.c plan/mask.c
  plan/lower_grid.c plan/lower_tiles.c plan/mask_documents.c plan/mask_filter.c plan/needs.c plan/order.c
  plan/plan.c plan/stages.c plan/steps.c plan/team.c plan/trade.c plan/work_list.c plan/work_strips.c
  kernel/cpu.c
  comm/agree.c comm/collectives.c comm/group.c comm/threads.c
  attention/attention.c attention/call.c attention/cpu_device.c attention/executor.c attention/unshard.c
  loss/head.c loss/logprobs.c loss/objective.c loss/reductions.c loss/terms.c)
target_link_libraries(ringspan_objects PRIVATE ringspan_headers)
ringspan_compile_for_each_isa(ringspan_kernels kernel/simd/table.c kernels)

add_library(ringspan_static STATIC $<TARGET_OBJECTS:ringspan_objects> ${kernels})
target_link_libraries(ringspan_static PUBLIC $<BUILD_INTERFACE:ringspan_headers> Threads::Threads m)

add_library(ringspan SHARED $<TARGET_OBJECTS:ringspan_objects> ${kernels})
target_include_directories(ringspan PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ringspan PRIVATE Threads::Threads m)
set_target_properties(ringspan PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(ringspan_static PROPERTIES OUTPUT_NAME ringspan)

# What the Python package loads. It uses nothing of Python's, so one wheel serves every version.
add_library(ringspan_python MODULE python/binding.c $<TARGET_OBJECTS:ringspan_objects> ${kernels})
target_link_libraries(ringspan_python PRIVATE ringspan_headers Threads::Threads m)
if(SKBUILD)
  install(TARGETS ringspan_python LIBRARY DESTINATION ringspan)
endif()

if(MPI_C_FOUND)
  add_library(ringspan_mpi STATIC mpi/transport.c)
  target_link_libraries(ringspan_mpi PUBLIC ringspan_static MPI::MPI_C)
endif()

if(RINGSPAN_CUDA)
  add_subdirectory(cuda)
endif()
