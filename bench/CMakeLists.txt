ringspan_compile_for_each_isa(bench_peak native/peak_simd.c ringspan_base_headers peaks)
add_executable(bench_native native/attention.c native/main.c native/peak.c native/product.c ${peaks})
target_link_libraries(bench_native PRIVATE ringspan_app ringspan_private_headers)
