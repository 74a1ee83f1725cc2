/* Tokenizes text. A text file is one document, and a long one is encoded in parts. */
#include "data/reader.h"
#include "formats/text.h"

enum { PART_BYTES = 2 << 20 };

/* Sets how many bytes it used, which may be 0 unless they include the end of the text. */
static rsp_status read_part(reader *in, byte_span text, unsigned holds, int64_t *used) {
    if (!in->encoder)
        RSP_TRY(tokenizer_load(in->how.model_folder, in->how.tokenizer_json_only, &in->encoder));
    *used = text.length;
    RSP_TRY(holds & TEXT_END ? tokenizer_encode(in->encoder, text, holds, &in->ids)
                             : tokenizer_encode_to_cut(in->encoder, text, holds, &in->ids, used));
    for (int64_t i = 0; i < in->ids.count; i++)
        RSP_TRY(check_id(in->how.vocabulary, "token id", in->ids.items[i],
                         "does the tokenizer belong to another model?"));
    return store_ids(in);
}

rsp_status read_text(reader *in, byte_span text) {
    return read_part(in, text, TEXT_START | TEXT_END, &(int64_t){0});
}

static rsp_status read_parts(reader *in, text_stream *stream, byte_list *text) {
    start_document(in, 0);
    for (unsigned holds = TEXT_START;;) {
        int64_t used;
        if (text_has_ended(stream)) holds |= TEXT_END;
        rsp_status status = read_part(in, span_of(text), holds, &used);
        if (status != RSP_OK) return RSP_FAIL(status, "%s: %s", in->file, rsp_last_error());
        if (holds & TEXT_END) return end_document(in);
        if (used > 0) holds = 0;
        bytes_drop(text, used);
        if (text->count >= TEXT_MOST_BYTES)
            return RSP_FAIL(
                RSP_UNSUPPORTED,
                "%s goes on for over the limit of %d MiB with no place where its tokens can be cut; split it",
                in->file, TEXT_MOST_MIB);
        /* Where no cut is found the text doubles, so that the search for one takes linear time. */
        RSP_TRY(text_read(stream, rsp_clamp(2 * text->count, PART_BYTES, TEXT_MOST_BYTES), text));
    }
}

/* The content decides, since records also come through pipes and in files such as "a.jsonl.txt". */
static rsp_status read_stream(reader *in, text_stream *stream, byte_list *text) {
    RSP_TRY(text_read(stream, PART_BYTES, text));
    bool has_records = false;
    if (in->how.conventions != 1 && text->count > 0)
        RSP_TRY(starts_with_record(in, span_of(text), &has_records));
    return has_records ? read_records(in, stream, span_of(text)) : read_parts(in, stream, text);
}

rsp_status read_text_file(reader *in) {
    text_stream *stream;
    byte_list text = {0};
    rsp_status status = text_open(in->file, &stream);
    if (status == RSP_OK) status = read_stream(in, stream, &text);
    free(text.items);
    return text_close(stream, status);
}
