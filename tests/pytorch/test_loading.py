"""Loading the C library, and pickles that name a class's former module."""

import pickle
import runpy

import pytest

import ringspan
from ringspan import _native
from ringspan._transformers.hooks import ShardOutput


@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("/absent/libringspan_python.so", "`pip install .` builds it"),
        ("libm.so.6", "another version of ringspan"),
    ],
)
def test_a_library_that_is_absent_or_is_another_is_named(monkeypatch, path, phrase):
    monkeypatch.setenv("RINGSPAN_LIBRARY", path)
    with pytest.raises(ImportError, match=phrase):
        runpy.run_path(_native.__file__)


@pytest.mark.parametrize(
    ("former", "value"),
    [
        ("mask", ringspan.Slice(0, 5, 0, 5, hi=0)),
        ("plan", ringspan.Machine.gpus()),
        ("terms", ringspan.Response(3, 4)),
        ("objective", ringspan.Loss(*range(7))),
        ("_model.hooks", ShardOutput(loss=1.5)),
    ],
)
def test_a_pickle_that_names_a_former_module_loads(former, value):
    data = pickle.dumps(value, protocol=2)  # that of torch.save, which spells modules out in lines of text
    assert b"ringspan._" not in data or type(value) is ShardOutput
    old = data.replace(f"{type(value).__module__}\n".encode(), f"ringspan.{former}\n".encode())
    assert old != data
    loaded = pickle.loads(old)
    assert type(loaded) is type(value) and loaded == value
