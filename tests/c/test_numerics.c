/* Number formats, the dense product's promise about bits, and the chunked loss. */
#include "loss/head.h"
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

TEST(a_products_row_has_the_same_bits_alone_and_among_others) {
    const int64_t rows = 401, columns = 77, depth = 900;
    float *a = normal_floats(rows * depth, 1, 1), *b = normal_floats(depth * columns, 1, 2),
          *all = zeros(rows * columns, sizeof *all), one[77];
    rsp_cpu *many = cpu_with(3), *single = cpu_with(1);
    many->kernels->product(many, &(rsp_product){rows, columns, depth, rsp_by_rows(a, depth),
                                                rsp_transposed(b, depth), all, columns, false});
    for (int64_t row = 0; row < rows; row += 10) {
        single->kernels->product(single,
                                 &(rsp_product){1, columns, depth, rsp_by_rows(a + row * depth, depth),
                                                rsp_transposed(b, depth), one, columns, false});
        assert_memory_equal(one, all + row * columns, sizeof one);
    }
    rsp_cpu_destroy(many), rsp_cpu_destroy(single), free(a), free(b), free(all);
}

static double head_loss(int64_t hidden, int64_t vocabulary, int64_t chunk, const rsp_term *terms,
                        int64_t count, const float *states, const float *weight, float *d_states,
                        float *d_weight) {
    rsp_cpu *cpu = cpu_with(2);
    rsp_head head;
    assert_ok(rsp_head_init(&head, hidden, vocabulary, chunk));
    double loss = rsp_head_loss(&head, cpu, terms, count, states, weight, d_states, d_weight);
    rsp_head_free(&head), rsp_cpu_destroy(cpu);
    return loss;
}

/* The ranks' sums are plain sums, because the weight of a term is the whole step's. */
TEST(the_gradient_is_not_off_by_the_degree) {
    for (int degree = 1; degree <= 8; degree++) {
        float states[8], weight[16] = {0}, d_states[8] = {0}, d_weight[16] = {0};
        rsp_term terms[8];
        for (int i = 0; i < 8; i++) states[i] = 1, terms[i] = (rsp_term){i, 3, 1.0 / 8};
        double loss = 0;
        for (int rank = 0; rank < degree; rank++)
            loss +=
                head_loss(1, 16, 8, terms + rank * 8 / degree, (rank + 1) * 8 / degree - rank * 8 / degree,
                          states, weight, d_states, d_weight);
        assert_near(loss, 2.772589, 1e-6);
        for (int row = 0; row < 16; row++) assert_near(d_weight[row], row == 3 ? -0.9375 : 0.0625, 1e-6);
    }
}

TEST(a_token_may_have_no_term_or_several) {
    enum {
        TOKENS = 9,
        HIDDEN = 13,
        VOCABULARY = 1031,
        STATES = TOKENS * HIDDEN,
        WEIGHTS = VOCABULARY * HIDDEN
    };
    const rsp_term terms[] = {{2, 5, 0.5}, {2, 1030, 0.25}, {0, 0, 2},  {8, 77, -1},
                              {2, 5, 1},   {4, 9, 0.1},     {7, 600, 1}};
    float *states = normal_floats(STATES, 1, 3), *weight = normal_floats(WEIGHTS, 1, 4),
          d_states[STATES] = {0}, d_weight[WEIGHTS] = {0};
    double loss =
        head_loss(HIDDEN, VOCABULARY, 3, terms, RSP_COUNT(terms), states, weight, d_states, d_weight);
    double want = 0, want_states[STATES] = {0}, want_weight[WEIGHTS] = {0};
    for (const rsp_term *t = terms; t < terms + RSP_COUNT(terms); t++) {
        double powers[VOCABULARY] = {0}, sum = 0;
        for (int i = 0; i < WEIGHTS; i++)
            powers[i / HIDDEN] += (double)weight[i] * states[t->token * HIDDEN + i % HIDDEN];
        for (int i = 0; i < VOCABULARY; i++) sum += powers[i] = exp(powers[i]);
        want -= t->weight * log(powers[t->target] / sum);
        for (int i = 0; i < WEIGHTS; i++) {
            int row = i / HIDDEN;
            double d_logit = t->weight * (powers[row] / sum - (row == t->target));
            want_states[t->token * HIDDEN + i % HIDDEN] += d_logit * weight[i];
            want_weight[i] += d_logit * states[t->token * HIDDEN + i % HIDDEN];
        }
    }
    assert_near(loss, want, 1e-5);
    for (int i = 0; i < STATES; i++) assert_near(d_states[i], want_states[i], 1e-5);
    for (int i = 0; i < WEIGHTS; i++) assert_near(d_weight[i], want_weight[i], 1e-5);
    free(states), free(weight);
}

TEST(logits_are_never_whole) { assert_in_range(rsp_head_bytes(32, 32768, 4096), 32768 * 4, 64 << 20); }

/* More logits than 32 bits count. All are 0, but for the last id's in the last token. */
TEST(no_offset_wraps_in_a_large_vocabulary) {
    enum { TOKENS = 14135, VOCABULARY = 151936 };
    if (!full_sweep()) skip();
    rsp_term *terms = zeros(TOKENS, sizeof *terms);
    float *states = zeros(2 * (int64_t)TOKENS, sizeof(float)),
          *weight = zeros(2 * (int64_t)VOCABULARY, sizeof(float));
    for (int i = 0; i < TOKENS; i++) terms[i] = (rsp_term){i, VOCABULARY - 1, 1};
    states[TOKENS - 1] = 1, weight[VOCABULARY - 1] = 5;
    double loss = head_loss(1, VOCABULARY, TOKENS, terms, TOKENS, states, weight, states + TOKENS,
                            weight + VOCABULARY),
           sum = VOCABULARY - 1 + exp(5);
    assert_near(loss, (TOKENS - 1) * log(VOCABULARY) + log(sum) - 5, 1e-3);
    assert_near(weight[2 * VOCABULARY - 1], exp(5) / sum - 1, 1e-6);
    free(terms), free(states), free(weight);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_float_widens_and_every_tie_rounds_to_even),
        cmocka_unit_test(a_products_row_has_the_same_bits_alone_and_among_others),
        cmocka_unit_test(the_gradient_is_not_off_by_the_degree),
        cmocka_unit_test(a_token_may_have_no_term_or_several),
        cmocka_unit_test(logits_are_never_whole),
        cmocka_unit_test(no_offset_wraps_in_a_large_vocabulary),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
