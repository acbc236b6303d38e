"""A small model, and the eager run that every graphed run of it has to equal."""

import contextlib

import torch
from torch import nn

from support.reference import Reference

STEPS, WIDTH = 6, 8


def build(gpu=None):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *blocks, nn.Linear(WIDTH, 2))
    model.to("cpu" if gpu is None else gpu.where)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def batches(gpu=None, microbatches=1):
    """``[step - 1, microbatch]``"""
    generator = torch.Generator().manual_seed(1)
    data = torch.randn(STEPS, microbatches, 4, WIDTH, generator=generator)
    return data if gpu is None else data.to(gpu.where)


def loss_of(model, x):
    return model(x).square().mean()


def eager_steps(microbatches=1, *, inputs=False, state=(), clip=None):
    model, optimizer = build()
    expected = Reference(model, inputs=inputs)
    for batch in batches(None, microbatches):
        optimizer.zero_grad()
        for x in batch:
            loss_of(model, x).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        expected.step(optimizer, state)
    return expected.steps


@contextlib.contextmanager
def side_stream():
    """Where torch wants a graph's work to be warmed up."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph
