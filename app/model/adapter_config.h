/* A LoRA adapter's adapter_config.json, as peft writes it. Modules have transformers' names. */
#ifndef APP_MODEL_ADAPTER_CONFIG_H
#define APP_MODEL_ADAPTER_CONFIG_H

#include "io/json.h"

#define ADAPTER_WAY_OUT "merge it with peft's merge_and_unload, or give --no-adapter for the base model alone"

/* Refuses by name any setting that is not known to leave the adapter a plain change of weights. */
rsp_status adapter_config_check(json *config);

rsp_status adapter_config_selects(json *config, const char *module, bool *selects);

/* What a module's B A is multiplied by. Fails unless the config gives the module this rank. */
rsp_status adapter_config_scale(json *config, const char *module, int64_t rank, double *scale);

#endif
