/* Matches added tokens, with a trie of their bytes, before the text is split. The leftmost match wins, and of
 * those the longest. */
#include "base/integer.h"
#include "formats/text.h"
#include "tokenizer/pattern.h"
#include "tokenizer/step.h"

static const setting SETTINGS[] = {
    {.key = "id"},     {.key = "content"},    {.key = "single_word"}, {.key = "lstrip"},
    {.key = "rstrip"}, {.key = "normalized"}, {.key = "special"},     {0},
};

typedef struct added_token {
    int32_t id;
    int64_t length;      /* 0 in a node at which no token ends */
    bool single_word;    /* it does not match beside a letter or digit */
    bool lstrip, rstrip; /* it swallows the white space on that side */
    bool is_special;
} added_token;

typedef struct trie_node {
    int64_t child, sibling; /* 0, the root, stands for none */
    char byte;
    added_token token;
} trie_node;

typedef struct added_step {
    step base;
    RSP_LIST(trie_node) nodes;
    pattern space, word;
    bool splits_special;
} added_step;

static int64_t find_child(const added_step *self, int64_t node, char byte) {
    int64_t child = self->nodes.items[node].child;
    while (child && self->nodes.items[child].byte != byte) child = self->nodes.items[child].sibling;
    return child;
}

static const added_token *longest_at(const added_step *self, byte_span text, int64_t at) {
    const added_token *longest = NULL;
    for (int64_t node = 0; at < text.length && (node = find_child(self, node, text.bytes[at])); at++)
        if (self->nodes.items[node].token.length) longest = &self->nodes.items[node].token;
    return longest;
}

/* The bytes of the character that ends at `at` if it is of this kind, or else 0. */
static int64_t before(pattern *kind, byte_span text, int64_t at) {
    int64_t start = at - 1;
    while (start > 0 && (text.bytes[start] & 0xc0) == 0x80) start--;
    return at > 0 && pattern_matches(kind, span_cut(text, start, at)) ? at - start : 0;
}

/* The same for the character that starts there. */
static int64_t after(pattern *kind, byte_span text, int64_t at) {
    int64_t bytes = at < text.length ? text_decode(text, at, &(int32_t){0}) : 0;
    return pattern_matches(kind, span_cut(text, at, at + bytes)) ? bytes : 0;
}

static rsp_status run(step *base, byte_span text, int32_list *ids) {
    added_step *self = (added_step *)base;
    int64_t done = 0;
    for (int64_t at = 0; at < text.length;) {
        const added_token *token = longest_at(self, text, at);
        int64_t start = at, bytes;
        at += token ? token->length : 1;
        if (!token || (token->is_special && self->splits_special)) continue;
        if (token->single_word && (before(&self->word, text, start) || after(&self->word, text, at)))
            continue;
        while (token->lstrip && start > done && (bytes = before(&self->space, text, start))) start -= bytes;
        if (start > done) RSP_TRY(step_pass(base, span_cut(text, done, start), ids));
        RSP_TRY(RSP_PUSH(*ids, token->id));
        /* As in the reference, the search goes on inside the white space that a token swallows. */
        done = token->rstrip ? rsp_max(done, at) : at;
        while (token->rstrip && (bytes = after(&self->space, text, done))) done += bytes;
    }
    return step_pass(base, span_cut(text, done, text.length), ids);
}

static void release(step *base) {
    added_step *self = (added_step *)base;
    free(self->nodes.items);
    pattern_free(&self->space);
    pattern_free(&self->word);
}

static rsp_status insert(added_step *self, byte_span content, json *settings, int32_t id) {
    int64_t node = 0;
    for (int64_t at = 0; at < content.length; at++) {
        int64_t child = find_child(self, node, content.bytes[at]);
        if (!child) {
            trie_node made = {.sibling = self->nodes.items[node].child, .byte = content.bytes[at]};
            RSP_TRY(RSP_PUSH(self->nodes, made));
            child = self->nodes.items[node].child = self->nodes.count - 1;
        }
        node = child;
    }
    self->nodes.items[node].token = (added_token){id,
                                                  content.length,
                                                  json_is_on(settings, "single_word"),
                                                  json_is_on(settings, "lstrip"),
                                                  json_is_on(settings, "rstrip"),
                                                  json_is_on(settings, "special")};
    return RSP_OK;
}

static rsp_status insert_token(added_step *self, json *settings, int32_t id, bool nfc) {
    byte_span content = json_as_text(json_get(settings, "content"));
    if (!nfc) return insert(self, content, settings, id);
    byte_list normal = {0};
    rsp_status status = rewrite_nfc(content, &normal);
    if (status == RSP_OK) status = insert(self, span_of(&normal), settings, id);
    free(normal.items);
    return status;
}

/* The reference uses the vocabulary's id, or else the next free one, whatever id the token states. If the two
 * differ, nobody can say which of them the model was trained on. */
static rsp_status read_id(json *settings, json *vocabulary, int32_t *next_id, int32_t *id) {
    const char *content = json_get_string(settings, "content");
    if (!content || !content[0])
        return RSP_FAIL(RSP_INVALID, "the added token %.80s has no content", json_show(settings));
    RSP_TRY(setting_as_id(json_get(settings, "id"), id));
    json *known = json_get(vocabulary, content);
    int32_t expected = known ? (int32_t)json_integer_or(known, -1) : (*next_id)++;
    if (*id == expected) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "the added token %.80s states id %d, but its place gives it %d", content,
                    *id, expected);
}

rsp_status add_added_tokens(step **chain, json *root, added_matching how) {
    step *base;
    RSP_TRY(step_add(chain, sizeof(added_step), (step){run, release, NULL}, &base));
    added_step *self = (added_step *)base;
    self->splits_special = how.splits_special;
    RSP_TRY(RSP_PUSH(self->nodes, (trie_node){0}));
    RSP_TRY(pattern_compile_pcre2(&self->space, "\\p{White_Space}", 0));
    RSP_TRY(pattern_compile_pcre2(&self->word, "[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\p{Join_Control}]", 0));

    json *tokens = json_get(root, "added_tokens"), *vocabulary = json_get(json_get(root, "model"), "vocab");
    if (tokens && json_length(tokens) < 0) return RSP_FAIL(RSP_INVALID, "added_tokens is not a list");
    int32_t id, next_id = (int32_t)json_size(vocabulary);
    for (int64_t i = 0; i < json_length(tokens); i++) {
        json *settings = json_at(tokens, i);
        RSP_TRY(settings_check("an added token", settings, SETTINGS));
        RSP_TRY(read_id(settings, vocabulary, &next_id, &id));
        if (json_is_on(settings, "normalized") == how.normalized)
            RSP_TRY(insert_token(self, settings, id, how.nfc));
    }
    return RSP_OK;
}
