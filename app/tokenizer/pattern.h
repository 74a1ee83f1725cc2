/* Declares regular expressions as tokenizer.json has them, in Oniguruma's dialect, matched by PCRE2. */
#ifndef APP_TOKENIZER_PATTERN_H
#define APP_TOKENIZER_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "os/bytes.h"

typedef struct pattern {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} pattern;

/* These fill a zeroed pattern. Free it, also after a failure. */
rsp_status pattern_compile(pattern *compiled, const char *expression, bool literal);
rsp_status pattern_compile_pcre2(pattern *compiled, const char *expression, uint32_t options);
void pattern_free(pattern *compiled);

/* The first match at or after `from` in valid UTF-8. `*start` is -1 when there is none. */
rsp_status pattern_find(pattern *compiled, byte_span text, int64_t from, int64_t *start, int64_t *end);

/* For an expression too simple to run into a limit. */
bool pattern_matches(pattern *compiled, byte_span text);

#endif
