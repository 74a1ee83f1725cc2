"""What `cmake --install` gives, used from outside the checkout and after it has been moved."""

import os
import re
import shlex
import subprocess

import manual
import oracle
import pytest
from program import BUILD, REPOSITORY, run

USER = """
#include <ringspan/ringspan.h>
#include <stdio.h>

int main(void) {
    const int64_t lengths[] = {3, 5};
    rsp_mask *mask;
    rsp_attention *attention;
    if (rsp_mask_from_documents(lengths, 2, NULL, &mask) || rsp_attention_create(NULL, NULL, &attention))
        return 1;
    printf("%s %d\\n", RSP_VERSION, (int)rsp_mask_pairs(mask));
    return 0;
}
"""

PROJECT = f"""
cmake_minimum_required(VERSION 3.20)
project(user CXX)
set_source_files_properties(user.c PROPERTIES LANGUAGE CXX)
add_executable(app user.c)
{manual.in_language("cmake")["library-1"]}
find_package(ringspan 0.1 REQUIRED COMPONENTS mpi)
add_executable(with_static user.c)
target_link_libraries(with_static ringspan::static)
add_executable(with_mpi mpi_attention.c)
target_link_libraries(with_mpi ringspan::mpi)
"""


def output_of(*command, **env):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "user.c").write_text(USER)
    return tmp_path / "user.c"


def test_a_cmake_project_links_each_library(prefix, source, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "mpi_attention.c").write_text((REPOSITORY / "examples/mpi_attention.c").read_text())
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "build")
    for name, needed in [("app", ["libringspan.so.0"]), ("with_static", [])]:
        program = tmp_path / "build" / name
        assert output_of(program).endswith(" 21\n")
        assert re.findall(r"NEEDED\s+(libringspan\S+)", output_of("objdump", "-p", program)) == needed
    assert run(mpi=3, program=tmp_path / "build/with_mpi").stdout == "1000 tokens on 3 ranks: 0 wrong\n"


@pytest.mark.parametrize("compiler", ["gcc -std=c11", "g++ -x c++ -std=c++11", "clang++ -x c++ -std=c++17"])
def test_pkg_config_serves_c_and_cpp(prefix, source, tmp_path, compiler):
    (folder,) = prefix.rglob("pkgconfig")
    flags = shlex.split(
        output_of("pkg-config", "--cflags", "--libs", "ringspan", PKG_CONFIG_PATH=str(folder))
    )
    version = output_of("pkg-config", "--modversion", "ringspan", PKG_CONFIG_PATH=str(folder)).strip()
    output_of(
        *compiler.split(), "-Wall", "-Wextra", "-pedantic", "-Werror", source, *flags, "-o", tmp_path / "user"
    )
    assert output_of(tmp_path / "user", LD_LIBRARY_PATH=str(folder.parent)) == f"{version} 21\n"


def test_each_header_stands_alone_and_its_defaults_are_cpp(prefix, tmp_path):
    headers = sorted((prefix / "include/ringspan").iterdir())
    assert {"ringspan.h", "mpi.h"} <= {header.name for header in headers}
    for header in headers:
        pairs = re.findall(r"} (\w+);\n\n#define (RSP_\w+_DEFAULTS)", header.read_text())
        lines = [
            f"#include <ringspan/{header.name}>",
            *(f"{kind} a_{kind} = {name};" for kind, name in pairs),
        ]
        (tmp_path / f"{header.stem}.cpp").write_text("\n".join(lines))
    flags = ["-DOMPI_SKIP_MPICXX", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{prefix}/include"]
    output_of("mpicxx", *flags, *tmp_path.glob("*.cpp"))


def test_the_libraries_define_only_our_prefix(prefix):
    libraries = [*prefix.rglob("*.a"), *prefix.rglob("*.so")]
    assert len(libraries) == 3
    for library in libraries:
        names = re.findall(r"^\w+ \w (\S+)$", output_of("nm", "-g", "--defined-only", library), re.MULTILINE)
        assert names and [name for name in names if not name.startswith("rsp_")] == []


def test_the_installed_program_trains(prefix, tmp_path):
    tiny = oracle.make_model(tmp_path / "model")
    data = oracle.write_records(tmp_path / "data.jsonl", [{"input_ids": list(range(1, 38))}])
    flags = [
        "--model",
        tiny,
        "--data",
        data,
        "--out",
        tmp_path / "run",
        "--seq-len",
        64,
        "--steps",
        2,
        "--cp",
        3,
    ]
    result = run("train", *flags, program=prefix / "bin/ringspan")
    assert result.returncode == 0, result.stderr
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2
