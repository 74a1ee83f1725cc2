/* One layer of any architecture, on a rank's tokens. Attention itself is the caller's, between the halves:
 *
 *     middle = input + out(attention(rotate(qk_norm(qkv(norm(input))))))
 *     output = middle + down(activate(up(norm(middle))))
 *
 * A config may put each norm at its branch's end, or let the MLP read `input`. Norms and the activation are
 * cheap, so backward always computes them again. */
#ifndef APP_MODEL_LAYER_H
#define APP_MODEL_LAYER_H

#include <ringspan/attention.h>

#include "model/activations.h"
#include "model/sharded_model.h"

typedef struct layer_work {
    const model_config *config;
    rsp_cpu *cpu;
    const activations *memory;
    int64_t index, tokens;
    unit_view weights;
} layer_work;

/* Attention's tensors. The gradients are there only where backward is. */
typedef struct attention_tensors {
    rsp_qkv qkv, gradients;
    rsp_outputs outputs;
} attention_tensors;

attention_tensors layer_attention_tensors(const layer_work *l);

void layer_forward_to_attention(const layer_work *l);
void layer_forward_from_attention(const layer_work *l);

/* Together they turn the stream's gradient from that of the output into that of the input. */
void layer_backward_to_attention(const layer_work *l);
void layer_backward_from_attention(const layer_work *l);

/* The norm after the last layer, for which `index` is their count. It writes `normed`. Backward takes
 * `d_normed` and starts the stream's gradient. */
void final_norm_forward(const layer_work *l);
void final_norm_backward(const layer_work *l);

#endif
