/* The user's data as documents of token ids: text files, folders of them, and JSON Lines. */
#ifndef APP_IO_DATASET_H
#define APP_IO_DATASET_H

#include "io/tokenizer.h"

enum { NO_LABEL = -100 };

typedef struct document {
    int64_t start, length; /* in the dataset's ids and labels; the length may be 0 */
    bool has_labels;       /* the record gave its own, so it cannot be cut just anywhere */
    const char *file;      /* where it came from, for messages */
    int64_t line;          /* 0 when the whole file is the document */
} document;

typedef struct dataset {
    RSP_LIST(document) documents;
    token_list ids;
    token_list labels; /* unshifted; the ids themselves where a record has none */
    RSP_LIST(char *) files;
} dataset;

/* Reads a file or a folder. The model folder's tokenizer is loaded at the first record that is text.
 * Ids and labels must lie below `vocabulary`. A failure leaves `data` empty. */
rsp_status dataset_read(const char *path, const char *model_folder, int64_t vocabulary, dataset *data);
void dataset_free(dataset *data);

#endif
