/* The user's data as documents of token ids: text files, folders of them, and JSON Lines. */
#ifndef APP_IO_DATASET_H
#define APP_IO_DATASET_H

#include "io/tokenizer.h"

enum { NO_LABEL = -100 };

/* The policies whose log-probs a rollout may carry, and the names of their fields. */
typedef enum policy { OLD_POLICY, REF_POLICY, POLICIES } policy;
extern const char *const POLICY_FIELDS[POLICIES];

typedef struct document {
    int64_t start, length; /* in the dataset's ids and labels; the length may be 0 */
    bool has_labels;       /* the record gave its own or is a rollout, so it cannot be cut just anywhere */
    const char *file;      /* where it came from, for messages */
    int64_t line;          /* 0 when the whole file is the document */

    /* A rollout is a prompt and a response. */
    int64_t prompt;  /* its length; 0 if this is no rollout */
    int64_t eldest;  /* the first document with this prompt, or else this one */
    float advantage; /* NAN if the record has neither one nor a reward and a group */
    bool has_logprobs[POLICIES];
} document;

typedef struct dataset {
    RSP_LIST(document) documents;
    token_list ids;
    token_list labels; /* unshifted; the ids themselves where a record has none */
    /* Beside the ids, as far as a record has any. Only those of unmasked tokens mean anything. */
    RSP_LIST(float) logprobs[POLICIES];
    RSP_LIST(char *) files;
    RSP_LIST(char *) records; /* each rollout as JSON, if kept */
} dataset;

typedef struct reading {
    const char *model_folder; /* whose tokenizer is loaded at the first record that is text */
    int64_t vocabulary;       /* ids and labels must lie below it */
    bool rollouts_first;      /* a record that also has input_ids or text is read as a rollout */
    unsigned replacing; /* a bit for each policy whose log-probs are not read; with any, records are kept */
} reading;

/* Reads a file or a folder. A failure leaves `data` empty. */
rsp_status dataset_read(const char *path, reading how, dataset *data);
void dataset_free(dataset *data);

/* Puts the document's file and line before the error text, and returns RSP_INVALID. */
rsp_status document_blame(const document *record);
#define DOCUMENT_FAIL(record, ...) (rsp_set_error(__VA_ARGS__), document_blame(record))

#endif
