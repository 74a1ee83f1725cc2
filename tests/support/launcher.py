"""Starts ranks as torchrun does, whose own store would listen on every interface."""

import contextlib
import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

PACKAGE = Path(__file__).resolve().parents[2] / "python"


def _run_as_python(arguments, env, cwd, outputs):
    gc.freeze()
    for descriptor, path in outputs.items():
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    torch.set_num_threads(1)
    assert "ringspan" not in sys.modules
    sys.path[:] = [env["PYTHONPATH"], *(path for path in sys.path if Path(path) != PACKAGE)]
    sys.argv[:] = arguments[arguments[0] in ("-c", "-m") :]
    if arguments[0] == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    else:
        (runpy.run_module if arguments[0] == "-m" else runpy.run_path)(str(sys.argv[0]), run_name="__main__")


class Forked:
    """Stands in for a Popen of Python. It is forked from the server of gloo_ranks.py, which has imported
    PyTorch already. That saves each rank several seconds."""

    def __init__(self, command, env, cwd, stdout, text, stderr=None):
        self.folder = tempfile.TemporaryDirectory()
        piped = [descriptor for descriptor, kind in ((1, stdout), (2, stderr)) if kind == subprocess.PIPE]
        self.outputs = {descriptor: Path(self.folder.name, str(descriptor)) for descriptor in piped}
        for path in self.outputs.values():
            path.touch()
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=_run_as_python, args=(command[1:], env, cwd, self.outputs))
        self.process.start()

    def communicate(self, timeout):
        self.process.join(timeout)
        self.returncode = self.process.exitcode
        assert self.returncode is not None, "the rank hangs"
        return [self.outputs[each].read_text() if each in self.outputs else None for each in (1, 2)]

    def kill(self):
        self.process.kill()
        self.process.join()
        self.folder.cleanup()


@contextlib.contextmanager
def started(ranks, *arguments, site=None, forked=False, **options):
    """The processes of `python ARGUMENTS`, on the package in `site`, or else on the checkout's."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    env = {name: value for name, value in os.environ.items() if name != "RINGSPAN_LIBRARY" or not site}
    env |= {"PYTHONPATH": str(site or PACKAGE), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(ranks)}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    options = {"cwd": site and site.parent, "stdout": subprocess.PIPE, "text": True} | options
    processes = [
        (Forked if forked else subprocess.Popen)(
            [sys.executable, *arguments], env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, **options
        )
        for rank in range(ranks)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":  # launcher.py --nproc-per-node N ARGUMENTS
    with started(int(sys.argv[2]), *sys.argv[3:], stdout=None) as everyone:
        sys.exit(any(process.wait() for process in everyone))
