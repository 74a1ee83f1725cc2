"""`ringspan.attention` as a collective, differentiable PyTorch operator."""
