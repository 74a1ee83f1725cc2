"""The sampled cases are so small that more threads only add waiting. And gloo_ranks.py forks its ranks from
this process, which therefore must not have started OpenMP threads."""

import pytest
import torch
from sweeps import WHOLE

if not WHOLE:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers in every run, whichever tests ran before it."""
    torch.manual_seed(0)
