/* transformers' AutoTokenizer does not take tokenizer.json as it is. It adds the tokens that other files
 * name, and some of its classes bring a pipeline of their own. Here the same is done to the file's content.
 */
#ifndef APP_IO_TOKENIZER_AUTO_TOKENIZER_H
#define APP_IO_TOKENIZER_AUTO_TOKENIZER_H

#include "io/json.h"

/* `*root` is in the form of a tokenizer.json. Release it, also after a failure. */
rsp_status auto_tokenizer_describe(const char *folder, json **root, bool *splits_special);

typedef struct tokenizer_class {
    const char *name;
    /* All of these are for a class that takes only the vocabulary and the merges from the file. */
    const char *pre_tokenizer;      /* as JSON */
    const char *text_end, *padding; /* its special tokens where the files name none */
    bool has_nfc, starts_with_text_end;
    bool resets_special_tokens; /* they lose lstrip and the like */
} tokenizer_class;

/* NULL for a file that is absent. */
typedef struct tokenizer_files {
    json *config, *special_tokens, *added_tokens;
} tokenizer_files;

/* auto_tokens.c: makes the added_tokens of `root` those that AutoTokenizer would have. */
rsp_status auto_tokens_add(json *root, const tokenizer_class *class, const tokenizer_files *files);

#endif
