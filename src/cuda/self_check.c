#include "cuda/self_check.h"

enum { TOKENS = 256, HEADS = 4, SECOND_TILE = 100 };
/* In the place of d_lse, which it does not use: the slopes, the sinks, and a bias for each distance. */
enum { SLOPES = 0, SINKS = HEADS, BIAS = 2 * HEADS + TOKENS, OPTION_VALUES = BIAS + TOKENS };

/* One rank's attention, with all tensors in one block of memory. */
typedef struct trial {
    const rsp_cudnn_shape *cudnn; /* the kind of its kernel, or NULL for ours */
    bool is_general;
    rsp_shape shape;
    rsp_mask *mask;
    rsp_layout *layout;
    rsp_plan *plan;
    rsp_group *group;
    rsp_attention *cpu;
    rsp_loaded loaded;
    int64_t starts[RSP_TENSORS + 1];
    char *want, *got, *on_gpu;
} trial;

static bool is_square(const rsp_cudnn_shape *s) { return s->packing == RSP_WHOLE && s->queries == s->keys; }

static uint64_t kind_of(const rsp_cudnn_shape *s) {
    const int64_t traits[] = {s->type,     s->dim,       s->value_dim, s->heads == s->kv_heads,
                              s->causal,   s->left >= 0, s->packing,   is_square(s),
                              s->batch > 1};
    return rsp_hash_bytes(0, traits, sizeof traits);
}

static rsp_slice tile_like(const rsp_cudnn_shape *s, int64_t first, int64_t queries, int64_t keys,
                           int64_t band) {
    int64_t diagonal = keys - queries;
    return (rsp_slice){first,
                       first + queries,
                       first,
                       first + keys,
                       s->left >= 0 ? diagonal - band : INT64_MIN,
                       s->causal ? diagonal : INT64_MAX,
                       0};
}

/* A mask that lowers to one call of this kind. */
static rsp_status mask_like(const rsp_cudnn_shape *s, rsp_mask **mask) {
    int64_t queries = s->packing == RSP_WHOLE ? 128 : 37, keys = is_square(s)              ? 128
                                                                 : s->packing == RSP_WHOLE ? 256
                                                                                           : 70;
    int64_t band = keys > queries ? keys - queries : 33;
    const rsp_slice tiles[] = {tile_like(s, 0, queries, keys, band), tile_like(s, SECOND_TILE, 45, 50, band)};
    return rsp_mask_from_slices(TOKENS, tiles, s->batch > 1 ? 2 : 1, mask);
}

static rsp_array array_in(const trial *t, char *block, rsp_place place) {
    rsp_view view = rsp_tensor_view(&t->shape, TOKENS, place);
    return (rsp_array){block + t->starts[place], view.type, TOKENS, view.heads, view.width,
                       view.heads * view.width,  view.width};
}

/* For our kernels it has full tiles and partial ones. In exact mode, the least key budget makes a launch of
 * each tile. */
static rsp_status set_up(trial *t) {
    const rsp_slice slices[] = {{0, TOKENS, 0, TOKENS, INT64_MIN, 0, 0},
                                {3, 40, 200, 251, INT64_MIN, INT64_MAX, 0}};
    rsp_plan_options options = RSP_PLAN_DEFAULTS;
    options.exact = t->is_general, options.key_budget = t->is_general;
    RSP_TRY(t->cudnn ? mask_like(t->cudnn, &t->mask) : rsp_mask_from_slices(TOKENS, slices, 2, &t->mask));
    RSP_TRY(rsp_layout_from_runs(TOKENS, 1, &(rsp_run){0, TOKENS, 0}, 1, &t->layout));
    RSP_TRY(rsp_plan_create(t->mask, t->layout, 0, &t->shape, &options, &t->plan));
    RSP_TRY(rsp_group_alone(&t->group));
    RSP_TRY(rsp_attention_create(NULL, NULL, &t->cpu));
    for (rsp_place place = RSP_Q; place < RSP_TENSORS; place++) {
        rsp_view view = rsp_tensor_view(&t->shape, TOKENS, place);
        t->starts[place + 1] =
            t->starts[place] + TOKENS * view.heads * view.width * rsp_type_bytes(view.type);
    }
    RSP_TRY(RSP_NEW(t->want, t->starts[RSP_TENSORS]));
    RSP_TRY(RSP_NEW(t->got, t->starts[RSP_TENSORS]));
    const rsp_place inputs[] = {RSP_Q, RSP_K, RSP_V, RSP_D_OUT};
    for (int input = 0; input < RSP_COUNT(inputs); input++) {
        for (int64_t at = t->starts[inputs[input]]; at < t->starts[inputs[input] + 1]; at += 2) {
            float value = (float)(rsp_hash(0, (uint64_t)at) >> 52) / 1024 - 2;
            rsp_narrow(t->want + at, t->shape.type, &value, 1);
        }
    }
    for (int i = 0; i < OPTION_VALUES; i++)
        ((float *)(t->want + t->starts[RSP_D_LSE]))[i] = (float)(i % 7 + 1) / (i < SINKS ? 200.0F : 4.0F);
    return RSP_OK;
}

typedef struct arguments {
    rsp_qkv in, gradients;
    rsp_outputs outputs;
    float *lse;
    rsp_scores scores;
} arguments;

static arguments arguments_in(const trial *t, char *block) {
    rsp_tensor x[RSP_TENSORS];
    for (rsp_place place = RSP_Q; place < RSP_TENSORS; place++) {
        rsp_array array = array_in(t, block, place);
        x[place] = rsp_token_major(array.data, array.heads, array.width);
    }
    const float *values = x[RSP_D_LSE].data;
    const rsp_scores plain = RSP_SCORES_DEFAULTS,
                     general = {sizeof general, NAN,   3, values + SLOPES, values + SINKS, values + BIAS,
                                {0, -1, 1},     0.25F, 1};
    return (arguments){{x[RSP_Q], x[RSP_K], x[RSP_V]},
                       {x[RSP_DQ], x[RSP_DK], x[RSP_DV]},
                       {x[RSP_OUT], x[RSP_D_OUT], x[RSP_LSE].data, NULL},
                       x[RSP_LSE].data,
                       t->is_general ? general : plain};
}

/* Without this, a change to the lowering could leave a kind unchecked. */
static rsp_status check_kind(const trial *t, const rsp_lowered *lowered) {
    for (int64_t i = 0; i < lowered->calls.count; i++)
        if (kind_of(&lowered->calls.items[i].shape) == kind_of(t->cudnn)) return RSP_OK;
    return RSP_FAIL(RSP_SYSTEM, "the self-check ran another kind of kernel than the plan's");
}

static rsp_status run_call(trial *t, rsp_gpu_context *context, rsp_call call, const rsp_scores *scores) {
    const rsp_loaded_pass *pass;
    RSP_TRY(rsp_take_scores(&call.scores, scores, &t->shape));
    RSP_TRY(rsp_gpu_context_load(context, &t->loaded, &call, t->cudnn ? RSP_BACKEND_CUDNN : RSP_BACKEND_CUDA,
                                 &pass));
    if (t->cudnn && !rsp_is_backward(&call)) RSP_TRY(check_kind(t, &pass->lowered));
    rsp_gpu_context narrow = *context;
    narrow.settings.gpu.sms = 2; /* so that a persistent kernel goes from task to task */
    rsp_failure failure = {0};
    rsp_gpu_context_run(&narrow, &t->loaded, pass, t->group, &call, &failure);
    return rsp_recall(&failure);
}

static rsp_status run_on_gpu(trial *t, rsp_gpu_context *context, rsp_gpu_transport *transport) {
    size_t bytes = (size_t)t->starts[RSP_TENSORS];
    RSP_TRY(rsp_gpu_transport_drain(transport, context->stream));
    RSP_TRY(RSP_CUDA(cudaMallocAsync, (void **)&t->on_gpu, bytes, context->stream));
    RSP_TRY(RSP_CUDA(cudaMemcpyAsync, t->on_gpu, t->want, bytes, cudaMemcpyHostToDevice, context->stream));
    arguments a = arguments_in(t, t->on_gpu);
    RSP_TRY(run_call(t, context, rsp_forward_call(t->plan, &a.in, a.outputs.out, a.lse), &a.scores));
    RSP_TRY(run_call(t, context, rsp_backward_call(t->plan, &a.in, &a.outputs, &a.gradients), &a.scores));
    RSP_TRY(RSP_CUDA(cudaMemcpyAsync, t->got, t->on_gpu, bytes, cudaMemcpyDeviceToHost, context->stream));
    return rsp_gpu_transport_drain(transport, context->stream);
}

static rsp_status run_on_cpu(const trial *t) {
    arguments a = arguments_in(t, t->want);
    RSP_TRY(rsp_attention_forward(t->cpu, t->plan, &a.scores, &a.in, a.outputs.out, a.lse));
    return rsp_attention_backward(t->cpu, t->plan, &a.scores, &a.in, &a.outputs, &a.gradients, NULL);
}

/* The relative error over the whole tensor. Rounding gives up to 0.01; a key too many or too few gives 0.1.
 */
static double error_of(const trial *t, rsp_place place) {
    rsp_array got = array_in(t, t->got, place), want = array_in(t, t->want, place);
    double error = 0, size = 0;
    for (int64_t row = 0; row < TOKENS * want.heads; row++) {
        float a[RSP_MAX_HEAD_DIM], b[RSP_MAX_HEAD_DIM];
        rsp_widen(a, rsp_array_at(&got, 0, row), got.type, want.width);
        rsp_widen(b, rsp_array_at(&want, 0, row), want.type, want.width);
        for (int64_t i = 0; i < want.width; i++) {
            if (a[i] != b[i]) error += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
            if (isfinite(b[i])) size += (double)b[i] * b[i];
        }
    }
    return sqrt(error / size);
}

static void name_kind(const trial *t, char *name, size_t size) {
    static const char *const packings[] = {"whole", "padded", "ragged"};
    const rsp_cudnn_shape *s = t->cudnn;
    if (s)
        snprintf(name, size, "cuDNN's %s %s", packings[s->packing],
                 s->left >= 0 ? "windowed"
                 : s->causal  ? "causal"
                              : "full");
    else
        snprintf(name, size, "ringspan's %s", t->is_general ? "general" : "plain");
}

static rsp_status compare(const trial *t, int capability) {
    static const rsp_place results[] = {RSP_OUT, RSP_LSE, RSP_DQ, RSP_DK, RSP_DV};
    for (int i = 0; i < RSP_COUNT(results); i++) {
        rsp_place place = results[i];
        double error = error_of(t, place);
        if (error <= (place == RSP_LSE ? 1e-3 : 0.03)) continue;
        char kind[64];
        name_kind(t, kind, sizeof kind);
        return RSP_FAIL(RSP_SYSTEM,
                        "the self-check failed: on sm_%d, %s attention in %s at head size %" PRId64
                        " gives %s with a relative error of %.2g beside the CPU's",
                        capability, kind, t->shape.type == RSP_BF16 ? "bf16" : "fp16", t->shape.dim,
                        rsp_tensor_name(place), error);
    }
    return RSP_OK;
}

static rsp_status try_kind(rsp_gpu_context *context, rsp_gpu_transport *transport, uint64_t kind, trial t) {
    for (int64_t i = 0; i < context->checked.count; i++)
        if (context->checked.items[i] == kind) return RSP_OK;
    rsp_failure failure = {0};
    rsp_status status;
    RSP_TRY_OR_DONE(set_up(&t));
    RSP_TRY_OR_DONE(run_on_gpu(&t, context, transport));
    RSP_TRY_OR_DONE(run_on_cpu(&t));
    RSP_TRY_OR_DONE(compare(&t, context->settings.gpu.capability));
    status = RSP_PUSH(context->checked, kind);
done:
    rsp_keep(&failure, status);
    if (t.on_gpu) rsp_keep(&failure, RSP_CUDA(cudaFreeAsync, t.on_gpu, context->stream));
    rsp_gpu_context_unload(context, &t.loaded, &failure);
    free(t.want);
    free(t.got);
    rsp_attention_destroy(t.cpu);
    rsp_group_destroy(t.group);
    rsp_plan_destroy(t.plan);
    rsp_layout_destroy(t.layout);
    rsp_mask_destroy(t.mask);
    return rsp_recall(&failure);
}

rsp_status rsp_self_check(rsp_gpu_context *context, rsp_gpu_transport *transport, const rsp_call *call,
                          const rsp_loaded_pass *pass) {
    if (pass->pass.kernel) {
        const rsp_shape *own = &call->plan->shape;
        const int64_t traits[] = {own->type, own->dim, own->value_dim, rsp_variant_for(call)};
        trial t = {.is_general = traits[3] == RSP_GENERAL,
                   .shape = {HEADS, HEADS / 2, own->dim, own->value_dim, own->type}};
        return try_kind(context, transport, rsp_hash_bytes(0, traits, sizeof traits), t);
    }
    for (int64_t i = 0; i < pass->lowered.calls.count; i++) {
        const rsp_cudnn_shape *s = &pass->lowered.calls.items[i].shape;
        trial t = {
            s, .shape = {HEADS, s->heads == s->kv_heads ? HEADS : HEADS / 2, s->dim, s->value_dim, s->type}};
        RSP_TRY(try_kind(context, transport, kind_of(s), t));
    }
    return RSP_OK;
}
