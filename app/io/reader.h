/* What the parts of a corpus share. walk.c finds the files. prose.c reads text, records.c tells a record's
 * kind, id_records.c and rollouts.c read two of those, and megatron.c an index. reader.c stores the documents
 * that they find, and corpus.c fetches them. */
#ifndef APP_IO_READER_H
#define APP_IO_READER_H

#include "io/catalog.h"
#include "io/corpus.h"
#include "io/fields.h"
#include "io/text.h"
#include "io/tokenizer.h"

/* From its `place` in `tokens`, a document has its ids, then its labels and each policy's log-probs if it has
 * them, all of 4 bytes a token. A kept record follows, after its length. */
struct corpus {
    spool documents, tokens;
    string_list files;
    int64_t vocabulary;
    bool keeps_records;
    uint64_t fingerprint;
    int64_t unwanted; /* records that their own marks left out */
    char *chat_template;
};

typedef struct reward {
    int64_t document, group;
    double value;
} reward;

typedef struct reward_group {
    double count, mean, squares;
    const char *file;                     /* of its first rollout */
    int64_t first_prompt, sampled_prompt; /* the second is the first to have two responses in it, or -1 */
} reward_group;

/* The rollouts with one prompt. */
typedef struct family {
    int64_t eldest, youngest, last_group;
} family;

typedef RSP_LIST(int64_t) index_list;

typedef struct reader {
    corpus *data;
    reading how;
    tokenizer *encoder; /* NULL until some text needs it */
    const char *file;
    record_fields fields;
    int64_t megatron_bytes; /* of the ids in all indices so far */

    /* The document being read, and what is not stored of it yet. */
    document open;
    token_list ids, labels;
    RSP_LIST(float) logprobs[POLICIES];
    index_list starts, other_starts; /* of a packed record's documents, but the first */
    byte_list record;                /* as JSON, or empty if it is not kept */
    byte_list group_name;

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

/* Whether a text is an array of objects, or its first line is a record. One of over LONG_FIRST_LINE bytes
 * need only start like one. */
enum { LONG_FIRST_LINE = 1 << 20 };
bool starts_with_record(reader *in, byte_span text);

/* Adds the records of an open file, of which `start` has been read. */
rsp_status read_records(reader *in, text_stream *stream, byte_span start);

/* These append to the open document. The last two read the record in `fields`, and give its tokens. */
rsp_status read_text(reader *in, byte_span text);
rsp_status read_ids(reader *in, field ids, token_list *list);
rsp_status read_id_record(reader *in, int64_t *tokens);
rsp_status read_rollout(reader *in, int64_t *tokens);

/* Sets `record` to the rollout without the log-probs that are being replaced. Ends the use of `fields`. */
rsp_status keep_rollout(reader *in, json *record);

/* loss_masks.c. The masks cover `labels` from `first` on. */
rsp_status record_is_wanted(const reader *in, bool *wanted);
bool field_says_false(json *value); /* also in a string, as a spreadsheet leaves it */
const field *find_token_mask(const reader *in);
rsp_status apply_token_masks(reader *in, int64_t first, const char *of_what);
rsp_status check_list(field list, int64_t length, const char *of_what);

/* boundaries.c. The first fills `starts`, and names a field that gave them. Both refuse padding. */
rsp_status find_boundaries(reader *in, int64_t tokens, const char **told_by);
rsp_status check_unpacked(reader *in, int64_t tokens);

/* Of the open rollout, whose prompt has that number. */
rsp_status add_reward(reader *in, double value, field group, int64_t prompt);

/* From the rewards, once all are read. */
rsp_status find_advantages(reader *in);

rsp_status fetch_megatron_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids);

#endif
