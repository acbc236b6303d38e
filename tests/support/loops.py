"""The smallest model, whose numbers can be told at a glance, and ways to train and read it."""

import torch
from torch import nn

from support.reference import read_scalars

OUTPUT = "activation.mean/(root)"


def unit():
    """With a weight of 1 and a learning rate of 0, an input of n gives an output of n, and a
    weight gradient of n.
    """
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model, torch.optim.SGD(model.parameters(), 0.0)


def forward(model, x):
    return model(torch.tensor([float(x)])).sum()


def take_step(model, optimizer, x=1.0, scale=1.0):
    optimizer.zero_grad()
    (forward(model, x) * scale).backward()
    optimizer.step()


def series(reports, tag):
    return [report.scalars().get(tag) for report in reports]


def means(logdir, tag=OUTPUT):
    """``{step: value}`` for every step on disk."""
    return {step: scalars.get(tag) for step, scalars in read_scalars(logdir).items()}
