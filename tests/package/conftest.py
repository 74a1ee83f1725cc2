"""A test with an argument `group` runs on gloo ranks: parametrize it with their number."""

import os
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("RINGSPAN_BUILD", Path(__file__).resolve().parents[2] / "build")).resolve()
os.environ["RINGSPAN_LIBRARY"] = str(BUILD / "libringspan_python.so")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or PyTorch's threads spin while other tests need the cores

import gloo_ranks  # noqa: E402


def pytest_pyfunc_call(pyfuncitem):
    if "group" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    failures = gloo_ranks.run(pyfuncitem.obj, **arguments)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return True


def pytest_sessionfinish():
    gloo_ranks.stop()
