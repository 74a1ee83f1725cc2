/* Reading one setting of a JSON object. One that is absent or null leaves the value as it is. */
#ifndef APP_MODEL_SETTINGS_H
#define APP_MODEL_SETTINGS_H

#include "io/json.h"

rsp_status setting_integer(json *object, const char *name, int64_t lowest, int64_t highest, int64_t *value);
rsp_status setting_positive(json *object, const char *name, double *value);
rsp_status setting_switch(json *object, const char *name, bool *value);

#endif
