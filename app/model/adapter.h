/* Declares a LoRA adapter, which is merged into its base model's weights as they are loaded. */
#ifndef APP_MODEL_ADAPTER_H
#define APP_MODEL_ADAPTER_H

#include "formats/model_folder.h"
#include "model/adapted_tensor.h"
#include "model/parameters.h"
#include "os/file.h"

typedef struct adapter {
    json *config;
    weights stored;
    char config_path[PATH_MAX];
} adapter;

/* These two fill a zeroed one. Close it, also after a failure. */
rsp_status adapter_read_config(const char *folder, adapter *a);
rsp_status adapter_open_weights(const char *folder, adapter *a);
void adapter_close(adapter *a);

/* Changes `tensors`, which are in the order of `all`'s and then need the adapter. A tensor of the adapter
 * that has no place is an error. */
rsp_status adapter_apply(const adapter *a, const model_config *config, const parameters *all,
                         adapted_tensor *tensors);

#endif
