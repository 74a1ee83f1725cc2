#include "model/settings.h"

#include <math.h>

rsp_status setting_integer(json *object, const char *name, int64_t lowest, int64_t highest, int64_t *value) {
    json *given = json_get(object, name);
    if (!given || (json_as_integer(given, value) && *value >= lowest && *value <= highest)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be an integer from %" PRId64 " to %" PRId64, name,
                    json_show(given), lowest, highest);
}

rsp_status setting_positive(json *object, const char *name, double *value) {
    json *given = json_get(object, name);
    if (!given || (json_as_real(given, value) && *value > 0 && isfinite(*value))) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be a positive number", name, json_show(given));
}

rsp_status setting_switch(json *object, const char *name, bool *value) {
    json *given = json_get(object, name);
    if (!given) return RSP_OK;
    if (json_type_of(given) != JSON_BOOLEAN)
        return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be true or false", name, json_show(given));
    *value = json_is_true(given);
    return RSP_OK;
}
