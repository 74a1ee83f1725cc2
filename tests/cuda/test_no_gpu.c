/* The real library, as its users link it, where CUDA sees no GPU. */
#include <ringspan/cuda.h>

#include "support/unit.h"

static rsp_status create_on_one_gpu(rsp_group *threads, void *context) {
    rsp_cuda *cuda;
    (void)context;
    return rsp_cuda_create_on_one_card(NULL, threads, NULL, &cuda);
}

TEST(the_library_loads_and_says_what_is_missing) {
    rsp_cuda *cuda;
    assert_error(rsp_cuda_create(NULL, NULL, NULL, &cuda), RSP_UNSUPPORTED, "no NVIDIA GPU can be used");
    assert_null(cuda);
    assert_error(rsp_run_threads(3, create_on_one_gpu, NULL), RSP_UNSUPPORTED, "no NVIDIA GPU can be used");
    assert_error(rsp_cuda_supports(0, NULL, NULL, NULL, NULL), RSP_UNSUPPORTED, "no NVIDIA GPU can be used");
    assert_ok(rsp_cuda_supports(90, NULL, &(rsp_shape){32, 8, 128, 128, RSP_BF16}, NULL, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_library_loads_and_says_what_is_missing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
