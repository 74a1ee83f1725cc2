/* What all steps share: their place in a chain, and reading their settings so that none goes unnoticed. */
#include "io/tokenizer/step.h"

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

rsp_status settings_check(const char *part, json_object *settings, const setting *table) {
    if (!json_object_is_type(settings, json_type_object))
        return RSP_FAIL(RSP_INVALID, "%s is %.40s, not an object", part, json_show(settings));
    json_object_object_foreach (settings, key, value) {
        const setting *row = table;
        while (row->key && strcmp(row->key, key) != 0) row++;
        if (value && (!row->key || (row->only && strcmp(row->only, json_show(value)) != 0)))
            return RSP_FAIL(RSP_UNSUPPORTED, "%s with %.40s %.40s is not supported", part, key,
                            json_show(value));
    }
    return RSP_OK;
}

bool setting_is_on(json_object *settings, const char *key) {
    return json_object_get_boolean(json_get(settings, key));
}

rsp_status setting_as_id(json_object *value, int32_t *id) {
    int64_t integer;
    if (!json_as_integer(value, &integer) || integer < 0 || integer >= INT32_MAX)
        return RSP_FAIL(RSP_INVALID, "%.40s is no token id", json_show(value));
    *id = (int32_t)integer;
    return RSP_OK;
}
