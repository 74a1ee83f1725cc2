/* Declares the corpus: the user's data as numbered documents of token ids, of which any part can be fetched.
 * Files are read once, as streams, and their tokens are kept in a spool. Those in Megatron's format stay
 * where they are. */
#ifndef APP_DATA_CORPUS_H
#define APP_DATA_CORPUS_H

#include "base/range.h"
#include "os/spool.h"

enum { NO_LABEL = -100 };

/* The policies whose log-probs a rollout may carry, and the names of their fields. */
typedef enum policy { OLD_POLICY, REF_POLICY, POLICIES } policy;
extern const char *const POLICY_FIELDS[POLICIES];

/* The type of the ids in a file, by Megatron's codes. */
typedef enum megatron_type {
    MEGATRON_UINT8 = 1,
    MEGATRON_INT8,
    MEGATRON_INT16,
    MEGATRON_INT32,
    MEGATRON_INT64,
    MEGATRON_FLOAT64,
    MEGATRON_FLOAT32,
    MEGATRON_UINT16,
} megatron_type;

typedef struct document {
    int64_t length;   /* may be 0 */
    int64_t place;    /* of its tokens in the spool or the file */
    const char *file; /* where it came from, for messages */
    int64_t line;     /* 0 when the whole file is the document; in Megatron's, its number from 1 */

    /* A rollout is a prompt and a response. */
    int64_t prompt;            /* its length; 0 if this is no rollout */
    int64_t first_with_prompt; /* the first document with this prompt, or else this one */
    int64_t next_with_prompt;  /* the next with this prompt, or 0 */
    float advantage;           /* NAN if the record has neither one nor a reward and a group */
    bool has_logprobs[POLICIES];

    bool has_labels; /* the record has labels or is a rollout, so it cannot be cut at any point */

    uint8_t megatron_type; /* how `file` stores the ids, or 0 if they are in the spool */
} document;

/* Which rollouts' rewards are compared: all with the same `group`, or only those with the same prompt too. */
typedef enum grouping { GROUP_UNLESS_REUSED, GROUP_BY_NAME, GROUP_BY_PROMPT } grouping;

/* Which split of a dataset folder is read. SPLIT_HELD_OUT is the validation split, or else the test split. */
typedef enum data_split { SPLIT_TRAIN, SPLIT_VALIDATION, SPLIT_TEST, SPLIT_ALL, SPLIT_HELD_OUT } data_split;

typedef struct read_options {
    const char *model_folder; /* whose tokenizer is loaded at the first record that is text */
    bool tokenizer_json_only;
    int64_t vocabulary;  /* ids and labels must lie below it */
    bool rollouts_first; /* a record that also has input_ids or text is read as a rollout */
    unsigned replacing;  /* a bit for each policy whose log-probs are not read; with any, records are kept */
    bool reads_unwanted; /* otherwise a record marked as not for training is empty */
    const char *const *renamings; /* of fields, as "NAME=MEANING" */
    int64_t renaming_count;
    grouping grouping;
    data_split split;
    bool takes_lone_split; /* a folder with one split is read, whichever it is */
    const char *out;       /* a run's folder, to skip inside a data folder; may be NULL */
    bool is_quiet;
    int64_t conventions; /* 1 reads as version 0.1.0 did */
} read_options;

/* Read-only once it is open, so threads may share it. From its `place` in `tokens`, a document has its ids,
 * then its labels and each policy's log-probs if it has them, all of 4 bytes a token. A kept record follows,
 * after its length. */
typedef struct corpus {
    spool documents, tokens;
    string_list files;
    int64_t vocabulary;
    bool keeps_records;
    uint64_t fingerprint; /* of all that training sees, whatever the files' names; checkpoints store it */
    int64_t unwanted;     /* records left out because they are marked as not for training */
    char *chat_template;  /* the Jinja source that a record brought, or NULL */
} corpus;

/* Reads files and folders, one after the other. A failure leaves `*opened` NULL. */
rsp_status corpus_open(const char *const *paths, int64_t count, read_options how, corpus **opened);

/* Makes a corpus of documents that follow each other in `ids`. */
rsp_status corpus_of_ids(const int32_t *ids, const int64_t *lengths, int64_t documents, corpus **made);
void corpus_close(corpus *data);

int64_t corpus_documents(const corpus *data);

rsp_status corpus_document(const corpus *data, int64_t index, document *record);

/* Visits every document. */
typedef rsp_status document_visitor(void *context, const document *record);
rsp_status corpus_visit(const corpus *data, document_visitor *visit, void *context);

/* `tokens` count from the document's start. Labels are unshifted, and equal the ids if the record has none.
 * The record must have the log-probs that are asked for, and only those of unmasked tokens are meaningful. */
rsp_status corpus_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids);
rsp_status corpus_labels(const corpus *data, const document *record, rsp_range tokens, int32_t *labels);
rsp_status corpus_logprobs(const corpus *data, const document *record, policy which, rsp_range tokens,
                           float *logprobs);

/* Replaces `text` by a rollout's record, if those are kept. */
rsp_status corpus_record(const corpus *data, const document *record, byte_list *text);

/* Reads and checks the ids of a document in an open Megatron file. Types other than integers have size 0. */
rsp_status read_file_ids(int descriptor, const document *record, int64_t vocabulary, rsp_range tokens,
                         int32_t *ids);
int64_t megatron_type_bytes(uint8_t type);

#define OTHER_MODEL_QUESTION "was the file tokenized for another model?"

static inline rsp_status check_id(int64_t vocabulary, const char *what, int64_t id, const char *question) {
    if (id >= 0 && id < vocabulary && id <= INT32_MAX) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s %" PRId64 " is outside this model's vocabulary (%" PRId64 "); %s", what,
                    id, vocabulary, question);
}

/* Puts the document's file and line before the error text, and returns RSP_INVALID. */
rsp_status document_error(const document *record);
#define DOCUMENT_FAIL(record, ...) (rsp_set_error(__VA_ARGS__), document_error(record))

#endif
