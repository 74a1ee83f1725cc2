#include "score/printing.h"

static void print_field(FILE *stream, const char *before, const char *name, const float_list *values) {
    fprintf(stream, "%s\"%s\": [", before, name);
    for (int64_t i = 0; i < values->count; i++) fprintf(stream, i ? ", %.9g" : "%.9g", values->items[i]);
    fputc(']', stream);
}

/* Without its closing brace. */
static rsp_status print_record(FILE *stream, const corpus *data, int64_t index) {
    document record;
    byte_list kept = {0};
    RSP_TRY(corpus_document(data, index, &record));
    rsp_status status = corpus_record(data, &record, &kept);
    if (status == RSP_OK && kept.count > 0) fwrite(kept.items, 1, (size_t)kept.count - 1, stream);
    free(kept.items);
    return status;
}

rsp_status print_scores(FILE *stream, const corpus *data, int64_t index, const scores *s, unsigned add) {
    if (add) {
        RSP_TRY(print_record(stream, data, index));
        for (policy p = 0; p < POLICIES; p++)
            if (add >> p & 1) print_field(stream, ", ", POLICY_FIELDS[p], &s->logprobs);
    } else {
        print_field(stream, "{", "logprobs", &s->logprobs);
        print_field(stream, ", ", "entropy", &s->entropy);
    }
    fputs("}\n", stream);
    return RSP_OK;
}
