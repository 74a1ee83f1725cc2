"""Runs the built program as a user would."""

import itertools
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RINGSPAN_BUILD", REPOSITORY / "build")).resolve()
PROGRAM = BUILD / "ringspan"

# Whole sweeps, in place of a seeded sample of each.
FULL = os.environ.get("RINGSPAN_TEST_FULL") == "1"

only_in_full = pytest.mark.skipif(not FULL, reason="slow, and a quicker test checks the same kind of thing")

Result = subprocess.CompletedProcess[str]


def few(usual: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The cases of every run, and in a full run the others too."""
    return [*usual, *others] if FULL else list(usual)


def sweep(**values: Sequence[Any]) -> pytest.MarkDecorator:
    """Parametrizes a test with every combination in a full run, and otherwise with each value once."""
    longest = max(map(len, values.values()))
    diagonal = [tuple(some[i % len(some)] for some in values.values()) for i in range(longest)]
    return pytest.mark.parametrize(
        tuple(values), list(itertools.product(*values.values())) if FULL else diagonal
    )


def mpirun(ranks: int) -> list[str]:
    """Ranks talk through shared memory alone."""
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader"]
    return ["mpirun", *flags, "--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo", "-n", str(ranks)]


def mpich(ranks: int) -> list[object]:
    """With the program that was built for it."""
    launcher = ["mpiexec.mpich", "-launcher", "fork", "-iface", "lo", "-genv", "UCX_TLS", "self,sm"]
    return [*launcher, "-n", str(ranks), BUILD / "mpich/ringspan"]


def run(
    *arguments: object, env: Mapping[str, object] | None = None, mpi: int = 0, program: Path = PROGRAM
) -> Result:
    """`env` is laid over this process's environment; a value of None unsets a variable."""
    # After a rank has failed, mpirun would wait two seconds for ranks that are ending anyway.
    merged = {"OMPI_MCA_odls_base_sigkill_timeout": 0, **os.environ, **(env or {})}
    return subprocess.run(
        [*(mpirun(mpi) if mpi else []), program, *map(str, arguments)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
        check=False,
    )


def run_limited(limit: str, *arguments: object, **env: object) -> Result:
    """Under the shell's `ulimit`. A file that reaches its limit fails to grow, as on a full disk."""
    script = f'trap "" XFSZ; ulimit {limit} && exec "$0" "$@"'
    return run("-c", script, PROGRAM, *arguments, env=env, program=Path("/bin/sh"))


def as_words(flags: Mapping[str, object]) -> list[str]:
    """Keywords as flags. A tuple is several values."""
    words = []
    for name, value in flags.items():
        words += ["--" + name.replace("_", "-"), *map(str, value if isinstance(value, tuple) else [value])]
    return words


def records(result: Result) -> list[dict[str, Any]]:
    """The JSON lines that a successful run printed."""
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_fails(result: Result, *phrases: object, code: int = 2) -> None:
    """The run printed nothing but one line of error, which holds these phrases."""
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert result.stderr.startswith("ringspan: ") and result.stderr.count("\n") == 1, result.stderr
    for phrase in phrases:
        assert str(phrase) in result.stderr
