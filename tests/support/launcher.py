"""Starts ranks as torchrun does, whose own store would listen on every interface."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

PACKAGE = Path(__file__).resolve().parents[2] / "python"


@contextlib.contextmanager
def started(ranks, *arguments, site=None, **options):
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
        subprocess.Popen(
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
