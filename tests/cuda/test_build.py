"""What nvcc made of our kernels, which `make test-cuda` reads without a GPU."""

import re
import subprocess
import sys

import pytest
from program import BUILD, REPOSITORY

ARCHITECTURES = {"hopper": ["sm_90a"], "portable": ["sm_100", "sm_80", "sm_90"]}
LIBRARY = BUILD / "libringspan_python.so"


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("type_", ["bf16", "f16"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_plain_kernels_spill_nothing_and_general_ones_little(family, direction, type_, size):
    report = (BUILD / f"ptxas/ringspan_{family}_{direction}_{type_}_{size}.txt").read_text()
    assert "serialized" not in report and "ignored" not in report
    kernels = re.findall(
        r"variant(\d)\w+' for '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", report, re.S
    )
    assert sorted(kernel[:2] for kernel in kernels) == [(v, a) for v in "01" for a in ARCHITECTURES[family]]
    for general, _, stack, registers in kernels:
        assert int(stack) <= 16 * int(general)
        assert family != "hopper" or registers == "168"  # with fewer, setmaxnreg would wait for ever


def test_the_packages_library_links_neither_cuda_nor_pytorch():
    needed = re.findall(
        r"NEEDED.*\[(?:lib)?([a-z+]+)", subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    )
    assert "c" in needed and set(needed) <= {"c", "m", "dl", "rt", "pthread", "gcc", "ld"}


def test_it_serves_cpus_and_says_why_not_a_gpu():
    script = """if True:
        import torch, ringspan
        from ringspan._backends import cuda
        x = torch.ones(9, 1, 8)
        print(ringspan.attention(x, x, x, ringspan.Plan(ringspan.Mask(9))).mean().item())
        print(cuda.missing_support(torch.device("cuda", 0)))
    """
    variables = {
        "RINGSPAN_LIBRARY": LIBRARY,
        "PYTHONPATH": REPOSITORY / "python",
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    mean, absence = subprocess.check_output(
        [sys.executable, "-c", script], env=variables, text=True
    ).splitlines()
    assert float(mean) == pytest.approx(1) and "no NVIDIA GPU can be used" in absence
