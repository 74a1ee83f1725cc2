/* Holds JSON values in memory. json_text.cpp converts them from and to text.
 *
 * RapidJSON's own tree takes 16 bytes for each id, twice that while it is parsed, and searches objects
 * linearly. Here an integer is stored in the pointer itself, and a vocabulary gets a hash index. */
#include "formats/json.h"

#include <math.h>

#include "base/integer.h"
#include "os/file.h"

/* The low bits of a pointer say whether its other bits are an integer or a boolean. */
enum { TAG_BITS = 2, TAG_MASK = 3, TAG_INTEGER = 1, TAG_BOOLEAN = 2 };
enum { MOST_INLINE_DIGITS = 18, MOST_UNINDEXED_ITEMS = 24 };

struct json {
    json_type type;
    int extra_owners;
    RSP_LIST(json *) list; /* an array's elements, or an object's keys and values in turn */
    union {
        int32_t *index; /* a hash table with `list.capacity` slots, each a place in the list or 0 */
        double real;
        int64_t length;
    };
    char text[]; /* of a string or a number */
};

static intptr_t tag_of(const json *value) { return (intptr_t)value & TAG_MASK; }
static int64_t untagged(const json *value) { return (intptr_t)value >> TAG_BITS; }

static json *tagged(int64_t value, int tag) {
    return (json *)((uintptr_t)value << TAG_BITS | (uintptr_t)tag); // NOLINT(performance-no-int-to-ptr)
}

json_type json_type_of(const json *value) {
    if (tag_of(value)) return tag_of(value) == TAG_INTEGER ? JSON_NUMBER : JSON_BOOLEAN;
    return value ? value->type : JSON_NULL;
}

/* Containers */

static int32_t *index_slot(const json *object, const char *key) {
    for (uint64_t probe = rsp_hash_bytes(0, key, (int64_t)strlen(key));; probe++) {
        int32_t *slot = &object->index[probe % (uint64_t)object->list.capacity];
        if (!*slot || strcmp(object->list.items[*slot - 1]->text, key) == 0) return slot;
    }
}

/* The place of the key's value in the list, or 0. */
static int64_t find(const json *object, const char *key) {
    if (!json_is_object(object)) return 0;
    if (object->index) return *index_slot(object, key);
    for (int64_t place = 1; place < object->list.count; place += 2)
        if (strcmp(object->list.items[place - 1]->text, key) == 0) return place;
    return 0;
}

static void fill_index(json *object) {
    memset(object->index, 0, (size_t)object->list.capacity * sizeof *object->index);
    for (int32_t place = 1; place < object->list.count; place += 2)
        *index_slot(object, object->list.items[place - 1]->text) = place;
}

static rsp_status reserve_member(json *object) {
    if (object->list.count + 2 <= object->list.capacity) return RSP_OK;
    free(object->index);
    object->index = NULL;
    RSP_TRY(RSP_RESERVE(object->list, 2));
    if (object->list.capacity <= MOST_UNINDEXED_ITEMS) return RSP_OK;
    RSP_TRY(RSP_NEW(object->index, object->list.capacity));
    fill_index(object);
    return RSP_OK;
}

rsp_status json_add(json *container, json *key, json *value) {
    int64_t place = key ? find(container, key->text) : 0;
    if (place) {
        json_free(key), json_free(container->list.items[place]);
        container->list.items[place] = value;
        return RSP_OK;
    }
    if ((key ? reserve_member(container) : RSP_RESERVE(container->list, 1)) != RSP_OK)
        return json_free(key), json_free(value), RSP_NO_MEMORY;
    if (key) container->list.items[container->list.count++] = key;
    if (key && container->index) *index_slot(container, key->text) = (int32_t)container->list.count;
    container->list.items[container->list.count++] = value;
    return RSP_OK;
}

rsp_status json_set(json *object, const char *key, json *value) {
    json *name = object && value ? json_new_string(key) : NULL;
    return name ? json_add(object, name, value) : (json_free(value), RSP_NO_MEMORY);
}

rsp_status json_append(json *array, json *value) {
    return array && value ? json_add(array, NULL, value) : (json_free(value), RSP_NO_MEMORY);
}

void json_remove(json *object, const char *key) {
    int64_t place = find(object, key);
    if (!place) return;
    json **pair = object->list.items + place - 1;
    json_free(pair[0]), json_free(pair[1]);
    object->list.count -= 2;
    memmove(pair, pair + 2, (size_t)(object->list.count - (place - 1)) * sizeof *pair);
    if (object->index) fill_index(object);
}

bool json_has(const json *object, const char *key) { return find(object, key); }
int64_t json_size(const json *object) { return json_is_object(object) ? object->list.count / 2 : 0; }
int64_t json_length(const json *array) { return json_type_of(array) == JSON_ARRAY ? array->list.count : -1; }

json *json_get(const json *object, const char *key) {
    int64_t place = find(object, key);
    return place ? object->list.items[place] : NULL;
}

json *json_at(const json *array, int64_t index) {
    return index >= 0 && index < json_length(array) ? array->list.items[index] : NULL;
}

json_member json_member_at(const json *object, int64_t index) {
    if (index >= json_size(object)) return (json_member){0};
    return (json_member){object->list.items[2 * index]->text, object->list.items[2 * index + 1], index};
}

/* Scalars */

bool json_as_real(const json *value, double *real) {
    if (json_type_of(value) != JSON_NUMBER) return false;
    *real = tag_of(value) ? (double)untagged(value) : value->real;
    return true;
}

bool json_as_integer(const json *value, int64_t *integer) {
    double real;
    if (tag_of(value) == TAG_INTEGER) return *integer = untagged(value), true;
    if (!json_as_real(value, &real) || real != floor(real) || fabs(real) >= 0x1p63) return false;
    *integer = strpbrk(value->text, ".eE") ? (int64_t)real : strtoll(value->text, NULL, 10);
    return true;
}

int64_t json_integer_or(const json *value, int64_t otherwise) {
    json_as_integer(value, &otherwise);
    return otherwise;
}

byte_span json_as_text(const json *value) {
    return json_type_of(value) == JSON_STRING ? (byte_span){value->text, value->length} : (byte_span){0};
}

const char *json_digits(const json *number) { return tag_of(number) ? NULL : number->text; }

bool json_is_text(const json *value, const char *text) {
    return json_type_of(value) == JSON_STRING && strcmp(value->text, text) == 0;
}

bool json_is_true(const json *value) {
    if (tag_of(value)) return untagged(value);
    return json_type_of(value) == JSON_NUMBER ? value->real != 0 : json_as_text(value).length > 0;
}

bool json_equal(const json *a, const json *b) {
    if (a == b) return true;
    if (!a || !b || tag_of(a) || tag_of(b) || a->type != b->type || a->list.count != b->list.count)
        return false;
    if (a->type == JSON_NUMBER) return a->real == b->real || strcmp(a->text, b->text) == 0;
    if (a->type == JSON_STRING)
        return a->length == b->length && memcmp(a->text, b->text, (size_t)a->length) == 0;
    for (int64_t i = 0; i < json_length(a); i++)
        if (!json_equal(json_at(a, i), json_at(b, i))) return false;
    JSON_EACH (a, member)
        if (!json_has(b, member.key) || !json_equal(member.value, json_get(b, member.key))) return false;
    return true;
}

/* Making and freeing */

static json *new_node(json_type type, byte_span text) {
    json *made = malloc(sizeof *made + (size_t)text.length + 1);
    if (!made) return rsp_set_error("out of memory for a JSON value"), NULL;
    *made = (json){type, .length = text.length};
    *(char *)mempcpy(made->text, text.bytes, (size_t)text.length) = '\0';
    return made;
}

json *json_new(json_type container) { return new_node(container, span_of_string("")); }
json *json_new_text(byte_span text) { return new_node(JSON_STRING, text); }
json *json_new_boolean(bool value) { return tagged(value, TAG_BOOLEAN); }

json *json_new_number(const char *digits) {
    const char *first = digits + (digits[0] == '-'), *at = first;
    int64_t size = 0;
    while (*at >= '0' && *at <= '9' && at < first + MOST_INLINE_DIGITS) size = 10 * size + (*at++ - '0');
    if (!*at) return tagged(first > digits ? -size : size, TAG_INTEGER);
    json *made = new_node(JSON_NUMBER, span_of_string(digits));
    if (made) made->real = strtod(digits, NULL);
    return made;
}

json *json_new_integer(int64_t value) { return json_new_number(FORMAT(24, "%" PRId64, value)); }

/* A whole number gets ".0", so that Python reads a float. */
json *json_new_real(double value) {
    const char *digits = FORMAT(32, "%.17g", value);
    return json_new_number(strpbrk(digits, ".e") ? digits : FORMAT(40, "%s.0", digits));
}

json *json_retain(json *value) {
    if (value && !tag_of(value)) value->extra_owners++;
    return value;
}

void json_free(json *value) {
    if (!value || tag_of(value) || value->extra_owners-- > 0) return;
    for (int64_t i = 0; i < value->list.count; i++) json_free(value->list.items[i]);
    if (value->type == JSON_OBJECT) free(value->index);
    free(value->list.items);
    free(value);
}

/* Settings */

rsp_status json_read_integer(json *object, const char *name, int64_t lowest, int64_t highest,
                             int64_t *value) {
    json *given = json_get(object, name);
    if (!given || (json_as_integer(given, value) && *value >= lowest && *value <= highest)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be an integer from %" PRId64 " to %" PRId64, name,
                    json_show(given), lowest, highest);
}

rsp_status json_read_positive(json *object, const char *name, double *value) {
    json *given = json_get(object, name);
    if (!given || (json_as_real(given, value) && *value > 0 && isfinite(*value))) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be a positive number", name, json_show(given));
}

rsp_status json_read_boolean(json *object, const char *name, bool *value) {
    json *given = json_get(object, name);
    if (!given) return RSP_OK;
    if (json_type_of(given) != JSON_BOOLEAN)
        return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be true or false", name, json_show(given));
    *value = json_is_true(given);
    return RSP_OK;
}

/* Files */

rsp_status json_read_file(const char *path, json **root) {
    byte_list text = {0};
    *root = NULL;
    rsp_status status = text_read_file(path, &text);
    if (status == RSP_OK) status = json_parse(path, span_of(&text), root);
    free(text.items);
    return status;
}

rsp_status json_write_file(const char *path, const json *root) {
    byte_list text = {0};
    rsp_status status = json_print(root, true, &text);
    if (status == RSP_OK) status = file_write(path, span_of(&text));
    free(text.items);
    return status;
}
