/* Finds where the documents of a packed record start. Several fields may say so, and must then agree. */
#include "data/reader.h"

/* Each of these reads one value of its field, which follows `previous`, and sets where a document starts, if
 * one does. `*reached` counts the tokens that the field has covered. */
typedef struct scan {
    field list;
    int64_t index, value, previous, reached, start;
} scan;

static rsp_status scan_lengths(scan *s) {
    s->start = s->reached, s->reached += s->value;
    return RSP_OK;
}

static rsp_status scan_cu_seq_lens(scan *s) {
    if (s->index == 0 ? s->value != 0 : s->value < s->previous)
        return field_refuse(s->list, "must rise from 0");
    s->start = s->reached = s->value;
    return RSP_OK;
}

static rsp_status scan_seq_idx(scan *s) {
    if (s->value != s->previous) s->start = s->index;
    s->reached++;
    return RSP_OK;
}

static rsp_status scan_attention_mask(scan *s) {
    if (s->value != 0) return scan_seq_idx(s);
    return RSP_FAIL(RSP_INVALID, "%.80s[%" PRId64 "] marks padding; tokenize without padding", s->list.name,
                    s->index);
}

static rsp_status scan_position_ids(scan *s) {
    if (s->value != 0 && (s->index == 0 || s->value != s->previous + 1))
        return field_refuse(s->list, "must count from 0 in each document, as the program's positions do");
    if (s->value == 0) s->start = s->index;
    s->reached++;
    return RSP_OK;
}

static rsp_status (*const SCANNERS[FIELD_MEANINGS])(scan *s) = {
    [FIELD_LENGTHS] = scan_lengths,
    [FIELD_CU_SEQ_LENS] = scan_cu_seq_lens,
    [FIELD_SEQ_IDX] = scan_seq_idx,
    [FIELD_ATTENTION_MASK] = scan_attention_mask,
    [FIELD_PROMPT_MASK] = scan_attention_mask,
    [FIELD_POSITION_IDS] = scan_position_ids,
};

static bool is_mask(field list) {
    return list.meaning == FIELD_ATTENTION_MASK || list.meaning == FIELD_PROMPT_MASK;
}

static rsp_status read_starts(field list, int64_t tokens, int64_list *starts) {
    scan s = {.list = list};
    starts->count = 0;
    for (; s.index < json_length(list.value); s.index++, s.previous = s.value) {
        double value;
        if (!field_as_number(json_at(list.value, s.index), &value) || !(value >= 0 && value < 0x1p32) ||
            value != (double)(int64_t)value)
            return field_refuse(list, "must hold whole numbers from 0");
        s.value = (int64_t)value;
        RSP_TRY(SCANNERS[list.meaning](&s));
        if (s.start > (starts->count ? starts->items[starts->count - 1] : 0) && s.start != tokens)
            RSP_TRY(RSP_PUSH(*starts, s.start));
    }
    if (s.reached == tokens || (is_mask(list) && starts->count == 0)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "%.80s covers %" PRId64 " tokens, but the record has %" PRId64
                    "; if it is harmless, say so with --field %.80s=ignore",
                    list.name, s.reached, tokens, list.name);
}

static bool are_equal(const int64_list *a, const int64_list *b) {
    return a->count == b->count &&
           (a->count == 0 || memcmp(a->items, b->items, (size_t)a->count * sizeof *a->items) == 0);
}

rsp_status find_boundaries(reader *in, int64_t tokens, const char **source_field) {
    *source_field = NULL;
    in->starts.count = 0;
    EACH_FIELD (f, in->fields) {
        if (!SCANNERS[f->meaning] || (json_length(f->value) < 0 && !json_as_text(f->value).bytes)) continue;
        if (json_length(f->value) < 0) return field_refuse(*f, "must be a list");
        int64_list *starts = *source_field ? &in->other_starts : &in->starts;
        RSP_TRY(read_starts(*f, tokens, starts));
        if (is_mask(*f) && starts->count == 0) continue; /* all ones, as tokenizers write it */
        if (!*source_field) *source_field = f->name;
        if (!are_equal(starts, &in->starts))
            return RSP_FAIL(RSP_INVALID, "%.80s and %.80s give different documents", *source_field, f->name);
    }
    return RSP_OK;
}

rsp_status check_unpacked(reader *in, int64_t tokens) {
    const char *source_field;
    RSP_TRY(find_boundaries(in, tokens, &source_field));
    if (in->starts.count == 0) return RSP_OK;
    return field_refuse((field){.name = source_field},
                        "packs several documents, which only input_ids may be");
}
