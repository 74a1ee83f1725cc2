/* Applies the fields that keep tokens, or a whole record, out of the loss. A token is a target only if all of
 * them allow it. */
#include <strings.h>

#include "data/reader.h"

static bool as_flag(json *value, bool *flag) {
    double number;
    if (!field_as_number(value, &number) || (number != 0 && number != 1)) return false;
    *flag = number == 1;
    return true;
}

bool field_says_false(json *value) {
    if (json_type_of(value) == JSON_BOOLEAN) return !json_is_true(value);
    return json_as_text(value).bytes && strcasecmp(json_as_text(value).bytes, "false") == 0;
}

rsp_status record_is_wanted(const reader *in, bool *wanted) {
    *wanted = true;
    EACH_FIELD (f, in->fields) {
        bool flag = true;
        bool is_mark =
            f->meaning == FIELD_MASKED || (f->meaning == FIELD_LOSS_MASK && json_length(f->value) < 0);
        if (is_mark && !as_flag(f->value, &flag))
            return field_refuse(*f, "must be 0 or 1, since a target has no other weight");
        if (f->meaning == FIELD_LABEL) flag = !field_says_false(f->value);
        *wanted &= f->meaning == FIELD_MASKED ? !flag : flag;
    }
    return RSP_OK;
}

const field *find_token_mask(const reader *in) {
    EACH_FIELD (f, in->fields)
        if (f->meaning == FIELD_LOSS_MASK && json_length(f->value) >= 0) return f;
    return NULL;
}

rsp_status check_list(field list, int64_t length, const char *of_what) {
    if (json_length(list.value) < 0)
        return RSP_FAIL(RSP_INVALID, "%.80s is %.40s; it must be a list", list.name, json_show(list.value));
    if (json_length(list.value) == length) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%.80s has %" PRId64 " values for %" PRId64 " %.80s; give one for each",
                    list.name, json_length(list.value), length, of_what);
}

rsp_status apply_token_masks(reader *in, int64_t first, const char *of_what) {
    EACH_FIELD (f, in->fields) {
        if (f->meaning != FIELD_LOSS_MASK || json_length(f->value) < 0) continue;
        RSP_TRY(check_list(*f, in->labels.count - first, of_what));
        for (int64_t i = 0; i < json_length(f->value); i++) {
            bool kept;
            if (!as_flag(json_at(f->value, i), &kept))
                return RSP_FAIL(RSP_INVALID, "%.80s[%" PRId64 "] is %.40s; it must be 0 or 1", f->name, i,
                                json_show(json_at(f->value, i)));
            if (!kept) in->labels.items[first + i] = NO_LABEL;
        }
    }
    return RSP_OK;
}
