"""A pytest plugin: a test with an argument `group` runs on gloo ranks. Parametrize it with their number.

The four processes outlive a test, since starting them takes longer than most tests do.
"""

import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
from program import BUILD

os.environ["RINGSPAN_LIBRARY"] = str(BUILD / "libringspan_python.so")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or PyTorch's threads spin while other tests need the cores

# Most are no prefix of the world, so that a rank in a group differs from its rank in the world.
MEMBERS = {1: [[2]], 2: [[1, 3]], 3: [[0, 2, 3]], 4: [[0, 1, 2, 3]], "two pairs": [[0, 2], [1, 3]]}

CONTEXT = multiprocessing.get_context("forkserver")
# The server imports these once for all ranks. ringspan is not among them, since some ranks take it from a
# wheel.
CONTEXT.set_forkserver_preload(
    [
        *("pytest", "peft", "torch._dynamo.testing", "torch._inductor.compile_fx"),
        *(
            f"torch.distributed.{name}"
            for name in ("fsdp", "pipelining", "tensor.experimental", "tensor.parallel")
        ),
        *(f"transformers.{name}" for name in ("trainer", "models.llama.modeling_llama")),
    ]
)

_processes, _pipes, _folder = [], [], None


def _serve(rank, store, pipe):
    import torch
    import torch.distributed as dist

    gc.freeze()
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4, timeout=patience)
    groups = {}
    for name, all_members in MEMBERS.items():
        for members in all_members:
            group = dist.new_group(members, timeout=patience)
            groups |= {name: group} if rank in members else {}
    while True:
        function, name, arguments = pipe.recv()
        try:
            if name in groups:
                torch.manual_seed(0)
                function(group=groups[name], **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"world rank {rank}: {traceback.format_exc()}")


def torchrun_variables():
    """For code on these ranks that goes by its environment."""
    import torch.distributed as dist

    ranks = dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "4")
    return ranks | sizes | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}


def _start():
    global _folder
    _folder = tempfile.TemporaryDirectory()
    for rank in range(4):
        ours, theirs = CONTEXT.Pipe()
        _processes.append(CONTEXT.Process(target=_serve, args=(rank, f"{_folder.name}/store", theirs)))
        _processes[-1].start()
        _pipes.append(ours)


def stop():
    for process in _processes:
        process.kill()
        process.join()
    _processes.clear()
    _pipes.clear()


def run(function, group, **arguments):
    """Returns what went wrong. After a failure the ranks may be out of step, so they are replaced."""
    if not _processes:
        _start()
    for pipe in _pipes:
        pipe.send((function, group, arguments))
    waiting, failures = list(_pipes), []
    while waiting and not failures:
        ready = multiprocessing.connection.wait(waiting, timeout=600)
        for pipe in ready:
            waiting.remove(pipe)
            try:
                failures += filter(None, [pipe.recv()])
            except EOFError:
                failures.append("a rank died")
        failures += [] if ready else ["the ranks hang"]
    if failures:
        stop()
    return failures


def pytest_collection_finish():
    """Each full collection would walk through all that PyTorch and transformers have defined."""
    gc.freeze()


def pytest_pyfunc_call(pyfuncitem):
    if "group" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    failures = run(pyfuncitem.obj, **arguments)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return True


def pytest_sessionfinish():
    stop()
