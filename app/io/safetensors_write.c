#include <unistd.h>

#include "base/half.h"
#include "base/integer.h"
#include "io/file.h"
#include "io/json.h"
#include "io/safetensors_format.h"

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
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, step);
    RSP_TRY(json_set(header, METADATA, json_new(JSON_OBJECT)));
    RSP_TRY(json_set(json_get(header, METADATA), "format", json_new_string("pt")));
    if (step > 0) RSP_TRY(json_set(json_get(header, METADATA), STEP, json_new_string(digits)));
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
    /* One wait for a whole model to reach a slow disk could pass for a blocked rank. */
    writer->unsynced += count * width;
    if (writer->unsynced < MOST_UNSYNCED_BYTES) return RSP_OK;
    writer->unsynced = 0;
    return fdatasync(fileno(writer->stream)) == 0 ? RSP_OK : FILE_FAIL("write", writer->path);
}

rsp_status safetensors_finish(safetensors_writer *writer, rsp_status status) {
    free(writer->tensors);
    return writer->stream ? file_finish(writer->stream, writer->path, status) : status;
}
