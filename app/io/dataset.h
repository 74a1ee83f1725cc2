/* A corpus, loaded into memory whole. */
#ifndef APP_IO_DATASET_H
#define APP_IO_DATASET_H

#include "io/corpus.h"
#include "io/tokenizer.h"

typedef struct dataset {
    corpus *source;
    RSP_LIST(document) documents; /* whose `place` is in the lists below */
    token_list ids, labels;
    RSP_LIST(float) logprobs[POLICIES];
    RSP_LIST(char *) records; /* each rollout as JSON, if kept */
} dataset;

/* Reads a file or a folder. A failure leaves `data` empty. */
rsp_status dataset_read(const char *path, reading how, dataset *data);
void dataset_free(dataset *data);

#endif
