/* Causal attention through the public calls, on the documents of the file `lengths`.
 * Planning is not timed. A run ends when its slowest rank does. */
#include <ringspan/ringspan.h>

#include "launch/launch.h"
#include "native.h"

enum { Q, K, V, D_OUT, OUT, DQ, DK, DV, ARRAYS };
static const char *const NAMES[ARRAYS] = {"q", "k", "v", "d_out", "out", "dq", "dk", "dv"};

typedef struct rank_state {
    const request *r;
    rsp_group *group;
    int64_t *lengths;
    rsp_mask *mask;
    rsp_layout *layout;
    rsp_plan *plan;
    rsp_attention *attention;
    void *whole[ARRAYS];
    rsp_tensor local[ARRAYS];
    float *lse;
} rank_state;

static int64_t heads_of(const request *r, int array) {
    return array == K || array == V || array == DK || array == DV ? r->kv_heads : r->heads;
}
static int64_t token_bytes(const request *r, int array) {
    return heads_of(r, array) * r->dim * rsp_type_bytes(r->type);
}

static rsp_status set_up(rank_state *s) {
    const request *r = s->r;
    rsp_shape shape = {r->heads, r->kv_heads, r->dim, r->dim, r->type};
    rsp_mask_options mask = RSP_MASK_DEFAULTS;
    mask.window_left = r->window - 1;
    RSP_TRY(load_array(r, "lengths", r->documents * (int64_t)sizeof *s->lengths, (void **)&s->lengths));
    RSP_TRY(rsp_mask_from_documents(s->lengths, r->documents, &mask, &s->mask));
    RSP_TRY(rsp_layout_create(RSP_LAYOUT_AUTO, (const rsp_mask *[]){s->mask}, 1, rsp_group_degree(s->group),
                              &shape, NULL, &s->layout));
    RSP_TRY(rsp_plan_create(s->mask, s->layout, rsp_group_rank(s->group), &shape, NULL, &s->plan));
    RSP_TRY(rsp_attention_create(
        s->group, &(rsp_attention_options){sizeof(rsp_attention_options), (int)r->threads, NULL},
        &s->attention));
    int64_t tokens = rsp_layout_tokens(s->layout, rsp_group_rank(s->group));
    for (int i = 0; i < ARRAYS; i++) {
        RSP_TRY(load_array(r,
                           NAMES[i < OUT    ? i
                                 : i == OUT ? Q
                                            : i - DQ],
                           rsp_mask_tokens(s->mask) * token_bytes(r, i), &s->whole[i]));
        s->local[i] =
            rsp_token_major(rsp_allocate(tokens, (size_t)token_bytes(r, i)), heads_of(r, i), r->dim);
        RSP_TRY(
            rsp_shard(s->layout, rsp_group_rank(s->group), s->whole[i], token_bytes(r, i), s->local[i].data));
    }
    return RSP_NEW(s->lse, tokens * r->heads);
}

static rsp_status measure(rank_state *s) {
    const rsp_tensor *t = s->local;
    rsp_qkv in = {t[Q], t[K], t[V]}, gradients = {t[DQ], t[DK], t[DV]};
    for (int64_t i = -1; i < s->r->repeats; i++) {
        double start = rsp_seconds();
        RSP_TRY(rsp_attention_forward(s->attention, s->plan, NULL, &in, t[OUT], s->lse));
        if (!s->r->forward_only)
            RSP_TRY(rsp_attention_backward(s->attention, s->plan, NULL, &in,
                                           &(rsp_outputs){t[OUT], t[D_OUT], s->lse, NULL}, &gradients, NULL));
        RSP_TRY(rsp_group_agree(s->group, RSP_OK));
        if (i >= 0 && rsp_group_rank(s->group) == 0) printf("%.9f\n", rsp_seconds() - start);
    }
    for (int i = OUT; i < ARRAYS; i++) {
        RSP_TRY(rsp_unshard(s->group, s->layout, t[i].data, token_bytes(s->r, i), s->whole[i]));
        if (rsp_group_rank(s->group) == 0)
            RSP_TRY(
                store_array(s->r, NAMES[i], s->whole[i], rsp_mask_tokens(s->mask) * token_bytes(s->r, i)));
    }
    return RSP_OK;
}

static rsp_status run_rank(rsp_group *group, void *context) {
    rank_state s = {.r = context, .group = group};
    rsp_status status = set_up(&s);
    if (status == RSP_OK) status = measure(&s);
    for (int i = 0; i < ARRAYS; i++) free(s.whole[i]), free(s.local[i].data);
    free(s.lse), free(s.lengths);
    rsp_attention_destroy(s.attention);
    rsp_plan_destroy(s.plan);
    rsp_layout_destroy(s.layout);
    rsp_mask_destroy(s.mask);
    return status;
}

rsp_status time_attention(const request *r) {
    launch l;
    rsp_status status = launch_start(1, r->degree, r->threads, LAUNCH_USUAL_TIMEOUT, &l);
    if (status == RSP_OK) status = launch_run(&l, run_rank, (void *)r);
    launch_free(&l);
    return status;
}
