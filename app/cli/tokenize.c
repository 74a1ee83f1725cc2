/* ringspan tokenize: reads data as training does, and prints it as records that need no tokenizer. */
#include "cli/options.h"
#include "io/dataset.h"
#include "io/file.h"
#include "io/hub.h"
#include "io/model_files.h"

/* A folder may hold only a tokenizer. Any id will do then. */
static rsp_status read_vocabulary(const char *folder, int64_t *vocabulary) {
    char path[PATH_MAX];
    json_object *config;
    *vocabulary = INT32_MAX;
    RSP_TRY(path_join(path, folder, CONFIG_FILE));
    if (!path_exists(path)) return RSP_OK;
    RSP_TRY(json_read_file(path, &config));
    json_object *size = json_get(config, "vocab_size");
    rsp_status status = RSP_OK;
    if (size && !json_as_integer(size, vocabulary))
        status =
            RSP_FAIL(RSP_INVALID, "%s: vocab_size is %.40s; it must be an integer", path, json_show(size));
    json_object_put(config);
    return status;
}

static void print_field(FILE *stream, const char *name, const token_list *list, const document *record) {
    fprintf(stream, "\"%s\": [", name);
    for (int64_t i = 0; i < record->length; i++)
        fprintf(stream, i ? ", %d" : "%d", list->items[record->start + i]);
    fputc(']', stream);
}

static void print_records(FILE *stream, const dataset *data) {
    for (int64_t i = 0; i < data->documents.count; i++) {
        const document *record = &data->documents.items[i];
        fputc('{', stream);
        print_field(stream, "input_ids", &data->ids, record);
        if (record->has_labels) {
            fputs(", ", stream);
            print_field(stream, "labels", &data->labels, record);
        }
        fputs("}\n", stream);
    }
}

static rsp_status write_records(const char *path, const dataset *data) {
    FILE *stream;
    RSP_TRY(folder_make_parent(path));
    RSP_TRY(file_create(path, &stream));
    print_records(stream, data);
    return file_finish(stream, path, RSP_OK);
}

rsp_status run_tokenize(const options *given) {
    rsp_status status;
    char *folder;
    int64_t vocabulary;
    dataset data = {0};
    if (given->out) RSP_TRY(path_check_unused(given->out));
    RSP_TRY(hub_resolve(given->model, HUB_CONFIG | HUB_TOKENIZER, &folder));
    RSP_TRY_OR_DONE(read_vocabulary(folder, &vocabulary));
    RSP_TRY_OR_DONE(
        dataset_read(given->data, (reading){.model_folder = folder, .vocabulary = vocabulary}, &data));
    if (given->out)
        status = write_records(given->out, &data);
    else
        print_records(stdout, &data);
done:
    dataset_free(&data);
    free(folder);
    return status;
}
