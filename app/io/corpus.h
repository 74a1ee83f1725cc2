/* The user's data as numbered documents of token ids, of which any part can be fetched. Files are read once,
 * as streams, and their tokens kept in a spool; Megatron's stay where they are. */
#ifndef APP_IO_CORPUS_H
#define APP_IO_CORPUS_H

#include "base/range.h"
#include "io/bytes.h"

enum { NO_LABEL = -100 };

/* The policies whose log-probs a rollout may carry, and the names of their fields. */
typedef enum policy { OLD_POLICY, REF_POLICY, POLICIES } policy;
extern const char *const POLICY_FIELDS[POLICIES];

typedef struct document {
    int64_t length;   /* may be 0 */
    int64_t place;    /* of its tokens: the corpus's own */
    const char *file; /* where it came from, for messages */
    int64_t line;     /* 0 when the whole file is the document; in Megatron's, its number from 1 */

    /* A rollout is a prompt and a response. */
    int64_t prompt;       /* its length; 0 if this is no rollout */
    int64_t eldest;       /* the first document with this prompt, or else this one */
    int64_t next_sibling; /* the next with this prompt, or 0 */
    float advantage;      /* NAN if the record has neither one nor a reward and a group */
    bool has_logprobs[POLICIES];

    bool has_labels; /* the record gave its own or is a rollout, so it cannot be cut just anywhere */

    uint8_t megatron_type; /* the corpus's own: how `file` holds the ids, or 0 if the spool does */
} document;

/* Which rollouts' rewards are compared: those of one `group`, or only those that also share their prompt. */
typedef enum grouping { GROUP_UNLESS_REUSED, GROUP_BY_NAME, GROUP_BY_PROMPT } grouping;

/* What is read of a folder that has splits. SPLIT_HELD_OUT is the validation split, or else the test split.
 */
typedef enum data_split { SPLIT_TRAIN, SPLIT_VALIDATION, SPLIT_TEST, SPLIT_ALL, SPLIT_HELD_OUT } data_split;

typedef struct reading {
    const char *model_folder; /* whose tokenizer is loaded at the first record that is text */
    bool tokenizer_json_only;
    int64_t vocabulary;  /* ids and labels must lie below it */
    bool rollouts_first; /* a record that also has input_ids or text is read as a rollout */
    unsigned replacing;  /* a bit for each policy whose log-probs are not read; with any, records are kept */
    bool reads_unwanted; /* or else a record that is marked as not for training is an empty document */
    const char *const *renamings; /* of fields, as "NAME=MEANING" */
    int64_t renaming_count;
    grouping grouping;
    data_split split;
    bool takes_lone_split; /* a folder with one split is read, whichever it is */
    const char *out;       /* a run's folder, which is no data if it lies in a folder of data; may be NULL */
    bool is_quiet;
    int64_t conventions; /* 1 reads as version 0.1.0 did */
} reading;

typedef struct corpus corpus; /* read-only once open: threads may share it */

/* Reads files and folders, one after the other. A failure leaves `*opened` NULL. */
rsp_status corpus_open(const char *const *paths, int64_t count, reading how, corpus **opened);

/* Of documents that lie behind each other in `ids`. */
rsp_status corpus_of_ids(const int32_t *ids, const int64_t *lengths, int64_t documents, corpus **made);
void corpus_close(corpus *data);

int64_t corpus_documents(const corpus *data);

/* The Jinja template that its chats were rendered with, if a record brought one, or NULL. */
const char *corpus_chat_template(const corpus *data);

/* Of all that training would see, whatever the files' names and compression. Checkpoints store it. */
uint64_t corpus_fingerprint(const corpus *data);

rsp_status corpus_document(const corpus *data, int64_t index, document *record);

/* Visits every document. */
typedef rsp_status document_visitor(void *context, const document *record);
rsp_status corpus_visit(const corpus *data, document_visitor *visit, void *context);

/* `tokens` count from the document's start. Labels are unshifted, and the ids themselves where a record has
 * none. Of log-probs, which the record must have, only those of unmasked tokens mean anything. */
rsp_status corpus_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids);
rsp_status corpus_labels(const corpus *data, const document *record, rsp_range tokens, int32_t *labels);
rsp_status corpus_logprobs(const corpus *data, const document *record, policy which, rsp_range tokens,
                           float *logprobs);

/* Replaces `text` by a rollout's record, if those are kept. */
rsp_status corpus_record(const corpus *data, const document *record, byte_list *text);

/* Puts the document's file and line before the error text, and returns RSP_INVALID. */
rsp_status document_blame(const document *record);
#define DOCUMENT_FAIL(record, ...) (rsp_set_error(__VA_ARGS__), document_blame(record))

#endif
