/* Assigns a step's rows to micro-batches and replicas by their work. */
#include "engine/micro_batches.h"

#include "base/sorted.h"
#include "engine/decoder.h"

typedef struct load {
    double work;
    int64_t tokens;
} load;

static int heaviest_first(const void *left, const void *right) {
    const assigned_row *a = left, *b = right;
    if (a->work != b->work) return a->work > b->work ? -1 : 1;
    return (a->whole > b->whole) - (a->whole < b->whole);
}

static int by_micro_batch(const void *left, const void *right) {
    const assigned_row *a = left, *b = right;
    return a->micro_batch != b->micro_batch
               ? (a->micro_batch > b->micro_batch) - (a->micro_batch < b->micro_batch)
               : heaviest_first(a, b);
}

static void assign_row(assigned_row *assigned, int64_t micro_batch, int64_t replica, load *loads) {
    assigned->micro_batch = micro_batch, assigned->replica = replica;
    loads[replica].work += assigned->work, loads[replica].tokens += assigned->whole->tokens;
}

/* Finds the least loaded replica that can take the row and still finish no later than replica 0. Returns 0 if
 * there is none. */
static int64_t find_idle_replica(const assigned_row *light, const load *loads, int64_t replicas,
                                 int64_t most_tokens) {
    int64_t found = 0;
    for (int64_t i = 1; i < replicas; i++)
        if (loads[i].tokens + light->whole->tokens <= most_tokens &&
            loads[i].work + light->work <= loads[0].work && loads[i].work < loads[found].work)
            found = i;
    return found;
}

static void assign(micro_batches *batches, load *loads, int64_t replicas, int64_t most_tokens) {
    assigned_row *heavy = batches->rows.items, *end = heavy + batches->rows.count;
    for (batches->count = 0; heavy < end; batches->count++) {
        memset(loads, 0, (size_t)replicas * sizeof *loads);
        for (int64_t replica = 0; replica < replicas && heavy < end; replica++)
            assign_row(heavy++, batches->count, replica, loads);
        for (int64_t replica;
             heavy < end && (replica = find_idle_replica(end - 1, loads, replicas, most_tokens)) > 0;)
            assign_row(--end, batches->count, replica, loads);
    }
}

rsp_status micro_batches_assign(micro_batches *batches, const model_config *config, const row *rows,
                                int64_t count, int64_t replicas, int64_t most_tokens) {
    batches->rows.count = batches->count = 0, batches->work = 0;
    if (count == 0) return RSP_OK;
    for (const row *whole = rows; whole < rows + count; whole++) {
        const int64_t pairs[MASK_KINDS] = {row_pairs(whole, 0), row_pairs(whole, config->window)};
        double work = decoder_flops(config, whole->tokens, whole->targets, pairs);
        RSP_TRY(RSP_PUSH(batches->rows, (assigned_row){whole, .work = work}));
        batches->work += work;
    }
    load *loads;
    RSP_TRY(RSP_NEW(loads, replicas));
    qsort(batches->rows.items, (size_t)count, sizeof(assigned_row), heaviest_first);
    assign(batches, loads, replicas, most_tokens);
    qsort(batches->rows.items, (size_t)count, sizeof(assigned_row), by_micro_batch);
    free(loads);
    return RSP_OK;
}

void micro_batches_free(micro_batches *batches) {
    free(batches->rows.items);
    free(batches->own_samples.items);
}

rsp_status micro_batches_join(micro_batches *batches, int64_t micro_batch, int64_t replica, row *joined) {
    *joined = (row){0};
    batches->own_samples.count = 0, batches->first_row = NULL;
    for (int64_t i = RSP_FIRST_ABOVE(batches->rows.items, batches->rows.count, micro_batch, micro_batch - 1);
         i < batches->rows.count && batches->rows.items[i].micro_batch == micro_batch; i++) {
        const row *whole = batches->rows.items[i].whole;
        if (batches->rows.items[i].replica != replica) continue;
        if (!batches->first_row) batches->first_row = whole;
        for (int64_t j = 0; j < whole->sample_count; j++)
            RSP_TRY(RSP_PUSH(batches->own_samples, whole->samples[j]));
        joined->tokens += whole->tokens, joined->targets += whole->targets;
    }
    joined->samples = batches->own_samples.items, joined->sample_count = batches->own_samples.count;
    return RSP_OK;
}
