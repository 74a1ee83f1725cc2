/* JSON as Python writes it, over json-c: NaN and Infinity are numbers, and an integer past 64 bits is read
 * as a real. Errors name the file and the line. Release a value with json_object_put. */
#ifndef APP_IO_JSON_H
#define APP_IO_JSON_H

#include <json-c/json.h>

#include "io/text.h"

/* The text, or the file, must hold one object. `path` is for messages. */
rsp_status json_parse(const char *path, const byte_list *text, json_object **root);
rsp_status json_read_file(const char *path, json_object **root);

/* `style` is of json-c's JSON_C_TO_STRING_ flags. The value owns the text. */
rsp_status json_print(json_object *value, int style, const char **text);

/* Writes a new file, indented. */
rsp_status json_write_file(const char *path, json_object *root);

/* Visits each value of a file that holds one after another, or an array of them. Only one is in memory at a
 * time. `start` is what has been read of the stream. A visitor's error gets the file and the line put before
 * it. */
typedef rsp_status json_visitor(void *context, json_object *record, int64_t line);
rsp_status json_read_records(const char *path, text_stream *stream, byte_span start, json_visitor *visit,
                             void *context);

/* These take any value, NULL too, which is also how json-c holds null. */

json_object *json_get(json_object *object, const char *key); /* NULL if absent, or if this is no object */
int64_t json_length(json_object *array);                     /* -1 if this is no array */
json_object *json_at(json_object *array, int64_t index);     /* NULL if there is no such element */
bool json_as_integer(json_object *value, int64_t *integer);  /* accepts 5.0 and 1e3 */
bool json_as_real(json_object *value, double *real);         /* accepts integers */
byte_span json_as_text(json_object *value);                  /* `bytes` is NULL if this is no string */
bool json_is_text(json_object *value, const char *text);
const char *json_show(json_object *value); /* as JSON on one line, owned by the value */

/* These take over a value fresh from json_object_new_..., and fail if making or adding it did. */
rsp_status json_set(json_object *object, const char *key, json_object *value);
rsp_status json_append(json_object *array, json_object *value);

#endif
