add_library(ringspan_static STATIC base/memory.c base/pool.c base/status.c)
target_include_directories(ringspan_static PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ringspan_static PUBLIC Threads::Threads m)
