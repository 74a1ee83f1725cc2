/* What the parts of reading a dataset share: dataset.c finds files and documents, records.c reads a record's
 * ids, and rollouts.c the rest of a rollout. */
#ifndef APP_IO_READER_H
#define APP_IO_READER_H

#include "io/dataset.h"
#include "io/json.h"

typedef struct reward {
    int64_t document, group;
    double value;
} reward;

typedef struct reader {
    dataset *data;
    reading how;
    tokenizer *encoder; /* NULL until some text needs it */
    const char *file;
    document open; /* the one being read */
    bool warned_of_mask;
    json_object *groups; /* each one's number, by its name */
    RSP_LIST(reward) rewards;
} reader;

/* These append to the open document. */
rsp_status read_text(reader *in, byte_span text);
rsp_status read_ids(reader *in, json_object *record, const char *field, token_list *list);
rsp_status read_record(reader *in, json_object *record);
rsp_status read_rollout(reader *in, json_object *record);

/* Other fields may be ignored, but padding would be trained on as if it were text. */
rsp_status check_unpadded(json_object *record);

/* Once all are read: advantages from rewards, and which rollouts have one prompt. */
rsp_status relate_rollouts(reader *in);

#endif
