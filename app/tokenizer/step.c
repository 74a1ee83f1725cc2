/* Chains a tokenizer's steps, and checks their settings so that none is silently ignored. */
#include "tokenizer/step.h"

enum { MAX_STEPS = 64 }; /* each is a few calls deeper on the stack */

rsp_status step_add(step **chain, size_t size, step kind, step **added) {
    for (int steps = 1; *chain; chain = &(*chain)->next)
        if (++steps > MAX_STEPS)
            return RSP_FAIL(RSP_UNSUPPORTED, "over %d steps are not supported", MAX_STEPS);
    *chain = *added = rsp_allocate(1, size);
    if (!*added) return RSP_NO_MEMORY;
    **added = kind;
    return RSP_OK;
}

void steps_free(step *chain) {
    for (step *next; chain; chain = next) {
        next = chain->next;
        chain->release(chain);
        free(chain);
    }
}

rsp_status settings_check(const char *part, json *settings, const setting *table) {
    if (!json_is_object(settings))
        return RSP_FAIL(RSP_INVALID, "%s is %.40s, not an object", part, json_show(settings));
    JSON_EACH (settings, member) {
        const setting *row = table;
        while (row->key && strcmp(row->key, member.key) != 0) row++;
        if (member.value && (!row->key || (row->only && strcmp(row->only, json_show(member.value)) != 0)))
            return RSP_FAIL(RSP_UNSUPPORTED, "%s with %.40s %.40s is not supported", part, member.key,
                            json_show(member.value));
    }
    return RSP_OK;
}

rsp_status setting_as_id(json *value, int32_t *id) {
    int64_t integer;
    if (!json_as_integer(value, &integer) || integer < 0 || integer >= INT32_MAX)
        return RSP_FAIL(RSP_INVALID, "%.40s is no token id", json_show(value));
    *id = (int32_t)integer;
    return RSP_OK;
}
