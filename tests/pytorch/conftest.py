import torch
from sweeps import WHOLE

if not WHOLE:
    torch.set_num_threads(1)  # the sampled cases are so small that more threads only add waiting
