/* Log-probs and entropy, and their gradients, against float64. */
#include <ringspan/ringspan.h>

#include "loss/head.h"
#include "support/unit.h"

static rsp_head *head_with(int threads, int64_t chunk_bytes, const char *isa) {
    rsp_head *head;
    rsp_status status = rsp_head_create(
        &(rsp_head_options){sizeof(rsp_head_options), threads, isa, chunk_bytes, NULL}, &head);
    REQUIRE(status == RSP_OK || status == RSP_UNSUPPORTED, "%s", rsp_last_error());
    return head;
}

static rsp_predictions from_states(int64_t tokens, int64_t hidden, int64_t vocabulary, const float *states,
                                   const float *weight, const int64_t *targets) {
    return (rsp_predictions){
        sizeof(rsp_predictions), tokens, vocabulary, hidden, states, weight, NULL, 1, tokens, NULL, targets};
}

enum { TOKENS = 9, HIDDEN = 13, VOCABULARY = 1031, TARGETS = 8 };
enum { STATES = TOKENS * HIDDEN, WEIGHTS = VOCABULARY * HIDDEN, LOGITS = TOKENS * VOCABULARY };

/* Token 2 has three targets, and some have none. The skipped one's token and gradients are NaN. */
static const int64_t ROWS[TARGETS] = {2, 2, 0, 8, 3, 2, 4, 7},
                     IDS[TARGETS] = {5, 1030, 0, 77, -100, 5, 9, 600};
static const float D_LOGPROBS[TARGETS] = {0.5F, 0.25F, 2, -1, NAN, 1, 0, 1};
static const float D_ENTROPY[TARGETS] = {1, 0, -2, 0.5F, NAN, 0.3F, 1, 0};

typedef struct example {
    float states[STATES], weight[WEIGHTS], logits[LOGITS];
    double logprobs[TARGETS], entropy[TARGETS], d_states[STATES], d_weight[WEIGHTS], d_logits[LOGITS];
} example;

static void solve_target(example *e, int n, double temperature) {
    double u[VOCABULARY] = {0}, sum = 0, mean = 0;
    const float *state = e->states + ROWS[n] * HIDDEN;
    for (int i = 0; i < WEIGHTS; i++) u[i / HIDDEN] += (double)e->weight[i] * state[i % HIDDEN] / temperature;
    for (int i = 0; i < VOCABULARY; i++) sum += exp(u[i]);
    for (int i = 0; i < VOCABULARY; i++) mean += exp(u[i]) / sum * u[i];
    e->logprobs[n] = u[IDS[n]] - log(sum), e->entropy[n] = log(sum) - mean;
    for (int id = 0; id < VOCABULARY; id++) {
        double p = exp(u[id]) / sum;
        double d = (D_LOGPROBS[n] * ((id == IDS[n]) - p) + D_ENTROPY[n] * p * (mean - u[id])) / temperature;
        e->logits[ROWS[n] * VOCABULARY + id] = (float)(u[id] * temperature);
        e->d_logits[ROWS[n] * VOCABULARY + id] += d;
        for (int i = 0; i < HIDDEN; i++) {
            e->d_states[ROWS[n] * HIDDEN + i] += d * e->weight[id * HIDDEN + i];
            e->d_weight[id * HIDDEN + i] += d * state[i];
        }
    }
}

static example *make_example(double temperature) {
    example *e = zeros(1, sizeof *e);
    uint64_t random = 3;
    for (int i = 0; i < STATES; i++) e->states[i] = i / HIDDEN == 3 ? NAN : (float)normal(&random);
    for (int i = 0; i < WEIGHTS; i++) e->weight[i] = (float)normal(&random) / 2;
    for (int n = 0; n < TARGETS; n++)
        if (IDS[n] != RSP_NO_TARGET) solve_target(e, n, temperature);
    return e;
}

static void expect_near(const float *got, const double *want, int count) {
    for (int i = 0; i < count; i++) assert_near(got[i], want[i], 2e-5);
}

TEST(from_states_and_from_logits_on_every_instruction_set) {
    example *e = make_example(0.7);
    for (int way = 0; rsp_isa_name(way / 2); way++) {
        rsp_head *head = head_with(2, 13000, rsp_isa_name(way / 2)); /* three rows a chunk */
        if (!head) continue;
        example *got = zeros(1, sizeof *got);
        rsp_predictions p = from_states(TOKENS, HIDDEN, VOCABULARY, e->states, e->weight, IDS);
        rsp_head_gradients gradients = {got->states, got->weight, NULL};
        p.count = TARGETS, p.rows = ROWS, p.temperature = 0.7;
        if (way % 2)
            p.states = p.weight = NULL, p.logits = e->logits,
            gradients = (rsp_head_gradients){.logits = got->logits};
        float logprobs[TARGETS] = {[4] = NAN}, entropy[TARGETS] = {[4] = NAN};
        assert_ok(rsp_logprobs_forward(head, &p, logprobs, entropy));
        assert_ok(rsp_logprobs_backward(head, &p, D_LOGPROBS, D_ENTROPY, &gradients));
        expect_near(logprobs, e->logprobs, TARGETS), expect_near(entropy, e->entropy, TARGETS);
        if (p.logits) expect_near(got->logits, e->d_logits, LOGITS);
        if (p.states)
            expect_near(got->states, e->d_states, STATES), expect_near(got->weight, e->d_weight, WEIGHTS);
        rsp_head_destroy(head), free(got);
    }
    free(e);
}

TEST(no_chunk_size_or_thread_count_changes_a_bit) {
    example *e = make_example(1);
    rsp_predictions p = from_states(TOKENS, HIDDEN, VOCABULARY, e->states, e->weight, IDS);
    p.count = TARGETS, p.rows = ROWS;
    float results[2][2][TARGETS];
    for (int way = 0; way < 2; way++) {
        rsp_head *head = head_with(1 + 2 * way, way, NULL);
        assert_ok(rsp_logprobs_forward(head, &p, results[way][0], results[way][1]));
        rsp_head_destroy(head);
    }
    assert_memory_equal(results[0], results[1], sizeof results[0]);
    free(e);
}

TEST(the_temperature_divides_the_logits_and_minus_infinity_rules_an_id_out) {
    rsp_head *head = head_with(1, 0, NULL);
    rsp_predictions p = from_states(1, 0, 3, NULL, NULL, (int64_t[]){1});
    p.logits = (float[]){0, logf(3), -INFINITY}, p.temperature = 0.5;
    float logprob, entropy, one = 1, d_logits[3] = {0};
    assert_ok(rsp_logprobs_forward(head, &p, &logprob, &entropy));
    assert_ok(rsp_logprobs_backward(head, &p, &one, &one, &(rsp_head_gradients){.logits = d_logits}));
    assert_near(logprob, -0.105361, 1e-6);
    assert_near(entropy, 0.325083, 1e-6);
    assert_near(d_logits[2], 0, 0);
    rsp_head_destroy(head);
}

TEST(logits_are_never_whole) {
    enum { MANY = 4096, WIDTH = 32, MANY_IDS = 32768 };
    float *numbers = zeros((int64_t)MANY_IDS * WIDTH, sizeof(float)),
          *sums = zeros((int64_t)MANY_IDS * WIDTH, sizeof(float));
    int64_t *targets = zeros(MANY, sizeof *targets);
    rsp_head *head = head_with(2, 0, NULL);
    for (int i = 0; i < MANY; i++) targets[i] = full_sweep() || i < 900 ? 0 : RSP_NO_TARGET;
    rsp_predictions p = from_states(MANY, WIDTH, MANY_IDS, numbers, numbers, targets);
    assert_ok(rsp_logprobs_backward(head, &p, numbers, numbers, &(rsp_head_gradients){.weight = sums}));
    assert_in_range(head->buffer.capacity * 4, MANY_IDS * 4, rsp_head_bytes(WIDTH, MANY_IDS, MANY));
    assert_in_range(rsp_head_bytes(WIDTH, MANY_IDS, MANY), 0, 64 << 20);
    rsp_head_destroy(head), free(numbers), free(sums), free(targets);
}

/* More logits than 32 bits count. All are 0, but for the last id's in the last token. */
TEST(no_offset_wraps_in_a_large_vocabulary) {
    enum { MANY = 14135, MANY_IDS = 151936 };
    if (!full_sweep()) skip();
    int64_t *targets = zeros(MANY, sizeof *targets);
    float *states = zeros(2 * (int64_t)MANY, sizeof(float)),
          *weight = zeros(2 * (int64_t)MANY_IDS, sizeof(float));
    for (int i = 0; i < MANY; i++) targets[i] = MANY_IDS - 1;
    states[MANY - 1] = 1, weight[MANY_IDS - 1] = 5;
    rsp_head *head = head_with(2, 0, NULL);
    rsp_predictions p = from_states(MANY, 1, MANY_IDS, states, weight, targets);
    assert_ok(rsp_logprobs_forward(head, &p, states + MANY, NULL));
    assert_ok(
        rsp_logprobs_backward(head, &p, states, NULL, &(rsp_head_gradients){.weight = weight + MANY_IDS}));
    double sum = MANY_IDS - 1 + exp(5);
    assert_near(states[2 * MANY - 1], 5 - log(sum), 1e-5);
    assert_near(weight[2 * MANY_IDS - 1], 1 - exp(5) / sum, 1e-6);
    rsp_head_destroy(head), free(targets), free(states), free(weight);
}

TEST(bad_input_is_named) {
    rsp_head *head = head_with(1, 0, NULL);
    float numbers[4] = {0};
    const rsp_predictions good = from_states(2, 1, 4, numbers, numbers, (int64_t[]){3, 0});
    rsp_predictions p = good;
    p.targets = (int64_t[]){0, 4};
    assert_error(rsp_logprobs_forward(head, &p, NULL, NULL), RSP_INVALID,
                 "target 4 is outside the vocabulary");
    p = good, p.rows = (int64_t[]){0, 2};
    assert_error(rsp_logprobs_forward(head, &p, NULL, NULL), RSP_INVALID, "row 2 is outside the 2 tokens");
    p = good, p.count = 1;
    assert_error(rsp_logprobs_forward(head, &p, NULL, NULL), RSP_INVALID, "1 targets for 2 tokens");
    p = good, p.logits = numbers;
    assert_error(rsp_logprobs_forward(head, &p, NULL, NULL), RSP_INVALID, "either the logits");
    p = good, p.temperature = 0;
    assert_error(rsp_logprobs_forward(head, &p, NULL, NULL), RSP_INVALID, "temperature is 0");
    assert_error(rsp_logprobs_backward(head, &good, NULL, NULL, &(rsp_head_gradients){.logits = numbers}),
                 RSP_INVALID, "has no input");
    rsp_head_destroy(head);
}

typedef struct late_loss {
    const example *want;
    int64_t done, calls;
    float logprobs[TARGETS], entropy[TARGETS], d_logprobs[TARGETS], d_entropy[TARGETS];
} late_loss;

static void fill_gradients(void *context, int64_t start, int64_t end) {
    late_loss *loss = context;
    assert_int_equal(start, loss->done);
    expect_near(loss->logprobs + start, loss->want->logprobs + start, (int)(end - start));
    for (int64_t i = start; i < end; i++)
        loss->d_logprobs[i] = D_LOGPROBS[i], loss->d_entropy[i] = D_ENTROPY[i];
    loss->done = end, loss->calls++;
}

TEST(a_fused_loss_gives_the_gradients_of_two_passes) {
    example *e = make_example(1), *got = zeros(1, sizeof *got);
    rsp_predictions p = from_states(TOKENS, HIDDEN, VOCABULARY, e->states, e->weight, IDS);
    p.count = TARGETS, p.rows = ROWS;
    rsp_head_options options = RSP_HEAD_DEFAULTS;
    rsp_head *head;
    options.chunk_bytes = 13000;
    assert_ok(rsp_cpu_create(2, NULL, &options.cpu));
    assert_ok(rsp_head_create(&options, &head));
    late_loss loss = {.want = e};
    rsp_fused_loss fused = {loss.logprobs,  loss.entropy,   loss.d_logprobs,
                            loss.d_entropy, fill_gradients, &loss};
    assert_ok(rsp_logprobs_fused(head, &p, &fused, &(rsp_head_gradients){got->states, got->weight, NULL}));
    assert_int_equal(loss.calls, 3);
    expect_near(loss.entropy, e->entropy, TARGETS);
    expect_near(got->states, e->d_states, STATES), expect_near(got->weight, e->d_weight, WEIGHTS);
    rsp_head_destroy(head), rsp_cpu_destroy(options.cpu), free(got), free(e);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(from_states_and_from_logits_on_every_instruction_set),
        cmocka_unit_test(no_chunk_size_or_thread_count_changes_a_bit),
        cmocka_unit_test(the_temperature_divides_the_logits_and_minus_infinity_rules_an_id_out),
        cmocka_unit_test(logits_are_never_whole),
        cmocka_unit_test(no_offset_wraps_in_a_large_vocabulary),
        cmocka_unit_test(bad_input_is_named),
        cmocka_unit_test(a_fused_loss_gives_the_gradients_of_two_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
