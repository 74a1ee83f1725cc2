/* Declares byte-level BPE as a model's folder describes it. The ids are those of transformers' AutoTokenizer,
 * and any other kind of tokenizer is refused by name. */
#ifndef APP_TOKENIZER_TOKENIZER_H
#define APP_TOKENIZER_TOKENIZER_H

#include "os/bytes.h"

typedef struct tokenizer tokenizer; /* it holds scratch memory: one thread at a time */

/* With `file_only`, ids are those of Hugging Face's tokenizers for tokenizer.json alone. */
rsp_status tokenizer_load(const char *model_folder, bool file_only, tokenizer **loaded);
void tokenizer_free(tokenizer *encoder);

/* Appends the ids of `text`, which must be valid UTF-8. A text that is too long for memory comes in parts.
 * The post-processor's tokens go only with the parts that hold its start and its end. */
enum { TEXT_START = 1, TEXT_END = 2 };
bool tokenizer_takes_parts(const tokenizer *encoder);
rsp_status tokenizer_encode(tokenizer *encoder, byte_span text, unsigned holds, int32_list *ids);

/* For a text that continues, appends the ids up to a late point at which it can be cut without changing any
 * id. `*cut` is 0 if there is no such point. */
rsp_status tokenizer_encode_to_cut(tokenizer *encoder, byte_span text, unsigned holds, int32_list *ids,
                                   int64_t *cut);

#endif
