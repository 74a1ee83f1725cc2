/* Compiles Oniguruma's expressions with PCRE2. The two dialects agree on what tokenizers use, except for
 * white space, which is translated. Any other expression that they would read differently is refused. */
#include "tokenizer/pattern.h"

#include "base/integer.h"

enum { BACKTRACKS = 10000000, BACKTRACKS_A_BYTE = 16 };

/* SHARED_START matches as much of an expression as means the same to both: escapes, classes and the rest. */
#define SHARED_ESCAPE "\\\\(?:[pP]\\{\\^?[CLMNPSZ][a-z]?\\}|x\\{[[:xdigit:]]+\\}|[sSdDfnrt]|[^[:alnum:]])"
/* Oniguruma nests classes and intersects them. */
#define SHARED_CLASS "\\[(?:" SHARED_ESCAPE "|(?!&&)[^][\\\\])++\\]"
/* To Oniguruma, {,n} is a repeat, {n}? is optional, {n,m}+ is repeated again, and the flag m is PCRE2's s. */
#define SHARED_OTHER "(?!\\{,|\\{\\d+\\}\\?|\\{[\\d,]+\\}\\+|\\(\\?(?!i:|[:=!>]|<[=!]))[^[\\\\]"
static const char SHARED_START[] = "^(?:" SHARED_ESCAPE "|" SHARED_CLASS "|" SHARED_OTHER ")*+";

/* PCRE2's own \s also takes U+180E. */
static const byte_span TRANSLATIONS[][2] = {
    {SPAN_LITERAL("\\s"), SPAN_LITERAL("\\p{White_Space}")},
    {SPAN_LITERAL("\\S"), SPAN_LITERAL("\\P{White_Space}")},
};

rsp_status pattern_compile_pcre2(pattern *compiled, const char *expression, uint32_t options) {
    int error;
    size_t offset;
    compiled->code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, options | PCRE2_UTF, &error,
                                   &offset, NULL);
    if (!compiled->code) {
        PCRE2_UCHAR problem[128];
        pcre2_get_error_message(error, problem, sizeof problem);
        return RSP_FAIL(RSP_UNSUPPORTED, "the pattern %.200s is not supported: %s", expression, problem);
    }
    pcre2_jit_compile(compiled->code, PCRE2_JIT_COMPLETE); /* where it fails, the interpreter runs */
    compiled->match = pcre2_match_data_create(1, NULL);
    compiled->limits = pcre2_match_context_create(NULL);
    return compiled->match && compiled->limits ? RSP_OK
                                               : RSP_FAIL(RSP_NO_MEMORY, "out of memory for a pattern");
}

static rsp_status check_shared(byte_span expression) {
    pattern shared = {0};
    int64_t start, end = 0;
    rsp_status status = pattern_compile_pcre2(&shared, SHARED_START, 0);
    if (status == RSP_OK) status = pattern_find(&shared, expression, 0, &start, &end);
    pattern_free(&shared);
    if (status != RSP_OK || end == expression.length) return status;
    return RSP_FAIL(RSP_UNSUPPORTED, "the pattern %.200s is not supported from %.20s on", expression.bytes,
                    expression.bytes + end);
}

static rsp_status translate(byte_span expression, byte_list *translated) {
    for (int64_t at = 0, length; at < expression.length; at += length) {
        length = expression.bytes[at] == '\\' ? 2 : 1;
        byte_span unit = span_cut(expression, at, at + length);
        for (int64_t i = 0; i < RSP_COUNT(TRANSLATIONS); i++)
            if (span_starts_with(unit, TRANSLATIONS[i][0])) unit = TRANSLATIONS[i][1];
        RSP_TRY(bytes_append(translated, unit.bytes, unit.length));
    }
    return RSP_OK;
}

rsp_status pattern_compile(pattern *compiled, const char *expression, bool literal) {
    if (literal || !expression[0]) return pattern_compile_pcre2(compiled, expression, PCRE2_LITERAL);
    byte_span original = {expression, (int64_t)strlen(expression)};
    RSP_TRY(check_shared(original));
    byte_list translated = {0};
    rsp_status status = translate(original, &translated);
    if (status == RSP_OK)
        status = pattern_compile_pcre2(compiled, translated.items, PCRE2_UCP | PCRE2_MULTILINE);
    free(translated.items);
    return status;
}

void pattern_free(pattern *compiled) {
    pcre2_code_free(compiled->code);
    pcre2_match_data_free(compiled->match);
    pcre2_match_context_free(compiled->limits);
}

rsp_status pattern_find(pattern *compiled, byte_span text, int64_t from, int64_t *start, int64_t *end) {
    /* A run of white space is walked back over once, however long. Checking the UTF-8 again at every match
     * would take quadratic time. */
    pcre2_set_match_limit(compiled->limits,
                          (uint32_t)rsp_min(BACKTRACKS + BACKTRACKS_A_BYTE * text.length, INT32_MAX));
    int result = pcre2_match(compiled->code, (PCRE2_SPTR)text.bytes, (size_t)text.length, (size_t)from,
                             PCRE2_NO_UTF_CHECK, compiled->match, compiled->limits);
    *start = *end = -1;
    if (result == PCRE2_ERROR_NOMATCH) return RSP_OK;
    if (result < 0)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "the tokenizer's pattern backtracks too much on this text; tokenize it "
                        "elsewhere and give input_ids");
    const size_t *offsets = pcre2_get_ovector_pointer(compiled->match);
    *start = (int64_t)offsets[0];
    *end = (int64_t)offsets[1];
    return RSP_OK;
}

bool pattern_matches(pattern *compiled, byte_span text) {
    int64_t start, end;
    return pattern_find(compiled, text, 0, &start, &end) == RSP_OK && start >= 0;
}
