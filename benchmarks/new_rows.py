"""A step with 200,000 rows, of which 1% are new, against one whose rows are all known."""

import argparse
import logging
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from scaling import on_ranks

LAYERS, ROUNDS = 61, 8
CASES = {
    "One rank": (1, None),
    "tp2, with placements declared": (2, {"*": "sharded"}),
    "tp2, with placements to be found": (2, None),
}


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.shard = nn.Parameter(torch.rand(2))
        self.all = [nn.Identity() for _ in range(count)]
        parts = np.array_split(np.arange(count), LAYERS)
        self.layers = nn.ModuleList(nn.ModuleList(self.all[n] for n in part) for part in parts)

    def forward(self, awake):
        return torch.stack([self.all[number](self.shard * 1) for number in awake])


def step_times(rows, placements, folder):
    """The median processor times of the training thread and of all others: steady, and growing."""
    torch.manual_seed(dist.get_rank())
    # An expert has a row for its output and one for its gradient, once it has had a token.
    count, waking = rows // 2, rows // 200
    model = Experts(count + ROUNDS * waking // 2)
    order = np.random.default_rng(0).permutation(len(model.all))

    def step(awake):
        start, start_of_all = time.thread_time(), time.process_time()
        model(np.sort(order[:awake])).square().sum().backward()
        monitor.step()
        monitor.flush()
        training = time.thread_time() - start
        return training, time.process_time() - start_of_all - training

    growing, steady = [], []
    group = shardscope.ProcessGroup(tp_degree=dist.get_world_size())
    with shardscope.watch(model, logdir=folder, group=group, placements=placements) as monitor:
        awake = count - ROUNDS * waking // 2
        step(awake)
        step(awake)
        for _ in range(ROUNDS):
            awake += waking
            growing.append(step(awake))
            steady.append(step(awake))
    return np.median(steady, axis=0), np.median(growing, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    logging.getLogger("shardscope").setLevel(logging.ERROR)
    print(f"\n{rows:,} rows on the logging rank, the median of {ROUNDS} steps")
    for case, (ranks, placements) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            steady, growing = on_ranks(ranks, step_times, rows, placements, folder)
        print(f"{case:40}{'steady':>10}{'1% new':>10}")
        names = ("The training thread, with the model", "The background threads")
        for name, one, other in zip(names, steady, growing, strict=True):
            print(f"  {name:38}{one:8.2f} s{other:8.2f} s{other / one:8.2f} x")


if __name__ == "__main__":
    main()
