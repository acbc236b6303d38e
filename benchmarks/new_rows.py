"""A step with 200,000 rows, of which 1% are new, against one whose rows are all known."""

import argparse
import logging
import tempfile
import time

import numpy as np
import torch
from torch import nn

import shardscope

LAYERS, ROUNDS = 61, 8


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.all = [nn.Identity() for _ in range(count)]
        parts = np.array_split(np.arange(count), LAYERS)
        self.layers = nn.ModuleList(nn.ModuleList(self.all[n] for n in part) for part in parts)

    def forward(self, x, awake):
        return torch.stack([self.all[number](x * 1) for number in awake]).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    torch.set_num_threads(1)
    logging.getLogger("shardscope").setLevel(logging.ERROR)
    # An expert has a row for its output and one for its gradient, once it has had a token.
    count, waking = rows // 2, rows // 200
    model = Experts(count + ROUNDS * waking // 2)
    order = np.random.default_rng(0).permutation(len(model.all))

    def step(awake):
        """The processor time of the training thread, and that of all others."""
        start, start_of_all = time.thread_time(), time.process_time()
        model(torch.ones(2, requires_grad=True), np.sort(order[:awake])).backward()
        monitor.step()
        monitor.flush()
        training = time.thread_time() - start
        return training, time.process_time() - start_of_all - training

    growing, steady = [], []
    with tempfile.TemporaryDirectory() as folder, shardscope.watch(model, logdir=folder) as monitor:
        awake = count - ROUNDS * waking // 2
        step(awake)
        step(awake)
        for _ in range(ROUNDS):
            awake += waking
            growing.append(step(awake))
            steady.append(step(awake))

    print(f"\n{rows:,} rows, the median of {ROUNDS} steps{'steady':>12}{'1% new':>10}")
    names = ("The training thread, with the model", "The background threads")
    for name, one, other in zip(names, np.median(steady, 0), np.median(growing, 0), strict=True):
        print(f"{name:40}{one:8.2f} s{other:8.2f} s{other / one:8.2f} x")


if __name__ == "__main__":
    main()
