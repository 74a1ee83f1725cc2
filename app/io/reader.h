/* What the parts of a corpus share. walk.c finds the files. prose.c reads text, records.c a record's ids,
 * rollouts.c the rest of a rollout, and megatron.c an index. reader.c stores the documents that they find,
 * and corpus.c fetches them. */
#ifndef APP_IO_READER_H
#define APP_IO_READER_H

#include "io/catalog.h"
#include "io/corpus.h"
#include "io/json.h"
#include "io/tokenizer.h"

/* From its `place` in `tokens`, a document has its ids, then its labels and each policy's log-probs if it has
 * them, all of 4 bytes a token. A kept record follows, after its length. */
struct corpus {
    spool documents, tokens;
    RSP_LIST(char *) files;
    int64_t vocabulary;
    bool keeps_records;
    uint64_t fingerprint;
};

typedef struct reward {
    int64_t document, group;
    double value;
} reward;

typedef struct reward_group {
    double count, mean, squares;
} reward_group;

/* The rollouts with one prompt. */
typedef struct family {
    int64_t eldest, youngest;
} family;

typedef struct reader {
    corpus *data;
    reading how;
    tokenizer *encoder; /* NULL until some text needs it */
    const char *file;
    bool warned_of_mask;
    int64_t megatron_bytes; /* of the ids in all indices so far */

    /* The document being read, and what is not stored of it yet. */
    document open;
    token_list ids, labels;
    RSP_LIST(float) logprobs[POLICIES];
    const char *record; /* as JSON, if it is kept */

    catalog group_names, prompts; /* number the next two */
    RSP_LIST(reward_group) groups;
    RSP_LIST(family) families;
    RSP_LIST(reward) rewards; /* of the rollouts that lack an advantage */
} reader;

/* Every reader_start is followed by a reader_finish, which takes the status of the reading between them and
 * hands over the corpus, or NULL. */
rsp_status reader_start(reader *in, reading how);
rsp_status reader_finish(reader *in, rsp_status status, corpus **made);

void start_document(reader *in, int64_t line);
rsp_status store_ids(reader *in); /* makes room for more of a long document */
rsp_status end_document(reader *in);

/* Changes the field at `offset` of a document that has ended. */
rsp_status amend_document(reader *in, int64_t index, size_t offset, const void *value, size_t size);

/* Checkpoints store the result: what is added, and in which order, must never change. */
void fingerprint_integer(reader *in, int64_t value);
void fingerprint_real(reader *in, double value);
void fingerprint_ids(reader *in, const int32_t *ids, int64_t count);

#define OTHER_MODEL_QUESTION "was the file tokenized for another model?"

static inline rsp_status check_id(int64_t vocabulary, const char *what, int64_t id, const char *question) {
    if (id >= 0 && id < vocabulary && id <= INT32_MAX) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s %" PRId64 " is outside this model's vocabulary (%" PRId64 "); %s", what,
                    id, vocabulary, question);
}

/* These add the documents of `file`. */
rsp_status read_text_file(reader *in);
rsp_status read_records_file(reader *in);
rsp_status read_megatron_file(reader *in, const char *index_path);

/* These append to the open document. */
rsp_status read_text(reader *in, byte_span text);
rsp_status read_ids(reader *in, json_object *record, const char *field, token_list *list);
rsp_status read_rollout(reader *in, json_object *record);

/* Other fields may be ignored, but padding would be trained on as if it were text. */
rsp_status check_unpadded(json_object *record);

/* From the rewards, once all are read. */
rsp_status find_advantages(reader *in);

rsp_status fetch_megatron_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids);

#endif
