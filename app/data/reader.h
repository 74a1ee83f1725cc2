/* Declares what the readers of data share. open.c finds the files, and text_files.c, records.c and megatron.c
 * read one kind each. reader.c stores the documents that they find. */
#ifndef APP_DATA_READER_H
#define APP_DATA_READER_H

#include "data/corpus.h"
#include "data/fields.h"
#include "data/interner.h"
#include "formats/text.h"
#include "tokenizer/tokenizer.h"

typedef struct reward {
    int64_t document, group;
    double value;
} reward;

typedef struct reward_group {
    double count, mean, squares;
    const char *file;                     /* of its first rollout */
    int64_t first_prompt, sampled_prompt; /* the latter is the first with two responses, or -1 */
} reward_group;

/* The rollouts that share one prompt. */
typedef struct shared_prompt {
    int64_t first_with_prompt, last_with_prompt, last_group;
} shared_prompt;

typedef struct reader {
    corpus *data;
    read_options how;
    tokenizer *encoder; /* NULL until some text needs it */
    const char *file;
    record_fields fields;
    int64_t megatron_bytes; /* of the ids in all indices so far */

    /* The document being read, and the part of it that is not stored yet. */
    document open;
    int32_list ids, labels;
    RSP_LIST(float) logprobs[POLICIES];
    int64_list starts, other_starts; /* where a packed record's documents start, except the first */
    byte_list record;                /* as JSON, or empty if it is not kept */
    byte_list group_name;

    interner group_names, prompts; /* number the next two */
    RSP_LIST(reward_group) groups;
    RSP_LIST(shared_prompt) shared_prompts;
    RSP_LIST(reward) rewards; /* of the rollouts that lack an advantage */
} reader;

/* Every reader_start is followed by a reader_finish, which takes the status of the reading between them and
 * returns the corpus, or NULL after a failure. */
rsp_status reader_start(reader *in, read_options how);
rsp_status reader_finish(reader *in, rsp_status status, corpus **made);

void start_document(reader *in, int64_t line);
rsp_status store_ids(reader *in); /* moves what has been read of a long document to the spool */
rsp_status end_document(reader *in);

/* Changes the field at `offset` of a document that is already stored. */
rsp_status amend_document(reader *in, int64_t index, size_t offset, const void *value, size_t size);

/* Checkpoints store the fingerprint, so what is added to it, and in which order, must never change. */
void fingerprint_integer(reader *in, int64_t value);
void fingerprint_real(reader *in, double value);
void fingerprint_ids(reader *in, const int32_t *ids, int64_t count);

/* folders.c: lists the files that are data, in byte order. Free `files`, also after a failure. */
rsp_status data_folder_list(const char *folder, const read_options *how, string_list *files);

/* These add the documents of `file`. */
rsp_status read_text_file(reader *in);
rsp_status read_records_file(reader *in);
rsp_status read_megatron_file(reader *in, const char *index_path);

/* Whether a text is an array of objects, or its first line is a record. One of over LONG_FIRST_LINE bytes
 * need only start like one. */
enum { LONG_FIRST_LINE = 1 << 20 };
rsp_status starts_with_record(reader *in, byte_span text, bool *does);

/* Adds the records of an open file, of which `start` has been read. */
rsp_status read_records(reader *in, text_stream *stream, byte_span start);

/* These append to the open document. The last two read the record in `fields`, and give its tokens. */
rsp_status read_text(reader *in, byte_span text);
rsp_status read_ids(reader *in, field ids, int32_list *list);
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
rsp_status find_boundaries(reader *in, int64_t tokens, const char **source_field);
rsp_status check_unpacked(reader *in, int64_t tokens);

/* Computes the advantages from the rewards, once all records are read. */
rsp_status find_advantages(reader *in);

#endif
