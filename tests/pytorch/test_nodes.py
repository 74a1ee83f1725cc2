"""Groups that span several nodes, and the sampler that gives replicas equal work."""

import socket
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
from models import assert_gradients, documents, gradients_of, packed
from problems import Problem, check
from test_composing import mesh_of
from torch.nn.parallel import DistributedDataParallel

import ringspan
from ringspan import Machine, Mask, Plan
from ringspan._distributed import nodes
from ringspan._distributed.group import GroupCommunicator
from ringspan._parallelism.batch_sampler import document_work

HOSTS = ["b", "a", "b", "b"]


def crossing_bytes(ranks, **plan):
    """Checks attention on a new group of these ranks, and returns the bytes that its ranks send to other
    hosts."""
    group, sent, start = dist.new_group(ranks), [0], GroupCommunicator.start

    def counting(self, transfers, tag):
        for transfer in transfers:
            if transfer.sending and HOSTS[ranks[transfer.peer]] != HOSTS[dist.get_rank()]:
                sent[0] += transfer.data.nbytes
        return start(self, transfers, tag)

    if dist.get_rank() in ranks:
        with (
            mock.patch.object(socket, "gethostname", lambda: HOSTS[dist.get_rank()]),
            mock.patch.object(GroupCommunicator, "start", counting),
        ):
            nodes.node_name.cache_clear()
            check(
                Problem.of([37 * len(ranks)], settings={"causal": False}, plan={"strategy": "relay", **plan}),
                group,
            )
        nodes.node_name.cache_clear()
    total = torch.tensor(sent)
    dist.all_reduce(total)
    return total.item()


@pytest.mark.parametrize("group", [4])
def test_nodes_are_found_in_the_first_call_unless_the_machine_names_them(group):
    shard = 37 * 2 * 32 * 4 * 3  # keys twice, and their gradients
    assert crossing_bytes([0, 1, 2, 3]) == 4 * shard
    assert crossing_bytes([1, 2, 3]) == 3 * shard
    assert crossing_bytes([0, 1, 2, 3], machine=Machine(None, flops=1e9)) == 4 * shard
    assert crossing_bytes([0, 1, 2, 3], machine=Machine(nodes=[5, -1, 5, 5])) == 4 * shard
    assert crossing_bytes([0, 1, 2, 3], machine=Machine()) == 6 * shard


def test_a_machine_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="nodes of 2 ranks, but the group has 1"):
        Plan(Mask(3), machine=Machine(nodes=[0, 1]))
    with pytest.raises(ValueError, match="ranks_per_node is -1"):
        Plan(Mask(3), machine=Machine(-1))


@pytest.mark.parametrize("group", [4])
def test_a_balanced_step_has_the_gradients_of_the_plain_samplers_documents(group):
    mesh, model = mesh_of("dp", "cp"), DistributedDataParallel(models.make())
    cp = ringspan.parallelize(model, mesh["cp"], "mean")
    dataset = documents(41, 3, 7, 29, 5, 2, 11, 33, 4, 9, 6, 8, 13, 3, 21, 5, 17)
    plain, sampler = (
        cp.sampler(dataset, seed=3),
        cp.batch_sampler([len(ids) for ids, _ in dataset], 2, 2, seed=3),
    )
    plain.set_epoch(1), sampler.set_epoch(1)
    everyone = [None] * 4
    dist.all_gather_object(everyone, (list(plain), list(sampler)))
    (plain_0, rows_0), (plain_1, rows_1) = everyone[::2]
    assert len(sampler) == len(rows_0) == 4 and everyone[0] == everyone[1]
    assert sorted(index for row in rows_0 + rows_1 for index in row) == list(range(17))
    step = plain_0[:4] + plain_1[:4]
    assert sorted(index for row in rows_0[:2] + rows_1[:2] for index in row) == sorted(step)

    batches = [packed([dataset[index] for index in row]) for row in list(sampler)[:2]]
    count, loss, reference = cp.count_targets(batches), 0, models.exact()
    for batch in batches:
        share = model(**cp.shard(**batch, num_items_in_batch=count)).loss
        share.backward()
        loss += cp.reduce(share).item()
    assert loss == pytest.approx(models.solve(reference, [dataset[index] for index in step]), rel=1e-5)
    assert_gradients(gradients_of(model.module), reference)


def test_micro_batches_have_equal_work_within_their_tokens():
    model = models.make()
    cp, generator = ringspan.parallelize(model, None, "sum"), torch.Generator().manual_seed(0)
    lengths = (torch.rand(1024, generator=generator) ** 4 * 3000).long().tolist()

    def spread(rows):
        work = [sum(document_work(model.config.hidden_size, [None], lengths[i]) for i in row) for row in rows]
        return max(work) * len(work) / sum(work)

    rows = list(cp.batch_sampler(lengths, 32, 8, shuffle=False))
    assert len(rows) == 32 and all(spread(rows[i : i + 8]) < 1.01 for i in range(0, 32, 8))
    assert spread([range(i, i + 32) for i in range(0, 256, 32)]) > 1.2
    most = max(sum(lengths[i] for i in row) for row in rows) - 1
    assert (
        max(
            sum(lengths[i] for i in row)
            for row in cp.batch_sampler(lengths, 32, 8, max_tokens=most, shuffle=False)
        )
        <= most
    )
    for arguments, options, message in (
        ((lengths, 32, 8), {"max_tokens": 4000}, "cannot be dealt evenly into 8 micro-batches of 4000"),
        (([5] * 9, 2, 2), {"max_tokens": 10}, "a step's 25 tokens"),
        (([5, 99], 1), {"max_tokens": 9}, "document 1 has 99 tokens"),
        (([5, 9], 1, 3), {}, "2 documents are too few"),
        (([5], 0), {}, "batch_size is 0"),
    ):
        with pytest.raises(ValueError, match=message):
            iter(cp.batch_sampler(*arguments, **options))


def test_a_documents_work_counts_the_pairs_of_its_masks():
    for window in (None, 1, 40, 500):
        assert document_work(0, [window], 101) == Mask(101, sliding_window=window).pairs
