"""The library as a C user meets it: what it links and exports, and real runs under mpirun."""

import re
import subprocess

import pytest
from program import BUILD, FULL, REPOSITORY, run


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_core_links_only_libc_libm_and_pthreads():
    needed = re.findall(r"NEEDED\s+(\S+?)\.so", output_of("objdump", "-p", BUILD / "libringspan.so"))
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-linux")} <= {"libc", "libm", "libpthread"}


def test_the_core_exports_just_what_its_public_headers_declare():
    headers = REPOSITORY.glob("include/ringspan/*.h")
    texts = [path.read_text() for path in headers if path.name not in ("mpi.h", "cuda.h")]
    declared = set(re.findall(r"\nRSP_API [^(]*?(\w+)\(", "".join(texts)))
    assert set(output_of("nm", "-Dj", "--defined-only", BUILD / "libringspan.so").split()) == declared


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_example_attends_over_the_callers_communicator(ranks):
    result = run(mpi=ranks, program=BUILD / "mpi_attention")
    assert (result.returncode, result.stdout) == (0, f"1000 tokens on {ranks} ranks: 0 wrong\n"), (
        result.stderr
    )


@pytest.mark.parametrize("ranks", [2, 3, 4, 7] if FULL else [4, 5])
def test_drawn_problems_over_mpi_and_its_subgroups(ranks):
    result = run(mpi=ranks, program=BUILD / "sweep_mpi")
    assert result.returncode == 0 and re.fullmatch(r"\d\d+ passed, 0 failed\n", result.stdout), result.stderr
