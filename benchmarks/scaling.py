"""How cost grows with rows, steps and ranks."""

import contextlib
import gc
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import tracemalloc

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.core.grid import RankGrid
from shardscope.core.layout import RunLayout
from shardscope.core.rows import RowSpec
from shardscope.core.statistics import DEFAULT
from shardscope.core.steps import GatheredStep
from shardscope.core.table import MEMBER_FIELDS, Table
from shardscope.exchange import algorithms, channel, interfaces
from shardscope.exchange.network import Network
from shardscope.exchange.rows import RunRowsBuilder
from shardscope.merge.merger import Merger
from shardscope_hooks import fields

FIELDS = fields.scalar_fields(moments=False)
ROWS_PER_LAYER = 6  # A Linear's output, weight and bias, and their gradients.


def on_ranks(size, function, *args, reporter=0):
    """One rank's result."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def rank(number, path):
        torch.set_num_threads(1)  # Makes torch's thread pool again, before two threads race to.
        dist.init_process_group(
            "gloo", store=dist.FileStore(path, size), rank=number, world_size=size
        )
        result = function(*args)
        dist.barrier()
        if number == reporter:
            results.put(result)

    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=rank, args=(n, f"{folder}/store")) for n in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    return results.get()


def tiny_layers(rows):
    """Its tensors are so small that all of the monitor's time is the host's."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(rows // ROWS_PER_LAYER)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)

    def step(monitor=None):
        start = time.process_time()
        model.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        if monitor is not None:
            monitor.step()
            monitor.flush()
        return time.process_time() - start

    return model, step


def host_time(rows, every=1):
    """Added seconds, and collectives, per step."""
    (model, step), (_, bare_step) = tiny_layers(rows), tiny_layers(rows)
    with (
        tempfile.TemporaryDirectory() as folder,
        shardscope.watch(model, logdir=folder, every=every) as monitor,
    ):
        network = monitor._threads.gatherer.network
        for _ in range(3):
            step(monitor)
        before = network.data.collectives + network.model.collectives
        own, bare = np.min([(step(monitor), bare_step()) for _ in range(20)], axis=0)
        return own - bare, (network.data.collectives + network.model.collectives - before) / 20


def memory(rows, steps, alerts=True):
    """Bytes that the monitor keeps in Python and numpy, after some of the steps, and their peak."""
    model, step = tiny_layers(rows)
    with tempfile.TemporaryDirectory() as folder:
        with shardscope.watch(warm := nn.Identity(), logdir=folder) as monitor:  # Loads the code.
            warm(torch.ones(1))
            monitor.step()
        step()
        tracemalloc.start()
        step()
        start, kept = tracemalloc.get_traced_memory()[0], []
        with shardscope.watch(model, logdir=folder, alerts=alerts) as monitor:
            for number in range(1, steps[-1] + 1):
                step(monitor)
                if number in steps:
                    gc.collect()
                    kept.append(tracemalloc.get_traced_memory()[0] - start)
    return kept, tracemalloc.get_traced_memory()[1] - start


def random_rows(*shape):
    table = Table.blank(FIELDS, *shape)
    for field in (fields.COUNT, fields.SUM, fields.SQUARES, fields.MAX, fields.NEGMIN):
        table[field] = np.random.default_rng(0).uniform(1, 2, shape)
    table[fields.PREFERENCE] = 0
    table[fields.IMBALANCE] = 1  # As for activations, which differ between replicas.
    empty = [
        Table.blank(others, *shape[:-1], 0) for others in (fields.vector_fields(), MEMBER_FIELDS)
    ]
    return algorithms.GroupTables((table, *empty), (np.arange(shape[-1]), *[np.arange(0)] * 2))


def exchange_times(sizes):
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("bench", dist.distributed_c10d._get_default_store())
    view = RankGrid(1, 1, size, 1, (tuple(range(size)),)).locate(rank)
    network, results = Network(store, view, 60, interfaces.choose()), []
    for rows in sizes:
        table = random_rows(rows)
        times = {algorithms.by_gather: [], algorithms.by_all_reduce: []}
        for _ in range(15):
            for algorithm, own in times.items():
                dist.barrier()
                start = time.thread_time(), time.perf_counter()
                algorithm(network, table, 0)
                own.append((time.thread_time() - start[0], time.perf_counter() - start[1]))
        results.append([np.median(own, axis=0) for own in times.values()])
    network.close()
    return results


def merge_time(tp, pp, rows):
    """Seconds for the logging rank to merge its gathered tables."""
    grid = RankGrid(tp, 1, 1, pp, tuple((rank,) for rank in range(tp * pp)))
    own, run_rows = rows // pp, RunRowsBuilder(grid)
    stages = [model_index // tp for model_index in range(tp * pp)]
    run_rows.add([[RowSpec("activation", f"{s}.{n}", s) for n in range(own)] for s in stages])
    merger = Merger(DEFAULT)
    tables, layout, times = random_rows(tp * pp, own), RunLayout(grid), []
    kinds = frozenset({"activation"})
    for step in range(9):
        start = time.process_time()
        shards = run_rows.align(tables)
        merger.merge(GatheredStep(step, kinds, 0.0, False, layout, run_rows.rows, shards, ()))
        times.append(time.process_time() - start)
    return statistics.median(times)


def publish_time(rows):
    """Seconds of the background threads on one rank: folding, alerts, encoding and writing."""
    model, step = tiny_layers(rows)
    marks = []
    with tempfile.TemporaryDirectory() as folder, shardscope.watch(model, logdir=folder) as monitor:
        for _ in range(20):
            step(monitor)
            marks.append(time.process_time() - time.thread_time())
    return float(np.median(np.diff(marks)))


def rules_time(rows):
    """Seconds that the alert rules add to the background threads' step. The two take turns."""
    times = {True: [], False: []}
    with contextlib.ExitStack() as stack:
        runs = {}
        for alerts in times:
            model, step = tiny_layers(rows)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            monitor = stack.enter_context(shardscope.watch(model, logdir=folder, alerts=alerts))
            runs[alerts] = step, monitor
        for _ in range(40):
            for alerts, (step, monitor) in runs.items():
                start = time.thread_time()
                times[alerts].append(step(monitor) - (time.thread_time() - start))
    return statistics.median(times[True]) - statistics.median(times[False])


def print_cost_of_rules(rows=10_000):
    seconds = on_ranks(1, rules_time, rows)
    kept = [on_ranks(1, memory, rows, [40], alerts)[0][0] for alerts in (True, False)]
    print(
        f"\nThe alert rules, for {rows:,} rows: {1e3 * seconds:.0f} ms a step, and"
        f" {(kept[0] - kept[1]) / 1e6:.1f} MB once their windows are full"
    )


def most_sent(table, dp):
    """The most bytes that a rank sends along the data axis, and whether it gathers."""
    gathers = (dp - 1) * table <= algorithms.GATHER_LIMIT
    family = channel.families_of(0, dp)[1]
    if gathers:
        return table * len(family.subtrees[0]), True
    size = len(family.members)
    ring = 2 * table * (size - 1) / size
    if size == dp:
        return ring, False
    # It is in two rings. Then it relays the maxima once to a sibling, and thrice to its children.
    maxima = table * (FIELDS.maxima.stop - FIELDS.maxima.start) / FIELDS.width
    return 2 * ring + 4 * maxima, False


def main():
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("shardscope").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:  # Compiles the kernel once, before any fork.
        shardscope.watch(nn.Identity(), logdir=folder).close()

    print("\nHost time and collectives per step, on the logging rank of two")
    for rows in (1_000, 10_000):
        seconds, collectives = on_ranks(2, host_time, rows)
        print(
            f"{rows:7,} rows: {1e3 * seconds:6.1f} ms, {1e6 * seconds / rows:.1f} us a row,"
            f" {collectives:g} collectives"
        )
    seconds, collectives = on_ranks(2, host_time, 10_000, 10**9)
    print(
        f"Unmeasured: {1e6 * seconds * ROWS_PER_LAYER / 10_000:.1f} us a module,"
        f" {collectives:g} collectives"
    )

    print("\nMemory for 10,000 rows, on two ranks")
    for name, rank in (("the logging rank", 0), ("the other", 1)):
        [kept], peak = on_ranks(2, memory, 10_000, [4], reporter=rank)
        print(f"{name}: {kept / 1e6:.1f} MB kept, {peak / 1e6:.1f} MB at the peak")
    kept, _ = on_ranks(1, memory, 60, [200, 1_000])
    print(
        f"Memory for 60 rows after 200 and 1,000 steps:"
        f" {kept[0] / 1e3:.0f} and {kept[1] / 1e3:.0f} kB"
    )

    print_cost_of_rules()

    print("\nExchange on the logging rank, gather against all-reduce, in ms")
    print(f"{'ranks':>6}{'rows':>8}{'kB gathered':>13}{'processor':>18}{'wall':>18}")
    for size in (2, 4, 8):
        sizes = (100, 1_000, 3_000, 10_000, 30_000)
        for rows, (one, other) in zip(sizes, on_ranks(size, exchange_times, sizes), strict=True):
            pairs = "".join(
                f"{f'{1e3 * a:.2f} / {1e3 * b:.2f}':>18}" for a, b in zip(one, other, strict=True)
            )
            print(f"{size:6}{rows:8,}{(size - 1) * rows * FIELDS.width * 8 // 1000:13,}{pairs}")

    rows, publishing = 10_000, on_ranks(1, publish_time, 10_000)
    print(f"\nComputed from measured parts, for a model of {rows:,} rows")
    for tp, pp, dp in ((2, 2, 2), (8, 4, 16), (8, 16, 128), (1, 1, 8), (1, 1, 512), (1, 1, 16384)):
        table = rows // pp * FIELDS.width * 8
        sent, gathers = most_sent(table, dp)
        collectives = (2 if gathers else 3) + 1 + (3 if tp * pp > 1 else 0)
        print(
            f"{tp * pp * dp:6,} ranks (tp={tp}, pp={pp}, dp={dp}):"
            f" {sent / 1e3:,.0f} kB sent by a rank,"
            f" {(tp * pp - 1) * table / 1e6:.1f} MB gathered, {collectives} collectives,"
            f" {1e3 * (merge_time(tp, pp, rows) + publishing):.0f} ms on the logging rank"
        )


if __name__ == "__main__":
    main()
