/* The files that stand beside a saved model's weights: the source's tokenizer, templates and generation
 * settings, brought in line with the training. They are read before the run, so that a source that is damaged
 * or goes away cannot spoil a save. */
#ifndef APP_IO_MODEL_DESCRIPTION_H
#define APP_IO_MODEL_DESCRIPTION_H

#include "io/json.h"
#include "io/tokenizer.h"

typedef struct side_file {
    char *name; /* within the folder */
    byte_list content;
    uint64_t source_hash; /* of the content before any change */
} side_file;

rsp_status side_file_read(const char *path, byte_list *content);
uint64_t side_file_hash(const byte_list *content);

typedef struct model_description {
    json *config; /* not its own */
    RSP_LIST(side_file) files;
} model_description;

/* `base` is `source`, or the model that an adapter there names, which has the generation settings. Free
 * `made`, also after a failure. */
rsp_status description_read(const char *source, const char *base, json *config, model_description *made);
void description_free(model_description *d);

/* The tokenizer and generate() get the config's length, where that has changed from `before` or they would
 * cut a document of `trained` tokens. */
rsp_status description_set_length(model_description *d, int64_t before, int64_t now, int64_t trained);

/* Where generate() stops. */
rsp_status description_set_stops(model_description *d, const token_list *stops);

/* In place of all the source's. */
rsp_status description_set_chat_template(model_description *d, const char *source);

typedef struct token_kinds {
    token_list special, blank, stops; /* the second are white space, the third where generate() stops now */
} token_kinds;

/* `kinds` starts zeroed. Free its lists, also after a failure. */
rsp_status description_token_kinds(const model_description *d, token_kinds *kinds);

/* Writes all but the weights into `folder`, with the config's type set to `type`. */
rsp_status description_write(const model_description *d, const char *folder, rsp_type type);

#endif
