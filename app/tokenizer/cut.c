/* Finds where a long text can be cut without changing its ids. No rule holds for every tokenizer, so the end
 * of a word is only a candidate. It is confirmed if the text after it gives the same ids alone as it did in
 * its place. */
#include <utf8proc.h>

#include "formats/text.h"
#include "tokenizer/tokenizer.h"

/* Text that has not been read yet is assumed not to change any id this many bytes before it. */
enum { MARGIN_BYTES = 4096 };

typedef enum character_kind { LETTER, DIGIT, OTHER } character_kind;

static int64_t start_of_character(byte_span text, int64_t at) {
    while (at > 0 && (text.bytes[at] & 0xc0) == 0x80) at--;
    return at;
}

static character_kind kind_at(byte_span text, int64_t at) {
    int32_t character;
    text_decode(text, at, &character);
    char category = utf8proc_category_string(character)[0];
    return category == 'L' || category == 'M' ? LETTER : category == 'N' ? DIGIT : OTHER;
}

/* The last candidate before byte `end`, or 0. */
static int64_t previous_candidate(byte_span text, int64_t end) {
    int64_t at = start_of_character(text, end - 1);
    for (character_kind after = kind_at(text, at); at > 0;) {
        int64_t start = start_of_character(text, at - 1);
        character_kind before = kind_at(text, start);
        if (before != OTHER && before != after) break;
        at = start, after = before;
    }
    return at;
}

static bool ends_with(const int32_list *ids, int64_t first, const int32_list *end) {
    int64_t start = ids->count - end->count;
    return end->count > 0 && start >= first &&
           memcmp(ids->items + start, end->items, (size_t)end->count * sizeof *end->items) == 0;
}

rsp_status tokenizer_encode_to_cut(tokenizer *encoder, byte_span text, unsigned holds, int32_list *ids,
                                   int64_t *cut) {
    *cut = 0;
    if (text.length <= MARGIN_BYTES || !tokenizer_takes_parts(encoder)) return RSP_OK;
    int64_t first = ids->count, candidate = previous_candidate(text, text.length - MARGIN_BYTES);
    if (candidate == 0) return RSP_OK;
    RSP_TRY(tokenizer_encode(encoder, text, holds, ids));

    /* The trials together may take about as long as the text itself. */
    int32_list after = {0};
    rsp_status status = RSP_OK;
    for (int64_t tried = 0; candidate > 0 && tried < text.length;
         candidate = previous_candidate(text, candidate)) {
        after.count = 0, tried += text.length - candidate;
        RSP_TRY_OR_DONE(tokenizer_encode(encoder, span_cut(text, candidate, text.length), 0, &after));
        if (!ends_with(ids, first, &after)) continue;
        *cut = candidate;
        break;
    }
    ids->count = *cut > 0 ? ids->count - after.count : first;
done:
    free(after.items);
    return status;
}
