#include "io/model_location.h"

#include "io/model_files.h"

enum { ALL_WEIGHTS = HUB_WEIGHTS | HUB_ADAPTER };

static rsp_status open_part(const char *name, int files, hub_model **opened) {
    RSP_TRY(hub_open(name, files | HUB_CONFIG, opened));
    return hub_fetch(*opened, (files | HUB_CONFIG) & ~ALL_WEIGHTS);
}

/* transformers takes a folder's own weights if it has a config, but never those of a repository. */
static bool needs_base(const model_location *at, const char *name) {
    if (!(at->files & HUB_CONFIG)) return !folder_has_tokenizer(at->base);
    return !folder_has(at->base, CONFIG_FILE) || (at->adapter && !path_is_folder(name));
}

static rsp_status follow_adapter(model_location *at, const char *name, json *config) {
    const char *base = json_as_text(json_get(config, "base_model_name_or_path")).bytes;
    if (at->files & HUB_ADAPTER) at->adapter = at->base;
    if (!needs_base(at, name)) return RSP_OK;
    if (!base || !base[0])
        return folder_has(at->base, CONFIG_FILE)
                   ? RSP_OK
                   : RSP_FAIL(RSP_INVALID,
                              "%s/" ADAPTER_CONFIG_FILE
                              " names no base model; set its base_model_name_or_path",
                              name);
    rsp_status status = open_part(base, at->files, &at->named_by_adapter);
    if (status != RSP_OK)
        return RSP_FAIL(status, "the base_model_name_or_path of %s/" ADAPTER_CONFIG_FILE ": %s", name,
                        rsp_last_error());
    at->base = hub_folder(at->named_by_adapter);
    if (!folder_has_tokenizer(at->tokenizer)) at->tokenizer = at->base;
    return RSP_OK;
}

rsp_status model_locate(const char *name, int files, model_location *at) {
    json *adapter_config;
    *at = (model_location){.files = files};
    RSP_TRY(open_part(name, files, &at->named));
    at->base = at->tokenizer = hub_folder(at->named);
    if (!(files & HUB_ADAPTER) && !needs_base(at, name)) return RSP_OK;
    RSP_TRY(folder_read_json(at->base, ADAPTER_CONFIG_FILE, &adapter_config));
    rsp_status status = adapter_config ? follow_adapter(at, name, adapter_config) : RSP_OK;
    json_free(adapter_config);
    return status;
}

rsp_status model_fetch_rest(model_location *at) {
    if (at->adapter) RSP_TRY(hub_fetch(at->named, HUB_ADAPTER));
    RSP_TRY(hub_fetch(at->named_by_adapter ? at->named_by_adapter : at->named, at->files & HUB_WEIGHTS));
    if (at->named_by_adapter) RSP_TRY(hub_finish(at->named_by_adapter));
    return hub_finish(at->named);
}

void model_location_free(model_location *at) {
    hub_close(at->named);
    hub_close(at->named_by_adapter);
}
