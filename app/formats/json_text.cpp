/* Converts between JSON text and values with RapidJSON's streaming reader and writer. A failure is thrown as
 * its rsp_status, with the error text set, and is caught before it can reach C. */
#include <algorithm>
#include <cctype>
#include <cinttypes>
#include <cstring>
#include <memory>
#include <rapidjson/error/en.h>
#include <rapidjson/prettywriter.h>
#include <rapidjson/reader.h>

extern "C" {
#include "formats/json.h"
}

namespace {

using namespace rapidjson;

constexpr unsigned PARSE_FLAGS = kParseStopWhenDoneFlag | kParseNanAndInfFlag | kParseNumbersAsStringsFlag;
constexpr int MOST_DEPTH = 256, MOST_MEMORY_MIB = 1024, QUOTED_BYTES = 20;

/* Roughly the memory of a place in a growing list, and of a value that is no plain integer or boolean. */
constexpr int64_t ITEM_BYTES = 16, NODE_BYTES = 64;

void check(rsp_status status) {
    if (status != RSP_OK) throw status;
}

template <typename Work> rsp_status status_of(Work work) {
    try {
        work();
    } catch (rsp_status status) {
        return status;
    }
    return RSP_OK;
}

/* RapidJSON's own allocator returns NULL, which its callers do not check. */
struct allocator : CrtAllocator {
    static void *Realloc(void *memory, size_t, size_t bytes) {
        if (void *grown = realloc(memory, bytes)) return grown;
        throw RSP_FAIL(RSP_NO_MEMORY, "out of memory: could not allocate %zu bytes", bytes);
    }
};

struct json_deleter {
    void operator()(json *value) const { json_free(value); }
};
using owned_json = std::unique_ptr<json, json_deleter>;

/* RapidJSON also takes Inf and -NaN, and lets a fraction or an exponent follow them. */
bool is_misspelled(const char *number) {
    return isalpha((unsigned char)number[number[0] == '-']) && strcmp(number, "NaN") != 0 &&
           strcmp(number, "Infinity") != 0 && strcmp(number, "-Infinity") != 0;
}

/* Is both the stream that RapidJSON reads and the handler that it reports values to. */
class parser : public BaseReaderHandler<UTF8<>, parser> {
  public:
    const char *path;
    int64_t line = 1, first_line = 1; /* the current line, and the one on which the value started */

    parser(const char *file_path, byte_span start, text_stream *rest)
        : path(file_path), at(start.bytes), end(start.bytes + start.length), file(rest) {}
    ~parser() { free(block.items); }

    bool has_ended() { return !Peek() && at == end; }

    /* Files that were joined with cat keep their byte order marks. */
    void skip_space() {
        for (SkipWhitespace(*this); Peek() && strncmp(at, "\xef\xbb\xbf", 3) == 0; SkipWhitespace(*this))
            at += 3;
    }

    bool take(char wanted) { return Peek() == wanted && Take(); }

    [[noreturn]] void refuse(const char *problem) const {
        throw RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": not valid JSON: %s", path, line, problem);
    }

    owned_json parse_value() {
        first_line = line, text_bytes = end - at, memory_bytes = 0;
        ParseResult result = reader.Parse<PARSE_FLAGS>(*this, *this);
        if (result.IsError()) explain(result.Code());
        text_bytes = 0;
        return std::move(root);
    }

    /* The stream */

    /* A tab looks like a space until it is taken, so that RapidJSON accepts one inside a string too. */
    char Peek() { return at == end && !read_block() ? '\0' : *at == '\t' ? ' ' : *at; }
    char Take() { return Peek() ? (line += *at == '\n', *at++) : '\0'; }
    static size_t Tell() { return 0; }

    /* Only parsing in place would call these. */
    static char *PutBegin() { return nullptr; }
    static size_t PutEnd(char *) { return 0; }
    static void Put(char) {}

    /* The handler */

    bool Null() { return add(nullptr); }
    bool Bool(bool value) { return add(json_new_boolean(value)); }
    bool String(const char *text, SizeType length, bool) { return add(new_text(text, length)); }
    bool Key(const char *text, SizeType length, bool) { return key.reset(new_text(text, length)), true; }
    bool StartObject() { return start_container(JSON_OBJECT); }
    bool StartArray() { return start_container(JSON_ARRAY); }
    bool EndObject(SizeType) { return depth--; }
    bool EndArray(SizeType) { return depth--; }

    bool RawNumber(const char *digits, SizeType length, bool) {
        if (is_misspelled(digits)) refuse("a number that is not finite must be NaN, Infinity or -Infinity");
        json *number = json_new_number(digits);
        return add(number && !json_digits(number) ? number : counted(number, length));
    }

  private:
    const char *at, *end;
    text_stream *file;
    byte_list block = {};
    GenericReader<UTF8<>, UTF8<>, allocator> reader;
    owned_json root, key;
    json *containers[MOST_DEPTH] = {}; /* those that are open, which `root` owns */
    int depth = 0;
    int64_t text_bytes = 0, memory_bytes = 0; /* of the value so far */

    bool read_block() {
        if (!file || text_has_ended(file)) return false;
        if (text_bytes > TEXT_MOST_BYTES) refuse_size();
        block.count = 0;
        check(text_read(file, 1, &block));
        at = block.items, end = at + block.count;
        if (text_bytes > 0) text_bytes += block.count;
        return at < end;
    }

    [[noreturn]] void refuse_size() const {
        throw RSP_FAIL(RSP_UNSUPPORTED,
                       "%s:%" PRId64
                       ": a value is over the limit of %d MiB of text or %d MiB in memory; split "
                       "it, or give long documents as text files or in Megatron's format",
                       path, first_line, TEXT_MOST_MIB, MOST_MEMORY_MIB);
    }

    /* A record that lacks its end is only found out on a later line, so both lines are named. */
    [[noreturn]] void explain(ParseErrorCode code) {
        bool in_string = code == kParseErrorStringEscapeInvalid || code == kParseErrorStringInvalidEncoding;
        if (has_ended()) line = first_line, refuse("the file ends too soon; is it cut short?");
        if (code == kParseErrorStringUnicodeSurrogateInvalid) refuse_surrogate();
        if (in_string && Peek() == '\n')
            refuse("a string is not closed on its line; is the file cut short, or a line break not written "
                   "as \\n?");
        if (in_string && (unsigned char)Peek() < ' ')
            refuse("a string holds a control character; write it as an escape, such as \\u001b");
        const char *cause = GetParseError_En(code);
        throw RSP_FAIL(RSP_INVALID,
                       "%s:%" PRId64 ": not valid JSON: %c%.*s on line %" PRId64 ", before '%.*s'", path,
                       first_line, tolower(cause[0]), (int)strlen(cause) - 2, cause + 1, line,
                       (int)std::min<size_t>(QUOTED_BYTES, strcspn(at, "\n")), at);
    }

    [[noreturn]] void refuse_surrogate() const {
        refuse("a \\u escape is half of a surrogate pair and no character; remove it");
    }

    json *counted(json *made, int64_t length) {
        memory_bytes += NODE_BYTES + length;
        return made ? made : throw RSP_NO_MEMORY;
    }

    /* RapidJSON refuses a lone high surrogate, but encodes a lone low one as 0xED and a byte from 0xB0. */
    json *new_text(const char *text, SizeType length) {
        for (const char *c = text; (c = (const char *)memchr(c, 0xed, text + length - c)); c++)
            if ((unsigned char)c[1] >= 0xb0) refuse_surrogate();
        return counted(json_new_text({text, length}), length);
    }

    bool add(json *value) {
        if (depth == 0) return root.reset(value), true;
        check(json_add(containers[depth - 1], key.release(), value));
        if ((memory_bytes += ITEM_BYTES) > (int64_t)MOST_MEMORY_MIB << 20) refuse_size();
        return true;
    }

    bool start_container(json_type type) {
        if (depth == MOST_DEPTH)
            throw RSP_FAIL(RSP_UNSUPPORTED,
                           "%s:%" PRId64 ": a value is nested too deep; the limit is %d levels", path,
                           first_line, MOST_DEPTH);
        json *container = counted(json_new(type), NODE_BYTES);
        add(container);
        containers[depth++] = container;
        return true;
    }
};

/* Allocations do not know where in the file they failed. */
template <typename Work> rsp_status run_parser(const parser &in, Work work) {
    rsp_status status = status_of(work);
    if (status != RSP_NO_MEMORY) return status;
    return RSP_FAIL(status, "%s:%" PRId64 ": %s", in.path, in.first_line, rsp_last_error());
}

void visit_record(parser &in, json_visitor *visit, void *context) {
    owned_json record = in.parse_value();
    rsp_status status = visit(context, record.get(), in.first_line);
    if (status != RSP_OK && status != RSP_NO_MEMORY)
        rsp_set_error("%s:%" PRId64 ": %s", in.path, in.first_line, rsp_last_error());
    check(status);
}

/* Follows the opening bracket. */
void visit_array(parser &in, json_visitor *visit, void *context) {
    for (bool separated = true; in.skip_space(), !in.take(']'); in.skip_space(), separated = in.take(',')) {
        if (in.has_ended()) in.refuse("the array of records is not closed; is the file cut short?");
        if (!separated) in.refuse("a comma is missing between two records");
        visit_record(in, visit, context);
    }
}

template <typename Writer> void write(Writer &out, const json *value) {
    json_type type = json_type_of(value);
    const char *digits = type == JSON_NUMBER ? json_digits(value) : nullptr;
    if (type == JSON_NULL) out.Null();
    if (type == JSON_BOOLEAN) out.Bool(json_is_true(value));
    if (type == JSON_NUMBER)
        digits ? out.RawValue(digits, strlen(digits), kNumberType) : out.Int64(json_integer_or(value, 0));
    if (type == JSON_STRING) out.String(json_as_text(value).bytes, (SizeType)json_as_text(value).length);
    if (type == JSON_ARRAY) {
        out.StartArray();
        for (int64_t i = 0; i < json_length(value); i++) write(out, json_at(value, i));
        out.EndArray();
    }
    if (type == JSON_OBJECT) {
        out.StartObject();
        JSON_EACH (value, member) out.Key(member.key), write(out, member.value);
        out.EndObject();
    }
}

/* A stream for RapidJSON's writers that hands each character to a function. */
template <typename Function> struct output {
    using Ch = char;
    Function Put;
    static void Flush() {}
};

template <typename Function> void print(const json *value, bool indented, Function put) {
    output<Function> stream{put};
    Writer<output<Function>, UTF8<>, UTF8<>, allocator> plain(stream);
    PrettyWriter<output<Function>, UTF8<>, UTF8<>, allocator> pretty(stream);
    if (!indented) return write(plain, value);
    write(pretty.SetIndent(' ', 2), value);
    put('\n');
}

} // namespace

rsp_status json_parse(const char *path, byte_span text, json **root) {
    parser in(path, text, nullptr);
    *root = nullptr;
    return run_parser(in, [&] {
        in.skip_space();
        owned_json value = in.parse_value();
        char shown[JSON_SHOWN_BYTES];
        if (in.skip_space(), !in.has_ended()) in.refuse("more follows the first value");
        if (!json_is_object(value.get()))
            throw RSP_FAIL(RSP_INVALID, "%s holds %.40s, not a JSON object", path,
                           json_show_in(value.get(), shown));
        *root = value.release();
    });
}

rsp_status json_read_records(const char *path, text_stream *stream, byte_span start, json_visitor *visit,
                             void *context) {
    parser in(path, start, stream);
    return run_parser(in, [&] {
        while (in.skip_space(), !in.has_ended())
            (in.take('[') ? visit_array : visit_record)(in, visit, context);
    });
}

rsp_status json_print(const json *value, bool indented, byte_list *text) {
    text->count = 0;
    return status_of([&] { print(value, indented, [&](char c) { check(bytes_append(text, &c, 1)); }); });
}

const char *json_show_in(const json *value, char text[JSON_SHOWN_BYTES]) {
    int length = 0;
    status_of([&] {
        print(value, false, [&](char c) { text[length] = c, length += length < JSON_SHOWN_BYTES - 1; });
    });
    text[length] = '\0';
    return text;
}
