"""Two ways to log-probs: `native` for fp32 on a CPU without a soft cap, and `tiles` for all else.

    forward(predictions) -> log-probs, entropy, and any statistics that backward wants
    backward(predictions, [entropy, statistics], [d_logprobs, d_entropy], d_inputs, d_weight)

where the gradients start as zeros, or are None if they are not wanted.
"""
