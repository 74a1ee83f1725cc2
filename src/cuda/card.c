#include "cuda/card.h"

#include <ringspan/cuda.h>

#include "cuda/support.h"

rsp_status rsp_card_open(rsp_card *card, int number, cudaStream_t stream) {
    int streams_card;
    RSP_TRY(RSP_CUDA(cudaStreamGetDevice, stream, &streams_card));
    if (streams_card != number)
        return RSP_FAIL(RSP_INVALID, "the stream is on card %d, but the rank is on card %d", streams_card,
                        number);
    card->stream = stream;
    RSP_TRY(rsp_capability_of(number, &card->capability));
    RSP_TRY(rsp_cuda_supports(card->capability, NULL, NULL, NULL, NULL));
    return rsp_fused_create(stream, card->capability, &card->fused);
}

void rsp_card_close(rsp_card *card, rsp_failure *failure) {
    if (card->memory) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, card->memory, card->stream));
    if (card->built.count > 0) rsp_keep(failure, RSP_CUDA(cudaStreamSynchronize, card->stream));
    rsp_keep(failure, rsp_fused_destroy(card->fused));
    free(card->built.items);
    free(card->checked.items);
}

static rsp_status find_or_build(rsp_card *card, const rsp_fused_shape *shape, rsp_built *built) {
    for (int64_t i = 0; i < card->built.count; i++) {
        *built = card->built.items[i];
        if (rsp_same_shape(&built->shape, shape)) return RSP_OK;
    }
    built->shape = *shape;
    RSP_TRY(rsp_fused_build(card->fused, shape, &built->plan, &built->workspace_bytes));
    return RSP_PUSH(card->built, *built);
}

int64_t rsp_staged_start(const rsp_fused_shape *shape, int tensor) {
    int64_t start = 0;
    for (int before = 0; before < tensor && rsp_uses(shape, before); before++) {
        rsp_extent extent = rsp_extent_of(shape, before);
        int64_t elements = rsp_rows_of(shape, rsp_has_keys(before)) * extent.sizes[1] * extent.sizes[3];
        start += rsp_round_up(elements * rsp_type_bytes(before == RSP_FUSED_LSE ? RSP_F32 : shape->type),
                              RSP_CARD_ALIGNMENT);
    }
    return start;
}

/* Only where ranks have traded d_out, and so have not got the outputs that go with it. */
static int64_t stand_in_bytes(const rsp_pass *backward) {
    for (const rsp_step *step = backward->steps.items; step < backward->steps.items + backward->steps.count;
         step++) {
        if (step->kind != RSP_ATTEND) continue;
        rsp_view d_out = backward->views.items[step->views.start + 3];
        return d_out.place == RSP_D_OUT ? 0
                                        : rsp_round_up(rsp_length(rsp_view_bytes(d_out)), RSP_CARD_ALIGNMENT);
    }
    return 0;
}

/* The old memory goes only once the new is there: other plans still need it if this one does not fit. */
static rsp_status reserve(rsp_card *card, int64_t bytes) {
    if (bytes <= card->memory_bytes) return RSP_OK;
    void *old = card->memory, *memory;
    rsp_status status = RSP_CUDA(cudaMallocAsync, &memory, (size_t)bytes, card->stream);
    if (status != RSP_OK)
        return RSP_FAIL(status, "the plan needs %" PRId64 " bytes on the card: %s", bytes, rsp_last_error());
    card->memory = memory, card->memory_bytes = bytes;
    return old ? RSP_CUDA(cudaFreeAsync, old, card->stream) : RSP_OK;
}

rsp_status rsp_card_load(rsp_card *card, const rsp_plan *plan, const rsp_scores *scores, rsp_loaded *loaded) {
    rsp_lowered *lowered = &loaded->lowered;
    loaded->plan = plan;
    loaded->stand_in_bytes = stand_in_bytes(&plan->backward);
    RSP_TRY(rsp_take_scores(&loaded->scores, scores, &plan->shape));
    RSP_TRY(rsp_lower_plan(plan, loaded->scores.scale, card->capability, lowered));
    RSP_TRY(RSP_NEW(loaded->transfers, rsp_max(plan->forward.transfers, plan->backward.transfers)));
    const int64_t staging[] = {rsp_stand_in_start(&plan->forward),
                               rsp_stand_in_start(&plan->backward) + loaded->stand_in_bytes};
    int64_t bytes = rsp_max(rsp_max(staging[0], staging[1]), RSP_CARD_ALIGNMENT);
    for (int64_t i = 0; i < lowered->calls.count; i++) {
        rsp_fused_call *call = &lowered->calls.items[i];
        rsp_built built;
        RSP_TRY(find_or_build(card, &call->shape, &built));
        call->plan = built.plan;
        bytes = rsp_max(bytes, staging[call->shape.backward] +
                                   rsp_staged_start(&call->shape, RSP_FUSED_TENSORS) + built.workspace_bytes);
    }
    RSP_TRY(reserve(card, bytes));
    if (lowered->tables.count == 0) return RSP_OK;
    /* A copy from pageable memory has read it by the time it returns. */
    size_t table_bytes = (size_t)lowered->tables.count;
    RSP_TRY(RSP_CUDA(cudaMallocAsync, (void **)&loaded->tables, table_bytes, card->stream));
    return RSP_CUDA(cudaMemcpyAsync, loaded->tables, lowered->tables.items, table_bytes,
                    cudaMemcpyHostToDevice, card->stream);
}

void rsp_card_unload(const rsp_card *card, rsp_loaded *loaded, rsp_failure *failure) {
    if (loaded->tables) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, loaded->tables, card->stream));
    rsp_lowered_free(&loaded->lowered);
    free(loaded->transfers);
}
