/* Number formats, and the GEMM's promise about bits. */
#include "kernel/kernel.h"
#include "support/unit.h"

TEST(every_16_bit_float_widens_and_every_tie_rounds_to_even) {
    for (int is_f16 = 0; is_f16 < 2; is_f16++) {
        rsp_type type = is_f16 ? RSP_F16 : RSP_BF16;
        for (uint32_t i = 0; i < 1 << 16; i++) {
            uint16_t bits = (uint16_t)i, back;
            float wide;
            rsp_widen(&wide, &bits, type, 1);
            rsp_narrow(&back, type, &wide, 1);
            double want = decode_half(bits, type), next = decode_half((uint16_t)(i + 1), type);
            assert_true(isnan(want) ? isnan(wide) && isnan(decode_half(back, type))
                                    : wide == want && back == bits);
            if (!isfinite(want)) continue;
            float tie = (float)(isfinite(next) ? (want + next) / 2
                                               : want + (want - decode_half((uint16_t)(i - 1), type)) / 2);
            const float near[] = {nextafterf(tie, 0), tie, nextafterf(tie, 2 * tie)};
            for (int j = 0; j < 3; j++) {
                rsp_narrow(&back, type, &near[j], 1);
                assert_int_equal(back, encode_half(near[j], type));
            }
        }
    }
}

static float *normal_floats(int64_t count, double scale, uint64_t seed) {
    float *values = zeros(count, sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = (float)(scale * normal(&seed));
    return values;
}

static rsp_cpu *cpu_with(int threads) {
    rsp_cpu *cpu;
    assert_ok(rsp_cpu_create(threads, NULL, &cpu));
    return cpu;
}

TEST(a_gemms_row_has_the_same_bits_alone_and_among_others) {
    const int64_t rows = 401, columns = 77, depth = 900;
    float *a = normal_floats(rows * depth, 1, 1), *b = normal_floats(depth * columns, 1, 2),
          *all = zeros(rows * columns, sizeof *all), one[77];
    rsp_cpu *many = cpu_with(3), *single = cpu_with(1);
    many->kernels->gemm(many, &(rsp_gemm){rows, columns, depth, rsp_row_major(a, depth),
                                          rsp_transposed(b, depth), all, columns, false});
    for (int64_t row = 0; row < rows; row += 10) {
        single->kernels->gemm(single, &(rsp_gemm){1, columns, depth, rsp_row_major(a + row * depth, depth),
                                                  rsp_transposed(b, depth), one, columns, false});
        assert_memory_equal(one, all + row * columns, sizeof one);
    }
    rsp_cpu_destroy(many), rsp_cpu_destroy(single), free(a), free(b), free(all);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_float_widens_and_every_tie_rounds_to_even),
        cmocka_unit_test(a_gemms_row_has_the_same_bits_alone_and_among_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
