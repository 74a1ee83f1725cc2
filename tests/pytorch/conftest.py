"""The sampled cases are so small that more threads only add waiting. And gloo_ranks.py forks its ranks from
this process, which therefore must not have started OpenMP threads."""

import torch
from sweeps import WHOLE

if not WHOLE:
    torch.set_num_threads(1)
