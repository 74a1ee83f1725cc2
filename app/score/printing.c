#include "score/printing.h"

#include "io/json.h"

static void print_field(FILE *stream, const char *before, const char *name, const float_list *values) {
    fprintf(stream, "%s\"%s\": [", before, name);
    for (int64_t i = 0; i < values->count; i++) fprintf(stream, i ? ", %.9g" : "%.9g", values->items[i]);
    fputc(']', stream);
}

/* Without the fields that are to be added, and without its closing brace. */
static rsp_status print_record(FILE *stream, const document *record, char *kept, unsigned add) {
    json_object *fields;
    const char *text;
    RSP_TRY(json_parse(record->file, &(byte_list){.items = kept, .count = (int64_t)strlen(kept)}, &fields));
    for (policy p = 0; p < POLICIES; p++)
        if (add >> p & 1) json_object_object_del(fields, POLICY_FIELDS[p]);
    rsp_status status = json_print(fields, JSON_C_TO_STRING_PLAIN, &text);
    if (status == RSP_OK) fwrite(text, 1, strlen(text) - 1, stream);
    json_object_put(fields);
    return status;
}

rsp_status print_scores(FILE *stream, const dataset *data, int64_t index, const scores *s, unsigned add) {
    if (add) {
        RSP_TRY(print_record(stream, &data->documents.items[index], data->records.items[index], add));
        for (policy p = 0; p < POLICIES; p++)
            if (add >> p & 1) print_field(stream, ", ", POLICY_FIELDS[p], &s->logprobs);
    } else {
        print_field(stream, "{", "logprobs", &s->logprobs);
        print_field(stream, ", ", "entropy", &s->entropy);
    }
    fputs("}\n", stream);
    return RSP_OK;
}
