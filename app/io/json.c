/* Looking into JSON values, and making them. Parsing is in json_parse.c. */
#include "io/json.h"

#include <errno.h>
#include <math.h>

#include "io/file.h"

json_object *json_get(json_object *object, const char *key) {
    json_object *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return value;
}

int64_t json_length(json_object *array) {
    return json_object_is_type(array, json_type_array) ? (int64_t)json_object_array_length(array) : -1;
}

json_object *json_at(json_object *array, int64_t index) {
    return index < json_length(array) ? json_object_array_get_idx(array, (size_t)index) : NULL;
}

bool json_as_real(json_object *value, double *real) {
    if (!json_object_is_type(value, json_type_int) && !json_object_is_type(value, json_type_double))
        return false;
    *real = json_object_get_double(value);
    return true;
}

bool json_as_integer(json_object *value, int64_t *integer) {
    double real;
    if (!json_as_real(value, &real) || real != floor(real) || fabs(real) >= 0x1p63) return false;
    *integer = json_object_get_int64(value);
    return true;
}

byte_span json_as_text(json_object *value) {
    if (!json_object_is_type(value, json_type_string)) return (byte_span){0};
    return (byte_span){json_object_get_string(value), json_object_get_string_len(value)};
}

bool json_is_text(json_object *value, const char *text) {
    byte_span held = json_as_text(value);
    return held.bytes && strcmp(held.bytes, text) == 0;
}

static rsp_status out_of_memory(json_object *value) {
    json_object_put(value);
    return RSP_FAIL(RSP_NO_MEMORY, "out of memory while making JSON");
}

rsp_status json_set(json_object *object, const char *key, json_object *value) {
    return object && value && json_object_object_add(object, key, value) == 0 ? RSP_OK : out_of_memory(value);
}

rsp_status json_append(json_object *array, json_object *value) {
    return array && value && json_object_array_add(array, value) == 0 ? RSP_OK : out_of_memory(value);
}

rsp_status json_print(json_object *value, int style, const char **text) {
    errno = 0; /* the only trace of a part that json-c had no memory for, and left out */
    *text = json_object_to_json_string_ext(value, style | JSON_C_TO_STRING_NOSLASHESCAPE);
    return *text && errno != ENOMEM ? RSP_OK : out_of_memory(NULL);
}

const char *json_show(json_object *value) {
    const char *text;
    return json_print(value, JSON_C_TO_STRING_PLAIN, &text) == RSP_OK ? text : "a value too large to show";
}

rsp_status json_write_file(const char *path, json_object *root) {
    const char *text;
    FILE *stream;
    RSP_TRY(json_print(root, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED, &text));
    RSP_TRY(file_create(path, &stream));
    fprintf(stream, "%s\n", text);
    return file_finish(stream, path, RSP_OK);
}
