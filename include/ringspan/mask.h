/* A mask says which keys each query sees, in indices of the whole sequence. A batch is one stream of packed
 * documents, and nothing is padded. A mask never changes once made, so threads may share it. */
#ifndef RINGSPAN_MASK_H
#define RINGSPAN_MASK_H

#include <ringspan/base.h>

RSP_BEGIN_DECLARATIONS

typedef struct rsp_mask rsp_mask;

/* Queries [q0, q1) by keys [k0, k1), cut to lo <= k - q <= hi. INT64_MIN and INT64_MAX leave a side uncut. */
typedef struct rsp_slice {
    int64_t q0, q1, k0, k1, lo, hi;
    int64_t offset; /* k - q + offset is the distance in positions, which ALiBi measures */
} rsp_slice;

/* What a query sees of its own document. The settings combine, and all measure in positions.
 * Start from RSP_MASK_DEFAULTS, which is plain causal attention. */
typedef struct rsp_mask_options {
    size_t size;
    bool causal;
    /* Keys with -left <= k - q <= right; -1 is unbounded. */
    int64_t window_left, window_right;
    /* So many leading tokens are exempt from the window's left edge. */
    int64_t sink_tokens;
    /* Block-causal: a query also sees the later tokens of its own block of this size. 0 for none. */
    int64_t block;
    /* Prefix-LM: for each document, how many leading tokens all see each other. May be NULL. */
    const int64_t *prefixes;
    /* Shared prompts: for each document, the earlier one that it continues, or -1. It sees that one and its
     * ancestors, and its positions go on from there. May be NULL. */
    const int64_t *parents;
    /* Chunked attention: a query sees no key outside its own chunk of so many positions. 0 for none. */
    int64_t chunk;
    /* Ranges of the sequence whose tokens all see each other, such as images: a start and an end for each.
     * They ascend, and each lies in one document. */
    const int64_t *spans;
    int64_t span_count;
} rsp_mask_options;

#define RSP_MASK_DEFAULTS \
    { sizeof(rsp_mask_options), true, -1, -1, 0, 0, NULL, NULL, 0, NULL, 0 }

/* Packed documents that do not see each other. A length may be 0, and `options` may be NULL. */
RSP_API rsp_status rsp_mask_from_documents(const int64_t *lengths, int64_t documents,
                                           const rsp_mask_options *options, rsp_mask **mask);

/* The caller's own slices, as one document. Slices that share a pair are refused. */
RSP_API rsp_status rsp_mask_from_slices(int64_t tokens, const rsp_slice *slices, int64_t count,
                                        rsp_mask **mask);

/* The pairs of `base` for which `keep` is true. It is called once for each pair, here and never again. */
typedef bool rsp_predicate(void *context, int64_t query, int64_t key);
RSP_API rsp_status rsp_mask_filter(const rsp_mask *base, rsp_predicate *keep, void *context, rsp_mask **mask);

RSP_API void rsp_mask_destroy(rsp_mask *mask);

RSP_API int64_t rsp_mask_tokens(const rsp_mask *mask);
RSP_API int64_t rsp_mask_pairs(const rsp_mask *mask);

/* The mask's slices, cut to queries [start, end). Writes the first `capacity` and returns how many there are.
 * A filtered mask's slices may also cover pairs that its predicate removed. */
RSP_API int64_t rsp_mask_slices(const rsp_mask *mask, int64_t start, int64_t end, rsp_slice *slices,
                                int64_t capacity);

/* Writes each token's position in its document: what RoPE takes. */
RSP_API void rsp_mask_positions(const rsp_mask *mask, int64_t *positions);

RSP_END_DECLARATIONS
#endif
