/* Declares JSON values and their text. As in Python's json module, NaN and Infinity are numbers, and the
 * last of two equal keys counts. A number that was read is written with its original digits. */
#ifndef APP_FORMATS_JSON_H
#define APP_FORMATS_JSON_H

#include "formats/text.h"

/* NULL stands for null, and every function that inspects a value takes it. */
typedef struct json json;
typedef enum json_type {
    JSON_NULL,
    JSON_BOOLEAN,
    JSON_NUMBER,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT
} json_type;

/* Reading. Errors name the file and the line. The first two need one object, which the caller frees. */
rsp_status json_parse(const char *path, byte_span text, json **root); /* a NUL must follow the text */
rsp_status json_read_file(const char *path, json **root);

/* Visits each record of a file that holds one after another, or an array of them. Only one is in memory at a
 * time. `start` is what has been read of the stream. A visitor's error gets the file and line as a prefix. */
typedef rsp_status json_visitor(void *context, json *record, int64_t line);
rsp_status json_read_records(const char *path, text_stream *stream, byte_span start, json_visitor *visit,
                             void *context);

/* Inspecting */

json_type json_type_of(const json *value);
static inline bool json_is_object(const json *value) { return json_type_of(value) == JSON_OBJECT; }
json *json_get(const json *object, const char *key);       /* NULL if absent, or if this is no object */
bool json_has(const json *object, const char *key);        /* true also if the value is null */
int64_t json_size(const json *object);                     /* its number of members; 0 if this is no object */
int64_t json_length(const json *array);                    /* -1 if this is no array */
json *json_at(const json *array, int64_t index);           /* NULL if there is no such element */
bool json_as_integer(const json *value, int64_t *integer); /* accepts 5.0 and 1e3 */
int64_t json_integer_or(const json *value, int64_t otherwise);
bool json_as_real(const json *value, double *real);
byte_span json_as_text(const json *value);   /* `bytes` is NULL if this is no string */
const char *json_digits(const json *number); /* as it was written; NULL for a plain integer */
bool json_is_text(const json *value, const char *text);
bool json_is_true(const json *value); /* also a number other than 0, or a string that is not empty */
static inline bool json_is_on(const json *object, const char *key) {
    return json_is_true(json_get(object, key));
}
static inline const char *json_get_string(const json *object, const char *key) {
    return json_as_text(json_get(object, key)).bytes;
}
bool json_equal(const json *a, const json *b);

/* JSON_EACH(object, member) { ... member.key ... member.value ... } visits nothing if it is no object. */
typedef struct json_member {
    const char *key; /* NULL past the last member */
    json *value;
    int64_t index;
} json_member;
json_member json_member_at(const json *object, int64_t index);
#define JSON_EACH(object, member)                                      \
    for (json_member member = json_member_at(object, 0); (member).key; \
         (member) = json_member_at(object, (member).index + 1))

/* These check and read one member of an object. One that is absent or null leaves `*value` as it is. */
rsp_status json_read_integer(json *object, const char *name, int64_t lowest, int64_t highest, int64_t *value);
rsp_status json_read_positive(json *object, const char *name, double *value);
rsp_status json_read_boolean(json *object, const char *name, bool *value);

/* Building. The constructors return NULL when memory runs out. */

json *json_new(json_type container);
json *json_new_boolean(bool value);
json *json_new_integer(int64_t value);
json *json_new_real(double value);
json *json_new_number(const char *digits);
json *json_new_text(byte_span text);
static inline json *json_new_string(const char *text) { return json_new_text(span_of_string(text)); }

/* A value is freed when json_free has been called once more than json_retain. */
json *json_retain(json *value);
void json_free(json *value);

/* These take over a new value, and fail if it or the container could not be made. */
rsp_status json_set(json *object, const char *key, json *value);
rsp_status json_append(json *array, json *value);

/* The same, but NULL is added as null. It also takes over `key`, which is a string, or NULL for an array. */
rsp_status json_add(json *container, json *key, json *value);
void json_remove(json *object, const char *key);

/* Writing. json_print replaces `text`. Indented text ends with a line break. */

rsp_status json_print(const json *value, bool indented, byte_list *text);
rsp_status json_write_file(const char *path, const json *root); /* a new file, indented */

/* The start of a value on one line, for messages. The text lasts until the end of the enclosing block. */
enum { JSON_SHOWN_BYTES = 256 };
#define json_show(value) json_show_in(value, (char[JSON_SHOWN_BYTES]){0})
const char *json_show_in(const json *value, char text[JSON_SHOWN_BYTES]);

#endif
