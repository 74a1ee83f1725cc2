"""The host-file example on two hosts, which are network namespaces joined by a virtual cable."""

import json
import os
import subprocess
import time

import oracle
import pytest
from conftest import Training
from program import PROGRAM, REPOSITORY, as_words, only_in_full

ADDRESSES = ["192.0.2.1", "192.0.2.2"]
NAMESPACES = [f"ringspan-{os.getpid()}-{address}" for address in ADDRESSES]

# In place of ssh. With a name of its own, a host is another machine to MPI.
AGENT = f"""#!/bin/sh
host=$1
shift
exec ip netns exec ringspan-{os.getpid()}-$host unshare --uts sh -c "hostname other; $*"
"""


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def hosts(tmp_path):
    try:
        ip("netns", "add", NAMESPACES[0])
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")
    try:
        ip("netns", "add", NAMESPACES[1])
        ip(
            "-n",
            NAMESPACES[0],
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            NAMESPACES[1],
        )
        for namespace, address in zip(NAMESPACES, ADDRESSES, strict=True):
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", namespace, "link", "set", link, "up")
        text = (REPOSITORY / "examples/cluster/hosts").read_text()
        (tmp_path / "hosts").write_text(text.replace("node1", ADDRESSES[0]).replace("node2", ADDRESSES[1]))
        (tmp_path / "agent").write_text(AGENT)
        (tmp_path / "agent").chmod(0o755)
        yield tmp_path / "hosts"
    finally:
        for namespace in NAMESPACES:
            subprocess.run(["ip", "netns", "delete", namespace], check=False)


def start_job(hosts, flags):
    settings = {"plm_rsh_agent": hosts.with_name("agent"), "pml": "ob1", "btl": "self,tcp"}
    env = os.environ | {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}
    env |= {"RINGSPAN": str(PROGRAM), "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    script = REPOSITORY / "examples/cluster/mpirun.sh"
    command = ["ip", "netns", "exec", NAMESPACES[0], script, hosts, *as_words(flags)]
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def test_two_hosts_over_tcp_stop_on_sigterm_and_resume_to_the_bits_of_threads(train, tiny, hosts, tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", oracle.random_records(90, 7, 33, 1, 64, 51))
    flags = {"seq_len": 100, "global_batch_size": 3, "lr": 1e-2}
    paths = {"model": tiny, "data": data, "out": tmp_path / "run"}
    job = start_job(hosts, paths | flags | {"steps": 10**6})
    while (line := job.stderr.readline()) and "tokens/s" not in line:
        pass
    job.terminate()
    assert "go on with --resume" in job.communicate(timeout=60)[1] and job.returncode == 1

    flags["steps"] = len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) + 2
    job = start_job(hosts, paths | flags)
    said = job.communicate(timeout=60)[1]
    assert "2 replicas of 2 ranks" in said, said
    far = Training(subprocess.CompletedProcess(job.args, job.returncode, "", said), tmp_path / "run")
    near = train(tiny, data, dp=2, cp=2, **flags)
    assert (far.untimed, far.weights) == (near.untimed, near.weights)
    (cable,) = json.loads(ip("-n", NAMESPACES[1], "-json", "-statistics", "link", "show", "cable"))
    assert cable["stats64"]["tx"]["bytes"] > 4 * len(near.weights)


def processes_on_hosts():
    return [process for namespace in NAMESPACES for process in ip("netns", "pids", namespace).split()]


def ranks_left():
    listing = subprocess.run(["ps", "-o", "comm=", *processes_on_hosts()], capture_output=True, text=True)
    return listing.stdout.split().count("ringspan")


@only_in_full
def test_a_cut_cable_ends_the_ranks_on_both_sides(tiny, hosts, tmp_path):
    """mpirun itself waits for the other host until TCP gives up."""
    data = oracle.write_records(tmp_path / "data.jsonl", oracle.random_records(90, 7))
    flags = {"model": tiny, "data": data, "out": tmp_path / "run", "seq_len": 100, "steps": 10**6}
    job = start_job(hosts, flags | {"timeout": 5})
    while (line := job.stderr.readline()) and "tokens/s" not in line:
        pass
    try:
        assert ranks_left() == 4
        ip("-n", NAMESPACES[1], "link", "set", "cable", "down")
        while (line := job.stderr.readline()) and "no sign of life" not in line:
            pass
        assert "rank 3 has given no sign of life" in line
        deadline = time.monotonic() + 60
        while ranks_left():
            assert time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        subprocess.run(["kill", "-KILL", *processes_on_hosts()], check=False)
