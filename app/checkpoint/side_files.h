/* Declares a model's side files, which stand beside its weights: the config, the tokenizer, chat templates
 * and generation settings. They are read before the run, so later changes to the source cannot spoil a
 * save. */
#ifndef APP_CHECKPOINT_SIDE_FILES_H
#define APP_CHECKPOINT_SIDE_FILES_H

#include "formats/json.h"
#include "model/source_model.h"
#include "packing/dataset.h"

typedef struct side_file {
    char *name; /* within the folder */
    byte_list content;
    uint64_t source_hash; /* of the content before any change */
} side_file;

typedef struct side_files {
    json *config; /* not its own */
    RSP_LIST(side_file) files;
} side_files;

/* `base` is `folder`, or the model that an adapter there names, which has the generation settings. Free
 * `made`, also after a failure. */
rsp_status side_files_read(const char *folder, const char *base, json *config, side_files *made);
void side_files_free(side_files *d);

/* Reads the side files, and sets in them the length, the stop tokens and the chat template that the model is
 * trained with. */
rsp_status side_files_prepare(source_model *model, const dataset *data, side_files *d);

/* Writes all but the weights into `folder`, with the config's type set to `type`. */
rsp_status side_files_write(const side_files *d, const char *folder, rsp_type type);

/* Moves a newly written model from `temporary` into the folder of an earlier one. The user's files stay, and
 * the weights come last. */
rsp_status side_files_update(const side_files *d, const char *folder, const char *temporary);

#endif
