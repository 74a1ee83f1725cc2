#include "score/printing.h"

#include "io/json.h"

static void print_field(FILE *stream, const char *before, const char *name, const float_list *values) {
    fprintf(stream, "%s\"%s\": [", before, name);
    for (int64_t i = 0; i < values->count; i++) fprintf(stream, i ? ", %.9g" : "%.9g", values->items[i]);
    fputc(']', stream);
}

/* Without the fields that are to be added, and without its closing brace. */
static rsp_status print_record(FILE *stream, const corpus *data, int64_t index, unsigned add) {
    document record;
    byte_list kept = {0};
    json_object *fields = NULL;
    const char *text;
    rsp_status status;
    RSP_TRY(corpus_document(data, index, &record));
    RSP_TRY_OR_DONE(corpus_record(data, &record, &kept));
    RSP_TRY_OR_DONE(json_parse(record.file, &kept, &fields));
    for (policy p = 0; p < POLICIES; p++)
        if (add >> p & 1) json_object_object_del(fields, POLICY_FIELDS[p]);
    RSP_TRY_OR_DONE(json_print(fields, JSON_C_TO_STRING_PLAIN, &text));
    fwrite(text, 1, strlen(text) - 1, stream);
done:
    free(kept.items);
    json_object_put(fields);
    return status;
}

rsp_status print_scores(FILE *stream, const corpus *data, int64_t index, const scores *s, unsigned add) {
    if (add) {
        RSP_TRY(print_record(stream, data, index, add));
        for (policy p = 0; p < POLICIES; p++)
            if (add >> p & 1) print_field(stream, ", ", POLICY_FIELDS[p], &s->logprobs);
    } else {
        print_field(stream, "{", "logprobs", &s->logprobs);
        print_field(stream, ", ", "entropy", &s->entropy);
    }
    fputs("}\n", stream);
    return RSP_OK;
}
