/* Declares the steps of a tokenizer. Each takes some text, and appends ids or hands parts of it to the next:
 *
 *     added tokens -> NFC -> normalized added tokens -> splits and the byte alphabet -> BPE
 *
 * A kind of step is a struct that starts with a `step`, and a function that adds one to a chain. */
#ifndef APP_TOKENIZER_STEP_H
#define APP_TOKENIZER_STEP_H

#include "formats/json.h"

typedef struct step step;
struct step {
    rsp_status (*run)(step *self, byte_span text, int32_list *ids);
    void (*release)(step *self); /* frees what the step owns, however little of it was made */
    step *next;
};

/* Adds a zeroed struct of `size` bytes that starts as `kind`. The chain owns it from then on. */
rsp_status step_add(step **chain, size_t size, step kind, step **added);
void steps_free(step *chain);

/* Hands a span of text to the next step, unless it is empty. */
static inline rsp_status step_pass(step *self, byte_span text, int32_list *ids) {
    return text.length > 0 ? self->next->run(self->next, text, ids) : RSP_OK;
}

/* A key that a part of the file may have. `only` is the one value, besides null, that we implement, as JSON;
 * NULL allows any. A table of them ends with a row of zeros. */
typedef struct setting {
    const char *key, *only;
} setting;

/* Refuses what the table does not allow. */
rsp_status settings_check(const char *part, json *settings, const setting *table);
rsp_status setting_as_id(json *value, int32_t *id);

/* added_tokens.c: which of the file's added tokens a step matches. */
typedef struct added_matching {
    bool normalized, nfc; /* the tokens that are matched after normalizing, or else those before */
    bool splits_special;  /* a special token in the text is plain text */
} added_matching;
rsp_status add_added_tokens(step **chain, json *root, added_matching how);

/* rewrite.c: a rewriter appends its form of `text` to a list. */
typedef rsp_status rewriter(byte_span text, byte_list *rewritten);
rewriter rewrite_nfc, rewrite_leading_space, rewrite_byte_alphabet;
rsp_status add_rewrite(step **chain, rewriter *rewrite);

enum { ALPHABET_END = 0x144 }; /* the characters of the byte alphabet lie below it */

/* split.c */
rsp_status add_split(step **chain, const char *expression, bool literal, const char *behavior, bool invert);

/* auto_tokenizer.c: `*root` gets the form of a tokenizer.json. Free it, also after a failure. */
rsp_status auto_tokenizer_describe(const char *folder, json **root, bool *splits_special);

/* bpe.c */
rsp_status add_bpe(step **chain, json *settings);

#endif
