/* Splits text into words. A pattern divides it into delimiters and what lies between them, and the behavior
 * says which neighbouring parts join into one word. */
#include "formats/text.h"
#include "tokenizer/pattern.h"
#include "tokenizer/step.h"

enum { BETWEEN, DELIMITER };

static const struct behavior {
    const char *name;
    bool joins[2][2]; /* by the kind of the part before, and of the part after */
    bool drops_delimiters;
} BEHAVIORS[] = {
    {.name = "Isolated"},
    {.name = "Removed", .drops_delimiters = true},
    {.name = "Contiguous", .joins[BETWEEN][BETWEEN] = true, .joins[DELIMITER][DELIMITER] = true},
    {.name = "MergedWithPrevious", .joins[BETWEEN][DELIMITER] = true},
    {.name = "MergedWithNext", .joins[DELIMITER][BETWEEN] = true},
};

typedef struct split_step {
    step base;
    pattern delimiters;
    const struct behavior *behavior;
    bool invert; /* the matches are what lies between the delimiters */
} split_step;

/* The word that is being put together. */
typedef struct word {
    int64_t start, end;
    int last_kind;
} word;

static rsp_status end_word(split_step *self, byte_span text, word *current, int32_list *ids) {
    bool dropped = self->behavior->drops_delimiters && current->last_kind == DELIMITER;
    if (!dropped) RSP_TRY(step_pass(&self->base, span_cut(text, current->start, current->end), ids));
    current->start = current->end;
    return RSP_OK;
}

static rsp_status add_part(split_step *self, byte_span text, word *current, int64_t end, bool matched,
                           int32_list *ids) {
    int kind = matched != self->invert ? DELIMITER : BETWEEN;
    if (!self->behavior->joins[current->last_kind][kind]) RSP_TRY(end_word(self, text, current, ids));
    current->end = end;
    current->last_kind = kind;
    return RSP_OK;
}

static rsp_status run(step *base, byte_span text, int32_list *ids) {
    split_step *self = (split_step *)base;
    word current = {0};
    for (int64_t from = 0, start, end; from < text.length;) {
        RSP_TRY(pattern_find(&self->delimiters, text, from, &start, &end));
        if (start < 0) break;
        if (end > 0 && end == current.end) { /* an empty match does not count right after another match */
            from += text_decode(text, from, &(int32_t){0});
            continue;
        }
        if (start > current.end) RSP_TRY(add_part(self, text, &current, start, false, ids));
        RSP_TRY(add_part(self, text, &current, end, true, ids));
        from = end > 0 ? end : text_decode(text, 0, &(int32_t){0});
    }
    if (current.end < text.length) RSP_TRY(add_part(self, text, &current, text.length, false, ids));
    return end_word(self, text, &current, ids);
}

static void release(step *base) { pattern_free(&((split_step *)base)->delimiters); }

rsp_status add_split(step **chain, const char *expression, bool literal, const char *behavior, bool invert) {
    step *base;
    RSP_TRY(step_add(chain, sizeof(split_step), (step){run, release, NULL}, &base));
    split_step *self = (split_step *)base;
    self->invert = invert;
    for (int64_t i = 0; i < RSP_COUNT(BEHAVIORS); i++)
        if (strcmp(BEHAVIORS[i].name, behavior) == 0) self->behavior = &BEHAVIORS[i];
    if (!self->behavior)
        return RSP_FAIL(RSP_UNSUPPORTED, "Split with behavior %.40s is not supported", behavior);
    return pattern_compile(&self->delimiters, expression, literal);
}
