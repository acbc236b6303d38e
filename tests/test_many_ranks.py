"""The tree of groups and the rendezvous, whose cost must not grow with the ranks."""

import contextlib
import os
import random
import signal
import socket
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import many_ranks
import shardscope
import simulated_job
from shardscope.core import records
from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence, WeightEvidence
from shardscope.exchange import algorithms, channel, interfaces, private, rows
from shardscope.exchange.channel import Channel, Connection
from shardscope.layout.finder import CandidateLayout, LayoutFinder, Undecided
from shardscope.startup import build, rendezvous
from shardscope.startup.rendezvous import Rendezvous
from support.loops import means, take_step, unit


@pytest.mark.parametrize("size", [1, 2, 8, 9, 22, 1000])
def test_the_families_form_one_tree(size):
    families = [channel.families_of(member, size) for member in range(size)]
    children = [child for _, below in families if below for child in below.members[1:]]
    assert sorted(children) == list(range(1, size))
    for member, (above, _) in enumerate(families[1:], start=1):
        assert above == families[above.parent][1] and member in above.members
        assert len(above.members) <= (size if size <= 8 else 5)


def test_a_packed_grid_is_short_and_whole():
    regular = np.arange(2**17).reshape(16, -1, 8).transpose(0, 2, 1).reshape(128, -1)
    shuffled = np.random.default_rng(0).permutation(regular.ravel()).reshape(regular.shape)
    grids = [
        RankGrid(8, 2, 512, 16, tuple(map(tuple, order.tolist()))) for order in (regular, shuffled)
    ]
    messages = [records.encode(grid, RankGrid) for grid in grids]
    assert records.decode_all(messages, RankGrid) == grids
    assert len(messages[0]) < 400


def use_a_deep_tree():
    channel.MAX_FLAT, channel.CHILDREN = 1, 2


def collectives(root):
    use_a_deep_tree()
    rank, size = dist.get_rank(), dist.get_world_size()
    connection = Connection(interfaces.choose(), 60, lambda waited: None)
    channel = Channel(private.store_connections()[0], rank, size, root, connection)
    array, message = np.array([rank, -rank]), b"x" * (rank % 3)
    gathered = channel.gather(array)
    results = [
        channel.maximum(array).tolist(),
        channel.total(array).tolist(),
        channel.broadcast(array).tolist(),
        channel.merge_bytes(
            bytes([rank]) * (rank % 3), lambda parts: bytes(sorted({*b"".join(parts)}))
        ),
        None if gathered is None else gathered[:, 0].tolist(),
        channel.gather_bytes(message),
    ]
    dist.barrier()
    return results


@pytest.mark.parametrize("root", [0, 3])
def test_collectives_through_a_tree_give_what_one_group_would(ranks, root):
    for rank, outcome in enumerate(ranks(10, collectives, root)):
        on_root = [list(range(10)), [b"x" * (n % 3) for n in range(10)]]
        on_all = [[9, 0], [45, -45], [root, -root], bytes([1, 2, 4, 5, 7, 8])]
        assert outcome.value == on_all + (on_root if rank == root else [None, None])


def train_on_a_tree(logdir, limit, dying):
    use_a_deep_tree()
    algorithms.GATHER_LIMIT = limit
    rank, model = dist.get_rank(), nn.ModuleDict({"all": nn.Identity(), "late": nn.Identity()})
    with shardscope.watch(model, logdir=logdir, group=shardscope.ProcessGroup()) as monitor:
        for step in (1, 2, 3):
            if step == 3 and rank == dying:
                os.kill(os.getpid(), signal.SIGKILL)
            model["all"](torch.tensor([float(rank + step)]))
            if step == 2 and rank == 7:
                model["late"](torch.tensor([float("nan")]))
            monitor.step()
            monitor.flush()
            if step == 2:
                dist.barrier()


@pytest.mark.parametrize(("limit", "dying"), [(0, None), (2**30, None), (0, 1), (0, 8)])
def test_a_tree_gives_exact_rows_names_a_rank_and_survives_a_death(ranks, tmp_path, limit, dying):
    outcomes = ranks.outcomes(9, train_on_a_tree, tmp_path, limit, dying)
    assert [o.status for o in outcomes] == [-9 if rank == dying else 0 for rank in range(9)]
    steps = (1, 2, 3) if dying is None else (1, 2)
    assert means(tmp_path, "activation.mean/all") == {step: 4 + step for step in steps}
    assert [(a.name, a.ranks) for a in shardscope.load(tmp_path).alerts] == [("late", (7,))]


def train_on_batches_of_their_own(logdir):
    """Returns how many descriptions of rows this rank has parsed."""
    use_a_deep_tree()
    counts, decode = [], rows._decode
    rows._decode = lambda message: counts.append(len(decode(message))) or decode(message)
    rank, model = dist.get_rank(), nn.ModuleList(nn.Identity() for _ in range(20))
    options = {"group": shardscope.ProcessGroup(), "kinds": "activation"}
    with shardscope.watch(model, logdir=logdir, **options) as monitor:
        for module in [*model[:10], model[10 + rank]]:
            module(torch.full((1 + rank,), float(rank)))
        monitor.step()
    return sum(counts)


def test_replicas_with_different_rows_do_not_each_parse_all_lists(ranks, tmp_path):
    parsed = [outcome.value for outcome in ranks(10, train_on_batches_of_their_own, tmp_path)]
    assert min(parsed) == 20 and max(parsed) < 4 * 20
    run = shardscope.load(tmp_path, stats="count")
    counts = {row.name: count for row, count in zip(run.rows, run.values["count"][0], strict=True)}
    assert counts == {str(n): 55 if n < 10 else n - 9 for n in range(20)}


def test_thousands_of_ranks_with_weights_of_their_own_are_not_all_compared(monkeypatch):
    def evidence(rank):
        tensor = Fingerprint(4, 1.0 + rank, 0.5, True)
        return RankEvidence(
            {"0/w": WeightEvidence(tensor, tensor)}, [ChunkEvidence("w", (tensor,))], []
        )

    comparisons, is_near = [], Fingerprint.is_near
    monkeypatch.setattr(Fingerprint, "is_near", lambda *two: comparisons.append(1) or is_near(*two))
    all_ranks = range(4096)
    flat = CandidateLayout(
        RankGrid(1, 1, 4096, 1, (tuple(all_ranks),)), dict.fromkeys(all_ranks, (0,))
    )
    finder = LayoutFinder({rank: evidence(rank) for rank in all_ranks}, None, flat, (), False)
    with pytest.raises(Undecided, match="all hold different weights, such as w"):
        finder.find()
    assert len(comparisons) < 10 * 4096


def launch(tp, dp):
    dist.destroy_process_group()
    return many_ranks.launch(tp, dp)


def test_a_rank_adds_few_sockets_even_when_it_regroups(ranks):
    result = ranks(1, launch, 9, 2)[0].value
    assert str(result.layout) == "18 ranks as tp=9 x dp=2" and 10 < max(result.sockets) <= 32


def simulate(layouts):
    dist.destroy_process_group()
    results = [simulated_job.Job(*layout).run(layers=2) for layout in layouts]
    counts = [result.run.series("activation.count/(root)")[1][0] for result in results]
    traffic = [sum(result.store.bytes.values()) for result in results]
    return [str(result.run.layout) for result in results], counts, traffic


@pytest.mark.parametrize("model_axes", [(1, 1), (2, 2)])
def test_the_traffic_of_the_store_is_linear_in_the_ranks(ranks, model_axes):
    tp, pp = model_axes
    [outcome] = ranks(1, simulate, [(tp, pp, size // tp // pp) for size in (48, 192)])
    layouts, counts, traffic = outcome.value
    assert layouts[1] == "192 ranks as " + ("dp=192" if tp == 1 else "tp=2 x dp=48 x pp=2")
    assert counts == [4 * 48 // tp // pp, 4 * 192 // tp // pp] and traffic[1] < 4.4 * traffic[0]


@contextlib.contextmanager
def on_a_tcp_store():
    """The tests' usual store is a file, on which nobody blocks."""
    rank, size, port = dist.get_rank(), dist.get_world_size(), [0]
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = [listener.getsockname()[1]]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    hosting = {"is_master": True, "master_listen_fd": listener.detach()} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port[0], size, **hosting)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    yield
    dist.barrier()


def propose_much():
    with on_a_tcp_store():
        rank = dist.get_rank()
        # No compression gets these under the 8 MiB that a TCPStore takes.
        texts = [random.Random(seed).randbytes(8 << 20).hex() for seed in (0, 1)]
        meeting = Rendezvous(rank, range(2), 200)
        reply = meeting.negotiate(
            lambda: texts[rank], lambda sent: {0: sent[1], 1: sent[0]}, records.Shared[str], str
        )
        meeting.finish()
        assert reply == texts[1 - rank]


def test_proposals_and_replies_may_be_larger_than_a_store_takes(ranks):
    ranks(2, propose_much)


def wait_in_vain(logdir, waiting, how):
    with on_a_tcp_store():
        model, optimizer = unit()
        if dist.get_rank() == waiting and how == "times out":
            with pytest.raises(TimeoutError, match=f"rank {1 - waiting} did not join"):
                shardscope.watch(model, optimizer, logdir=logdir, timeout=0.3)
        elif dist.get_rank() == waiting:
            threading.Thread(target=interrupt_the_wait).start()
            with pytest.raises(KeyboardInterrupt):
                shardscope.watch(model, optimizer, logdir=logdir)
        dist.barrier()
        with shardscope.watch(model, optimizer, logdir=logdir, timeout=100):
            take_step(model, optimizer)


def interrupt_the_wait():
    while not any("rendezvous" in thread.name for thread in threading.enumerate()):
        time.sleep(0.05)
    time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("waiting", [0, 1])
@pytest.mark.parametrize("how", ["times out", "is interrupted"])
def test_a_blocking_wait_can_end_and_leaves_the_store_usable(ranks, tmp_path, waiting, how):
    ranks(2, wait_in_vain, tmp_path, waiting, how, limit=120)
    assert means(tmp_path) == {1: 1}


def call_again(logdir):
    """Rank 1 is interrupted and comes back, all before rank 2 calls ``watch``."""
    with on_a_tcp_store():
        rank, store = dist.get_rank(), private.store_connections()[0]
        model, optimizer = unit()
        if rank == 1:
            threading.Thread(target=interrupt_the_wait).start()
            with pytest.raises(KeyboardInterrupt):
                shardscope.watch(model, optimizer, logdir=logdir)
            threading.Timer(1, store.set, ["is back", ""]).start()
        if rank == 2:
            store.wait(["is back"])
        with shardscope.watch(model, optimizer, logdir=logdir, timeout=100):
            take_step(model, optimizer)


def test_a_rank_may_call_watch_again_while_the_others_still_wait(ranks, tmp_path):
    ranks(3, call_again, tmp_path, limit=120)
    assert means(tmp_path) == {1: 1}


def die_while_connecting(logdir):
    def connect(*args):
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionError("the peer is gone")

    build.Network, rendezvous._GRACE = connect, 0.5
    with pytest.raises(ConnectionError, match="did not answer at all") as raised:
        shardscope.watch(*unit(), logdir=logdir)
    return str(raised.value)


def test_a_rank_that_dies_while_the_groups_connect_is_named(ranks, tmp_path):
    survivor = ranks.outcomes(3, die_while_connecting, tmp_path)[0]
    assert "2 did not answer at all, and may have died" in survivor.value
