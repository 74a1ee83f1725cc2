/* Has the real cuDNN build plans for the calls that test masks and real sizes lower to, on GPUs that are not
 * here. That shows that cuDNN accepts them, and nothing of their numbers.
 *
 * A plan takes seconds. So each kind of call is built for one GPU, and with RINGSPAN_TEST_FULL for all, in
 * more sizes. */
#include <stdio.h>

#include "cuda/cudnn/lowered.h"
#include "gpu_ranks.h"
#include "support/unit.h"

static const struct gpu {
    int capability, processors, shared_bytes;
} GPUS[] = {{80, 108, 166912}, {90, 132, 232448}, {100, 148, 232448}};

static const struct gpu *gpu;
static rsp_cudnn_handle *handle;
static RSP_LIST(uint64_t) seen;

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): these replace NVIDIA's, which the
 * frontend asks */
cudaError_t cudaGetDevice(int *number) { return *number = 0, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int number) {
    *properties = (struct cudaDeviceProp){.major = gpu->capability / 10, .minor = number};
    return cudaSuccess;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void describe(const struct gpu *chosen) {
    char json[1024];
    gpu = chosen;
    snprintf(json, sizeof json,
             "{\"deviceVer\":%d,\"multiProcessorCount\":%d,\"maxSharedMemoryPerBlockOptin\":%d,\"driverVer\":"
             "13000,"
             "\"cudaDeviceId\":0,\"maxGridSize\":[2147483647,65535,65535],\"maxBlockSize\":[1024,1024,64],"
             "\"regsPerBlock\":65536,\"warpSize\":32,\"maxSharedMemoryPerBlock\":49152,"
             "\"reservedSharedMemoryPerBlock\":1024,\"maxRegistersPerSM\":65536,\"maxCtasPerSM\":32,"
             "\"maxThreadsPerBlock\":1024,\"maxThreadsPerSM\":2048,\"pciDeviceId\":0,\"isTccDriver\":0,"
             "\"supportCoopLaunch\":1,\"smClockRateKHz\":1980000,\"memClockRateKHz\":2619000,"
             "\"l2CacheSize\":52428800,\"totalGlobalMem\":85029158912,\"deviceName\":\"absent\"}",
             10 * gpu->capability, gpu->processors, gpu->shared_bytes);
    assert_ok(rsp_cudnn_handle_destroy(handle));
    assert_ok(rsp_cudnn_handle_describe(json, gpu->capability, &handle));
}

static bool is_new(uint64_t kind) {
    for (int64_t i = 0; i < seen.count; i++)
        if (seen.items[i] == kind) return false;
    assert_ok(RSP_PUSH(seen, kind));
    return true;
}

/* Builds those of a problem's calls whose kind is new. `variant` makes them so. Returns the largest
 * workspace. */
static int64_t build_new_kinds(const problem *p, int64_t variant) {
    rsp_plan *plans[16];
    int64_t largest = 0;
    assert_ok(problem_plans(p, plans));
    for (int turn = 0; turn < 2 * p->degree; turn++) {
        rsp_plan *plan = plans[turn / 2];
        rsp_tables tables = {0};
        rsp_lowered lowered = {0};
        assert_ok(rsp_lower_pass(plan, turn % 2 ? &plan->backward : &plan->forward, 0.125F, gpu->capability,
                                 &tables, &lowered));
        for (int64_t i = 0; i < lowered.calls.count; i++) {
            const rsp_cudnn_shape *s = &lowered.calls.items[i].shape;
            const int64_t kind[] = {s->packing, s->causal, s->left >= 0, s->backward, variant};
            if (!is_new(rsp_hash_bytes(0, kind, sizeof kind))) continue;
            const rsp_cudnn_graph *built;
            int64_t workspace;
            assert_ok(rsp_cudnn_graph_build(handle, s, &built, &workspace));
            largest = rsp_max(largest, workspace);
        }
        rsp_lowered_free(&lowered);
        free(tables.items);
        if (turn % 2) rsp_plan_destroy(plan);
    }
    return largest;
}

TEST(drawn_masks_build) {
    enum { KINDS = 2 * 3 * 2 }; /* padded and ragged; full, causal and windowed; both directions */
    for (uint64_t seed = 0; seed < 300; seed++) {
        describe(&GPUS[seed % 3]);
        problem p = problem_for_cudnn(seed, gpu->capability);
        build_new_kinds(&p, full_sweep() ? gpu->capability + 1000 * (p.shape.dim > 64) : 0);
    }
    assert_true(seen.count >= KINDS);
}

/* Llama 3 8B's heads. A workspace that grew with the number of documents would take terabytes. */
TEST(real_sizes_build_with_a_modest_workspace) {
    for (int turn = 0; turn < (full_sweep() ? 9 : 3); turn++) {
        describe(&GPUS[(turn + turn / 3) % 3]);
        int mask = turn % 3;
        problem p = mask == 1 ? PROBLEM(1, 30000, 17, 3000, 32000, 32000, 1, 32000, 2054)
                              : PROBLEM(mask ? 1 : 8, 131072);
        p.shape = (rsp_shape){32, 8, 128, 128, RSP_BF16}, p.mask.window_left = mask == 2 ? 4095 : -1;
        int64_t workspace = build_new_kinds(&p, -1 - turn);
        assert_in_range(workspace, 1, (int64_t)4 * 131072 * 32 * 128 * sizeof(float));
    }
}

TEST(the_widest_heads_that_are_promised_build) {
    const int cases[][3] = {{2, 192, 128}, {1, 256, 256}, {1, 192, 128}, {1, 130, 200},
                            {2, 130, 8},   {0, 128, 72},  {2, 1, 1}};
    for (int i = 0; i < (full_sweep() ? RSP_COUNT(cases) : 1); i++) {
        describe(&GPUS[cases[i][0]]);
        problem p = PROBLEM(1, 100, 50);
        p.shape = (rsp_shape){3, 1, cases[i][1], cases[i][2], RSP_F16};
        assert_true(build_new_kinds(&p, 1 + i) > 0);
    }
}

TEST(what_cudnn_refuses_is_an_error_with_its_reason) {
    describe(&GPUS[0]);
    rsp_cudnn_shape ragged = {
        32, 1024, 1024, 0, 1, 1, 64, 64, -1, .type = RSP_BF16, .packing = RSP_RAGGED, .scale = 1};
    const rsp_cudnn_graph *plan;
    int64_t workspace;
    assert_error(rsp_cudnn_graph_build(handle, &ragged, &plan, &workspace), RSP_UNSUPPORTED, "Hopper");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drawn_masks_build),
        cmocka_unit_test(real_sizes_build_with_a_modest_workspace),
        cmocka_unit_test(the_widest_heads_that_are_promised_build),
        cmocka_unit_test(what_cudnn_refuses_is_an_error_with_its_reason),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    printf("cuDNN built %" PRId64 " plans\n", seen.count);
    free(seen.items);
    return failed + (rsp_cudnn_handle_destroy(handle) != RSP_OK);
}
