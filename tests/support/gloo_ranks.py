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
from program import BUILD, FULL

os.environ["RINGSPAN_LIBRARY"] = str(BUILD / "libringspan_python.so")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or PyTorch's threads spin while other tests need the cores

# PyTorch and transformers define so many objects that walking through them slows the tests down.
# So the garbage collector runs less often, and later skips everything that was imported.
gc.set_threshold(100_000)

# Most are no prefix of the world, so that a rank in a group differs from its rank in the world.
MEMBERS = {1: [[3]], 2: [[1, 3]], 3: [[0, 2, 3]], 4: [[0, 1, 2, 3]], "two pairs": [[0, 2], [1, 3]]}

CONTEXT = multiprocessing.get_context("forkserver")
# ringspan is not loaded here, since launcher.py forks ranks from this server that take it from a wheel.
CONTEXT.set_forkserver_preload(
    [
        "gloo_ranks",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.experimental",
        "cffi.cparser",
    ]
)

_processes, _pipes, _folder = [], [], None


def _serve(rank, store, pipe):
    import torch
    import torch.distributed as dist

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


def _start(context):
    global _folder
    _folder = tempfile.TemporaryDirectory()
    for rank in range(4):
        ours, theirs = context.Pipe()
        _processes.append(context.Process(target=_serve, args=(rank, f"{_folder.name}/store", theirs)))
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
        _start(CONTEXT)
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


@pytest.fixture(scope="session", autouse=True)
def forked_ranks(request):
    """Ranks that are forked before the first test have all imports done. That is safe only while this process
    has started no OpenMP threads and no GPU, so the runs that may have done so use the server instead."""
    gc.freeze()
    may_fork = not FULL and "RINGSPAN_TEST_DEVICE" not in os.environ
    if may_fork and any("group" in item.fixturenames for item in request.session.items):
        _start(multiprocessing.get_context("fork"))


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
