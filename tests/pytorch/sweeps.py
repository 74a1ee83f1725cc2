"""The default run takes a sample of each sweep. `make test-full` and the runs on a GPU take all of it."""

import itertools
import os

from program import FULL

WHOLE = FULL or os.environ.get("RINGSPAN_TEST_DEVICE", "cpu") != "cpu"


def sweep(*axes, sample):
    """Every combination of the axes' values, or else the sample. With one axis, cases are not tuples."""
    cases = list(itertools.product(*axes) if len(axes) > 1 else axes[0])
    if WHOLE:
        return cases
    assert all(case in cases for case in sample)
    return sample
