#include "io/dataset.h"

static rsp_status load_document(dataset *data, int64_t index) {
    document record;
    RSP_TRY(corpus_document(data->source, index, &record));
    int64_t start = data->ids.count, end = start + record.length;
    rsp_range all = {0, record.length};
    RSP_TRY(RSP_RESERVE(data->ids, record.length + 1));
    RSP_TRY(RSP_RESERVE(data->labels, record.length + 1));
    RSP_TRY(corpus_ids(data->source, &record, all, data->ids.items + start));
    RSP_TRY(corpus_labels(data->source, &record, all, data->labels.items + start));
    data->ids.count = data->labels.count = end;
    for (policy p = 0; p < POLICIES; p++) {
        if (!record.has_logprobs[p]) continue;
        while (data->logprobs[p].count < end) RSP_TRY(RSP_PUSH(data->logprobs[p], 0));
        RSP_TRY(corpus_logprobs(data->source, &record, p, all, data->logprobs[p].items + start));
    }
    byte_list json = {0};
    RSP_TRY(RSP_PUSH(data->records, NULL));
    rsp_status status = corpus_record(data->source, &record, &json);
    data->records.items[index] = json.items;
    record.place = start;
    return status == RSP_OK ? RSP_PUSH(data->documents, record) : status;
}

rsp_status dataset_read(const char *path, reading how, dataset *data) {
    *data = (dataset){0};
    rsp_status status = corpus_open(&path, 1, how, &data->source);
    for (int64_t i = 0; status == RSP_OK && i < corpus_documents(data->source); i++)
        status = load_document(data, i);
    if (status != RSP_OK) dataset_free(data);
    return status;
}

void dataset_free(dataset *data) {
    corpus_close(data->source);
    for (int64_t i = 0; i < data->records.count; i++) free(data->records.items[i]);
    free(data->records.items);
    for (policy p = 0; p < POLICIES; p++) free(data->logprobs[p].items);
    free(data->documents.items), free(data->ids.items), free(data->labels.items);
    *data = (dataset){0};
}
