/* Declares one layer of any architecture, on a rank's tokens. Attention itself is the caller's, between the
 * halves:
 *
 *     middle = input + out(attention(rotate(qk_norm(qkv(norm(input))))))
 *     output = middle + down(activate(up(norm(middle))))
 *
 * A config may put each norm or dropout at its branch's end, or let the MLP read `input`. Norms and the
 * activation are cheap, so backward always computes them again. */
#ifndef APP_ENGINE_LAYER_H
#define APP_ENGINE_LAYER_H

#include <ringspan/attention.h>

#include "engine/activations.h"
#include "engine/sharded_model.h"

/* The inputs that determine a row's dropout masks, however the row is sharded. */
typedef struct row_dropout {
    bool is_on;             /* only in training */
    uint64_t seed;          /* differs for each row and step */
    const int64_t *indices; /* of the rank's tokens in the whole row, on the host */
} row_dropout;

typedef struct layer_work {
    const model_config *config;
    device *device;
    const activations *memory;
    int64_t index, tokens;
    row_dropout dropout;
    unit_view weights;
} layer_work;

attention_tensors layer_attention_tensors(const layer_work *l);

/* The probability is 0 where nothing is dropped. */
dropout_mask layer_dropout(const layer_work *l, dropout_site site);

/* In place, on the embeddings or their gradient, for which `index` is 0. */
void embedding_dropout(const layer_work *l, matrix x);

void layer_forward_to_attention(const layer_work *l);
void layer_forward_from_attention(const layer_work *l);

/* Together these two turn the gradient of the layer's output into that of its input. */
void layer_backward_to_attention(const layer_work *l);
void layer_backward_from_attention(const layer_work *l);

/* The norm after the last layer, for which `index` is their count. It writes `normed`. Backward takes
 * `d_normed` and starts the stream's gradient. */
void final_norm_forward(const layer_work *l);
void final_norm_backward(const layer_work *l);

#endif
