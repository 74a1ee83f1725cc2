/* Implements the steps that change the text: a leading space, the byte alphabet, and NFC. */
#include <utf8proc.h>

#include "formats/text.h"
#include "tokenizer/step.h"

typedef struct rewrite_step {
    step base;
    rewriter *rewrite;
    byte_list rewritten;
} rewrite_step;

static rsp_status run(step *base, byte_span text, int32_list *ids) {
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

/* Unicode's normal form C. utf8proc decomposes and composes, but combining marks are sorted here, because its
 * own sort takes quadratic time on a long run of them. */

enum { LONGEST_DECOMPOSITION = 4, HANGUL_BEFORE_FINALS = 0x11a7 };

static int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

/* A stable counting sort by class. */
static rsp_status sort_marks(int32_t *marks, int64_t count) {
    int64_t places[UINT8_MAX + 2] = {0};
    int32_t *sorted;
    RSP_TRY(RSP_NEW(sorted, count));
    for (int64_t i = 0; i < count; i++) places[combining_class(marks[i]) + 1]++;
    for (int64_t i = 1; i < RSP_COUNT(places); i++) places[i] += places[i - 1];
    for (int64_t i = 0; i < count; i++) sorted[places[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, (size_t)count * sizeof *marks);
    free(sorted);
    return RSP_OK;
}

/* Composes the pending characters onto the end of the text, and leaves none pending. */
static rsp_status compose(int32_list *pending, byte_list *rewritten) {
    int32_t *characters = pending->items;
    int64_t count = pending->count;
    for (int64_t start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && combining_class(characters[end]) != 0;) end++;
        if (end - start > 1) RSP_TRY(sort_marks(characters + start, end - start));
    }
    if (count > 1) count = utf8proc_normalize_utf32(characters, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (int64_t i = 0; i < count; i++) RSP_TRY(text_append_character(rewritten, characters[i]));
    pending->count = 0;
    return RSP_OK;
}

static rsp_status normalize(byte_span text, int32_list *pending, byte_list *rewritten) {
    for (int64_t at = 0; at < text.length;) {
        int32_t character;
        at += text_decode(text, at, &character);
        /* Neither composes with what is before it, though utf8proc lets a Hangul syllable swallow the second.
         */
        if (character < 0x80 || character == HANGUL_BEFORE_FINALS) RSP_TRY(compose(pending, rewritten));
        RSP_TRY(RSP_RESERVE(*pending, LONGEST_DECOMPOSITION));
        pending->count += utf8proc_decompose_char(character, pending->items + pending->count,
                                                  LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
    }
    return compose(pending, rewritten);
}

rsp_status rewrite_nfc(byte_span text, byte_list *rewritten) {
    int32_list pending = {0};
    rsp_status status = normalize(text, &pending, rewritten);
    free(pending.items);
    return status;
}
