/* The steps that hand on other text than they were given. */
#include "io/text.h"
#include "io/tokenizer/step.h"

typedef struct rewrite_step {
    step base;
    rewriter *rewrite;
    byte_list rewritten;
} rewrite_step;

static rsp_status run(step *base, byte_span text, token_list *ids) {
    rewrite_step *self = (rewrite_step *)base;
    self->rewritten.count = 0;
    RSP_TRY(self->rewrite(text, &self->rewritten));
    return step_pass(base, span_of(&self->rewritten), ids);
}

static void release(step *base) { free(((rewrite_step *)base)->rewritten.items); }

rsp_status add_rewrite(step **chain, rewriter *rewrite) {
    step *base;
    RSP_TRY(step_add(chain, sizeof(rewrite_step), (step){run, release, NULL}, &base));
    rewrite_step *self = (rewrite_step *)base;
    self->rewrite = rewrite;
    return RSP_OK;
}

rsp_status rewrite_leading_space(byte_span text, byte_list *rewritten) {
    if (text.bytes[0] != ' ') RSP_TRY(bytes_append(rewritten, " ", 1));
    return bytes_append(rewritten, text.bytes, text.length);
}

/* A vocabulary spells bytes as visible characters: those of Latin-1 stand for themselves, and the other 68
 * take the characters from U+0100 in order, so that a space reads as U+0120. */
static int32_t alphabet_character(uint8_t byte) {
    if (byte <= 0x20) return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0) return 0x121 + (byte - 0x7f);
    return byte == 0xad ? 0x143 : byte;
}

rsp_status rewrite_byte_alphabet(byte_span text, byte_list *rewritten) {
    RSP_TRY(RSP_RESERVE(*rewritten, 2 * text.length));
    for (int64_t at = 0; at < text.length; at++)
        rewritten->count +=
            text_encode(alphabet_character((uint8_t)text.bytes[at]), rewritten->items + rewritten->count);
    return RSP_OK;
}
