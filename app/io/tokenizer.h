/* Byte-level BPE as a model's tokenizer.json describes it. Ids are those of `encode` in Hugging Face's
 * tokenizers. A tokenizer of any other kind is refused by name. */
#ifndef APP_IO_TOKENIZER_H
#define APP_IO_TOKENIZER_H

#include "io/bytes.h"

typedef RSP_LIST(int32_t) token_list;
typedef struct tokenizer tokenizer; /* it holds scratch memory: one thread at a time */

rsp_status tokenizer_load(const char *model_folder, tokenizer **loaded);
void tokenizer_free(tokenizer *encoder);

/* Appends the ids of `text`, which must be valid UTF-8. */
rsp_status tokenizer_encode(tokenizer *encoder, byte_span text, token_list *ids);

#endif
