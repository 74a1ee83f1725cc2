/* Implements `ringspan score`: the forward pass alone, once over the data and in its order. Rank 0 prints a
 * record as soon as its last row is done. */
#include <inttypes.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>

#include "base/clock.h"
#include "cli/commands.h"
#include "engine/engine.h"
#include "os/atomic.h"
#include "os/file.h"

/* Perplexity, overall and by position. Where it stops falling, the model has stopped using its context. */

enum { POSITION_BANDS = 32 };

/* Starts zeroed. Each band of positions ends at twice the last one's end. */
typedef struct perplexity {
    int64_t targets[POSITION_BANDS];
    double losses[POSITION_BANDS];
} perplexity;

static int64_t last_of(int band) { return (int64_t)16 << band; }

/* A target's position is the number of tokens that it is predicted from. */
static void perplexity_add(perplexity *p, int64_t position, float logprob) {
    int band = 0;
    while (position > last_of(band)) band++;
    p->targets[band]++;
    p->losses[band] -= logprob;
}

static void perplexity_print(const perplexity *p, FILE *stream) {
    int64_t targets = 0;
    double loss = 0;
    for (int band = 0; band < POSITION_BANDS; band++) targets += p->targets[band], loss += p->losses[band];
    if (targets == 0) {
        fputs("no token has a target, so there is no perplexity\n", stream);
        return;
    }
    fprintf(stream, "perplexity %.6g (loss %.6f) over %" PRId64 " targets\n%21s %12s %12s\n",
            exp(loss / (double)targets), loss / (double)targets, targets, "positions", "targets",
            "perplexity");
    for (int band = 0; band < POSITION_BANDS; band++) {
        char positions[48];
        if (p->targets[band] == 0) continue;
        snprintf(positions, sizeof positions, "%" PRId64 " to %" PRId64, band ? last_of(band - 1) + 1 : 1,
                 last_of(band));
        fprintf(stream, "%21s %12" PRId64 " %12.6g\n", positions, p->targets[band],
                exp(p->losses[band] / (double)p->targets[band]));
    }
}

/* The loop of one rank */

/* Read-only, and shared by the ranks of a process. */
typedef struct scoring {
    engine_settings engine;
    const dataset *data; /* one source, read in order, one row per step */
    int64_t rows;
    FILE *stream;     /* of rank 0 */
    const char *path; /* for messages */
    unsigned add;     /* a bit for each policy whose log-probs are added to the records */
} scoring;

enum { SECONDS_BETWEEN_REPORTS = 10 };

typedef RSP_LIST(float) float_list;

typedef struct rank_state {
    const scoring *run;
    const corpus *data;
    rsp_group *group;
    engine engine;
    packer rows;
    float *logprobs, *entropy; /* of a row, by entry */
    /* These are used on rank 0 only. */
    int32_t *labels;                        /* of one sample */
    float_list open_logprobs, open_entropy; /* of the first record that is not printed yet */
    byte_list record;
    int64_t printed;
    perplexity perplexity;
} rank_state;

/* Prints enough digits for the numbers to read back to the same bits. */
static void print_field(FILE *stream, const char *before, const char *name, const float_list *values) {
    fprintf(stream, "%s\"%s\": [", before, name);
    for (int64_t i = 0; i < values->count; i++) fprintf(stream, i ? ", %.9g" : "%.9g", values->items[i]);
    fputc(']', stream);
}

static rsp_status print_scores(rank_state *r) {
    FILE *stream = r->run->stream;
    document record;
    if (r->run->add) {
        RSP_TRY(corpus_document(r->data, r->printed, &record));
        RSP_TRY(corpus_record(r->data, &record, &r->record));
        fwrite(r->record.items, 1, (size_t)rsp_max(r->record.count - 1, 0), stream); /* without the } */
        for (policy p = 0; p < POLICIES; p++)
            if (r->run->add >> p & 1) print_field(stream, ", ", POLICY_FIELDS[p], &r->open_logprobs);
    } else {
        print_field(stream, "{", "logprobs", &r->open_logprobs);
        print_field(stream, ", ", "entropy", &r->open_entropy);
    }
    fputs("}\n", stream);
    return RSP_OK;
}

/* Also prints the records without tokens, which are in no row. */
static rsp_status print_up_to(rank_state *r, int64_t end) {
    for (; r->printed < end; r->printed++) {
        RSP_TRY(print_scores(r));
        r->open_logprobs.count = r->open_entropy.count = 0;
    }
    return RSP_OK;
}

static rsp_status take_sample(rank_state *r, const sample *p, const float *logprobs, const float *entropy) {
    RSP_TRY(print_up_to(r, p->index));
    RSP_TRY(corpus_labels(r->data, &p->record, p->targets, r->labels));
    for (int64_t i = 0, at = p->targets.start; at < p->targets.end; i++, at++) {
        if (!isfinite(logprobs[i]) || !isfinite(entropy[i])) {
            DOCUMENT_FAIL(&p->record, "a log-prob or entropy is not finite; are the model's weights?");
            return RSP_SYSTEM;
        }
        RSP_TRY(RSP_PUSH(r->open_logprobs, logprobs[i]));
        RSP_TRY(RSP_PUSH(r->open_entropy, entropy[i]));
        if (r->labels[i] != NO_LABEL) perplexity_add(&r->perplexity, at - p->tokens.start, logprobs[i]);
    }
    return print_up_to(r, p->index + (p->tokens.end == p->record.length));
}

static rsp_status take_row(rank_state *r, const row *whole) {
    for (int64_t i = 0, entry = 0; i < whole->sample_count; entry += rsp_length(whole->samples[i++].targets))
        RSP_TRY(take_sample(r, &whole->samples[i], r->logprobs + entry, r->entropy + entry));
    return fflush(r->run->stream) == 0 ? RSP_OK : FILE_FAIL("write to", r->run->path);
}

static rsp_status fetch_row(rank_state *r) {
    RSP_TRY(packer_next_step(&r->rows));
    return runner_prepare(&r->engine.runner, r->rows.rows.items);
}

static rsp_status score_next_row(rank_state *r) {
    const shard *own = &r->engine.runner.own;
    predictions made;
    RSP_TRY(rsp_group_agree(r->group, fetch_row(r)));
    RSP_TRY(runner_predict(&r->engine.runner, &made));
    RSP_TRY(rsp_terms_unshard(r->group, own->terms, made.logprobs, sizeof(float), r->logprobs));
    RSP_TRY(rsp_terms_unshard(r->group, own->terms, made.entropy, sizeof(float), r->entropy));
    return ON_ROOT(r->group, take_row(r, r->rows.rows.items));
}

static rsp_status set_up(rank_state *r) {
    int64_t entries = dataset_most_row_tokens(r->run->data);
    RSP_TRY(RSP_NEW(r->logprobs, entries));
    RSP_TRY(RSP_NEW(r->entropy, entries));
    RSP_TRY(RSP_NEW(r->labels, entries));
    return packer_init(&r->rows, r->run->data);
}

static rsp_status score_rows(rank_state *r) {
    RSP_TRY(engine_init(&r->engine, r->group, &r->run->engine));
    RSP_TRY(rsp_group_agree(r->group, set_up(r)));
    double start = rsp_seconds(), reported = start;
    for (int64_t done = 1, tokens = 0, is_over = r->run->data->tokens == 0; !is_over; done++) {
        RSP_TRY(score_next_row(r));
        tokens += r->rows.rows.items->tokens, is_over = packer_ended_epoch(&r->rows);
        if (!is_root(r->group) || (!is_over && rsp_seconds() < reported + SECONDS_BETWEEN_REPORTS)) continue;
        reported = rsp_seconds();
        fprintf(stderr, "row %" PRId64 "/%" PRId64 "  %.0f tokens/s\n", done, is_over ? done : r->run->rows,
                (double)tokens / (reported - start));
    }
    if (is_root(r->group)) perplexity_print(&r->perplexity, stderr);
    return ON_ROOT(r->group, print_up_to(r, corpus_documents(r->data)));
}

static rsp_status score_rank(rsp_group *group, void *context) {
    const scoring *run = context;
    rank_state r = {.run = run, .data = run->data->sources.items[0].data, .group = group};
    rsp_status status = score_rows(&r);
    free(r.logprobs);
    free(r.entropy);
    free(r.labels);
    packer_free(&r.rows);
    free(r.open_logprobs.items);
    free(r.open_entropy.items);
    free(r.record.items);
    engine_free(&r.engine);
    return status;
}

/* The subcommand */

/* Short documents are packed into rows of this many tokens, or of the longest document's length. */
enum { USUAL_ROW_TOKENS = 4096 };

static rsp_status check_record(void *context, const document *record) {
    (void)context;
    return record->prompt > 0
               ? RSP_OK
               : DOCUMENT_FAIL(record, "--add needs rollouts, which have prompt_ids and response_ids");
}

static rsp_status read_data(const options *given, inputs *in) {
    corpus *data;
    read_options how = inputs_for_reading(given, in);
    how.rollouts_first = how.reads_unwanted = true, how.replacing = (unsigned)given->add;
    RSP_TRY(corpus_open(&given->data, 1, how, &data));
    in->data.packing = (packing){.seq_len = given->packing.seq_len,
                                 .rows_per_step = 1,
                                 .copy_prompts = given->packing.copy_prompts || given->plan.exact};
    RSP_TRY(dataset_for_scoring(&in->data, data, USUAL_ROW_TOKENS));
    if (given->add) RSP_TRY(corpus_visit(data, check_record, NULL));
    RSP_TRY(source_model_check_length(&in->model, in->data.longest_sample, "--seq-len"));
    return packing_summarize(&in->data, &in->packed);
}

static rsp_status score_into_file(const launch *l, scoring *run) {
    atomic_file file = {0};
    RSP_TRY(ON_ROOT(l->group, atomic_file_open(run->path, &file)));
    run->stream = file.stream;
    rsp_status status = launch_run(l, score_rank, run);
    return rsp_group_agree(l->group, is_root(l->group) ? atomic_file_close(&file, status) : status);
}

static rsp_status score(const options *given, inputs *in) {
    const launch *l = &in->launch;
    char resolved[PATH_MAX];
    RSP_TRY(inputs_launch(given, SCORE, in));
    RSP_TRY(rsp_group_agree(l->group,
                            is_root(l->group) && given->out ? path_check_new(given->out, resolved) : RSP_OK));
    RSP_TRY(inputs_open_model(given, SCORE, in));
    RSP_TRY(inputs_check_data(in, &in->data, read_data(given, in)));

    scoring run = {inputs_for_engine(given, in),
                   &in->data,
                   in->packed.rows,
                   stdout,
                   given->out ? given->out : "standard output",
                   (unsigned)given->add};
    run.engine.rows.activations.keep = KEEP_NOTHING, run.engine.rows.ignores_labels = true;
    RSP_TRY(rsp_group_agree(l->group, engine_check(&run.engine, l->cp)));
    memory_plan memory = {&run.engine, NULL, NEVER, .most_bytes = given->max_memory};
    RSP_TRY(rsp_group_agree(l->group, memory_plan_make(&memory, l)));
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l)));
    if (is_root(l->group)) inputs_describe(in);
    return given->out ? score_into_file(l, &run) : launch_run(l, score_rank, &run);
}

rsp_status run_score(options *given) {
    inputs in = {0};
    rsp_status status = score(given, &in);
    inputs_free(&in);
    return status;
}
