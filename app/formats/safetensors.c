/* Reads and writes safetensors files, on a little-endian machine. Tensors are read with pread and not mapped:
 * they need not be aligned, a rank may want only a part, and a file that shrinks meanwhile gives an error
 * rather than a signal. */
#include "formats/safetensors.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/half.h"
#include "base/integer.h"
#include "formats/json.h"
#include "os/file.h"

enum { LENGTH_BYTES = 8, CHUNK_ELEMENTS = 8192 };

static const char *const TYPE_NAMES[] = {[RSP_F32] = "F32", [RSP_BF16] = "BF16", [RSP_F16] = "F16"};
static const char METADATA[] = "__metadata__", STEP[] = "ringspan_step";

static bool count_elements(const tensor_shape *shape, int64_t *elements) {
    *elements = 1;
    for (int i = 0; i < shape->dims; i++)
        if (shape->sizes[i] < 0 || __builtin_mul_overflow(*elements, shape->sizes[i], elements)) return false;
    return *elements <= INT64_MAX / (int64_t)sizeof(float);
}

/* Reading */

enum { MAX_HEADER_BYTES = 100000000 };

static rsp_status cut_short(const char *path, int64_t size, uint64_t needed) {
    return RSP_FAIL(RSP_INVALID,
                    "%s is cut short: it has %" PRId64 " bytes and needs %" PRIu64
                    "; copy or download it again",
                    path, size, needed);
}

static rsp_status read_header(safetensors_file *file, int64_t size, byte_list *text) {
    uint64_t length;
    if (size < LENGTH_BYTES) return cut_short(file->path, size, LENGTH_BYTES);
    if (fread(&length, LENGTH_BYTES, 1, file->stream) != 1) return FILE_FAIL("read", file->path);
    if (memcmp(&length, "version ", LENGTH_BYTES) == 0)
        return RSP_FAIL(RSP_INVALID, "%s is a Git LFS pointer, not the weights; run git lfs pull",
                        file->path);
    if (length > MAX_HEADER_BYTES)
        return RSP_FAIL(RSP_INVALID, "%s is no safetensors file: its header would take %" PRIu64 " bytes",
                        file->path, length);
    if ((int64_t)length > size - LENGTH_BYTES) return cut_short(file->path, size, LENGTH_BYTES + length);
    RSP_TRY(file_read_until(file->stream, file->path, (int64_t)length, text));
    return json_parse(file->path, span_of(text), &file->header);
}

/* Returns what is wrong with a header's entry, or NULL. */
static const char *parse_entry(json *entry, int64_t data_start, stored_tensor *tensor) {
    tensor->type_name = json_get_string(entry, "dtype");
    if (!tensor->type_name) return "no type";
    for (int type = 0; type < RSP_COUNT(TYPE_NAMES); type++)
        if (strcmp(tensor->type_name, TYPE_NAMES[type]) == 0) {
            tensor->readable = true;
            tensor->type = (rsp_type)type;
        }

    json *sizes = json_get(entry, "shape");
    if (json_length(sizes) < 0) return "no shape";
    if (json_length(sizes) > TENSOR_MAX_DIMS) return "too many dimensions";
    tensor->shape.dims = (int)json_length(sizes);
    for (int i = 0; i < tensor->shape.dims; i++)
        if (!json_as_integer(json_at(sizes, i), &tensor->shape.sizes[i])) return "an impossible shape";
    if (!count_elements(&tensor->shape, &tensor->elements)) return "an impossible shape";

    json *offsets = json_get(entry, "data_offsets");
    int64_t start, end;
    if (json_length(offsets) != 2 || !json_as_integer(json_at(offsets, 0), &start) ||
        !json_as_integer(json_at(offsets, 1), &end) || start < 0 || end < start ||
        end > INT64_MAX - data_start)
        return "impossible offsets";
    if (tensor->readable && end - start != tensor->elements * rsp_type_bytes(tensor->type))
        return "offsets that do not fit its shape";
    tensor->start = data_start + start;
    tensor->end = data_start + end;
    return NULL;
}

static rsp_status list_tensors(safetensors_file *file, int64_t data_start) {
    JSON_EACH (file->header, member) {
        if (strcmp(member.key, METADATA) == 0) continue;
        stored_tensor tensor = {.name = member.key, .path = file->path, .descriptor = fileno(file->stream)};
        const char *problem = parse_entry(member.value, data_start, &tensor);
        if (problem)
            return RSP_FAIL(RSP_INVALID, "%s is damaged: tensor %.200s has %s: %.200s", file->path,
                            member.key, problem, json_show(member.value));
        RSP_TRY(RSP_PUSH(file->tensors, tensor));
    }
    return RSP_OK;
}

static int compare_places(const void *left, const void *right) {
    const stored_tensor *a = left, *b = right;
    if (a->start != b->start) return a->start < b->start ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

/* The tensors must fill the rest of the file, with no gap or overlap. */
static rsp_status check_places(safetensors_file *file, int64_t data_start, int64_t size) {
    stored_tensor *tensors = file->tensors.items;
    if (!tensors) return RSP_FAIL(RSP_INVALID, "%s holds no tensor", file->path);
    qsort(tensors, (size_t)file->tensors.count, sizeof *tensors, compare_places);
    int64_t end = data_start;
    for (int64_t i = 0; i < file->tensors.count; end = tensors[i++].end)
        if (tensors[i].start != end)
            return RSP_FAIL(RSP_INVALID, "%s is damaged: tensor %.200s %s", file->path, tensors[i].name,
                            tensors[i].start < end ? "overlaps another" : "follows a gap");
    if (end > size) return cut_short(file->path, size, (uint64_t)end);
    if (end < size)
        return RSP_FAIL(RSP_INVALID, "%s is damaged: %" PRId64 " bytes follow its last tensor", file->path,
                        size - end);
    return RSP_OK;
}

rsp_status safetensors_open(const char *path, safetensors_file *file) {
    *file = (safetensors_file){0};
    RSP_TRY(string_copy(&file->path, path));
    struct stat about;
    file->stream = fopen(path, "rb");
    if (!file->stream || fstat(fileno(file->stream), &about) != 0) return FILE_FAIL("open", path);
    byte_list text = {0};
    rsp_status status = read_header(file, about.st_size, &text);
    free(text.items);
    RSP_TRY(status);
    RSP_TRY(list_tensors(file, LENGTH_BYTES + text.count));
    return check_places(file, LENGTH_BYTES + text.count, about.st_size);
}

void safetensors_close(safetensors_file *file) {
    if (file->stream) fclose(file->stream);
    json_free(file->header);
    free(file->tensors.items);
    free(file->path);
    *file = (safetensors_file){0};
}

static rsp_status read_bytes(const stored_tensor *tensor, int64_t start, int64_t bytes, void *to) {
    int64_t got = file_read_at(tensor->descriptor, start, to, bytes);
    if (got < 0) return FILE_FAIL("read", tensor->path);
    return got == bytes ? RSP_OK : cut_short(tensor->path, start + got, (uint64_t)tensor->end);
}

rsp_status safetensors_read(const stored_tensor *tensor, int64_t first, int64_t count, float *values) {
    if (!tensor->readable)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s: tensor %s has type %s; use weights in F32, F16 or BF16",
                        tensor->path, tensor->name, tensor->type_name);
    if (first < 0 || count < 0 || count > tensor->elements - first)
        return RSP_FAIL(RSP_INVALID, "%s: tensor %s has %" PRId64 " elements, not %" PRId64 " from %" PRId64,
                        tensor->path, tensor->name, tensor->elements, count, first);
    int64_t width = rsp_type_bytes(tensor->type), start = tensor->start + first * width;
    if (tensor->type == RSP_F32) return read_bytes(tensor, start, count * width, values);
    uint16_t halves[CHUNK_ELEMENTS] = {0};
    for (int64_t done = 0; done < count; done += CHUNK_ELEMENTS) {
        int64_t elements = rsp_min(CHUNK_ELEMENTS, count - done);
        RSP_TRY(read_bytes(tensor, start + done * width, elements * width, halves));
        rsp_widen(values + done, halves, tensor->type, elements);
    }
    return RSP_OK;
}

int64_t safetensors_step(const safetensors_file *file) {
    const char *text = json_as_text(json_get(json_get(file->header, METADATA), STEP)).bytes;
    return text ? strtoll(text, NULL, 10) : 0;
}

/* Writing */

enum { MOST_UNSYNCED_BYTES = 256 << 20 };

typedef struct placed_tensor {
    rsp_type type;
    int64_t offsets[2];
} placed_tensor;

/* Wide types go first, which leaves every tensor aligned for readers that map the file. */
static rsp_status place_tensors(const tensor_to_write *tensors, int64_t count, placed_tensor *placed) {
    int64_t end = 0;
    for (int64_t width = 4; width >= 2; width /= 2)
        for (int64_t i = 0; i < count; i++) {
            int64_t elements;
            if (rsp_type_bytes(tensors[i].type) != width) continue;
            if (!count_elements(&tensors[i].shape, &elements))
                return RSP_FAIL(RSP_INVALID, "tensor %s has an impossible shape", tensors[i].name);
            placed[i] = (placed_tensor){tensors[i].type, {end, end + elements * width}};
            end += elements * width;
        }
    return RSP_OK;
}

static rsp_status set_integers(json *object, const char *key, const int64_t *integers, int count) {
    RSP_TRY(json_set(object, key, json_new(JSON_ARRAY)));
    for (int i = 0; i < count; i++)
        RSP_TRY(json_append(json_get(object, key), json_new_integer(integers[i])));
    return RSP_OK;
}

static rsp_status fill_header(json *header, const tensor_to_write *tensors, const placed_tensor *placed,
                              int64_t count, int64_t step) {
    RSP_TRY(json_set(header, METADATA, json_new(JSON_OBJECT)));
    RSP_TRY(json_set(json_get(header, METADATA), "format", json_new_string("pt")));
    if (step > 0)
        RSP_TRY(json_set(json_get(header, METADATA), STEP, json_new_string(FORMAT(24, "%" PRId64, step))));
    for (int64_t i = 0; i < count; i++) {
        const tensor_to_write *tensor = &tensors[i];
        if (json_get(header, tensor->name))
            return RSP_FAIL(RSP_INVALID, "two tensors are named %s", tensor->name);
        RSP_TRY(json_set(header, tensor->name, json_new(JSON_OBJECT)));
        json *entry = json_get(header, tensor->name);
        RSP_TRY(json_set(entry, "dtype", json_new_string(TYPE_NAMES[tensor->type])));
        RSP_TRY(set_integers(entry, "shape", tensor->shape.sizes, tensor->shape.dims));
        RSP_TRY(set_integers(entry, "data_offsets", placed[i].offsets, 2));
    }
    return RSP_OK;
}

rsp_status safetensors_create(const char *path, const tensor_to_write *tensors, int64_t count, int64_t step,
                              safetensors_writer *writer) {
    *writer = (safetensors_writer){.path = path};
    rsp_status status;
    byte_list text = {0};
    json *header = json_new(JSON_OBJECT);
    RSP_TRY_OR_DONE(RSP_NEW(writer->tensors, count));
    RSP_TRY_OR_DONE(place_tensors(tensors, count, writer->tensors));
    RSP_TRY_OR_DONE(fill_header(header, tensors, writer->tensors, count, step));
    RSP_TRY_OR_DONE(json_print(header, false, &text));
    RSP_TRY_OR_DONE(file_create(path, &writer->stream));
    int64_t padded = rsp_round_up(text.count, LENGTH_BYTES);
    fwrite(&padded, LENGTH_BYTES, 1, writer->stream);
    fprintf(writer->stream, "%-*s", (int)padded, text.items);
    writer->data_start = LENGTH_BYTES + padded;
done:
    free(text.items);
    json_free(header);
    return status;
}

rsp_status safetensors_put(safetensors_writer *writer, int64_t tensor, int64_t first, int64_t count,
                           const float *values) {
    placed_tensor placed = writer->tensors[tensor];
    int64_t width = rsp_type_bytes(placed.type);
    if (fseeko(writer->stream, writer->data_start + placed.offsets[0] + first * width, SEEK_SET) != 0)
        return FILE_FAIL("write", writer->path);
    for (int64_t done = 0; done < count; done += CHUNK_ELEMENTS) {
        uint16_t chunk[2 * CHUNK_ELEMENTS];
        size_t elements = (size_t)rsp_min(CHUNK_ELEMENTS, count - done);
        rsp_narrow(chunk, placed.type, values + done, (int64_t)elements);
        if (fwrite(chunk, (size_t)width, elements, writer->stream) != elements)
            return FILE_FAIL("write", writer->path);
    }
    /* Syncs as it goes, since one long wait for a slow disk could look like a blocked rank. */
    writer->unsynced += count * width;
    if (writer->unsynced < MOST_UNSYNCED_BYTES) return RSP_OK;
    writer->unsynced = 0;
    return fdatasync(fileno(writer->stream)) == 0 ? RSP_OK : FILE_FAIL("write", writer->path);
}

rsp_status safetensors_finish(safetensors_writer *writer, rsp_status status) {
    free(writer->tensors);
    return writer->stream ? file_finish(writer->stream, writer->path, status) : status;
}
