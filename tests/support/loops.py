"""The smallest model, whose numbers can be told at a glance, and ways to train and read it."""

import math
import random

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


CLEARINGS = {
    "to none": lambda model: model.zero_grad(),
    "to zero": lambda model: model.zero_grad(set_to_none=False),
    "through data": lambda model: [p.grad.data.zero_() for p in _with_gradients(model)],
    "times zero": lambda model: [p.grad.mul_(0) for p in _with_gradients(model)],
    "new zeros": lambda model: [
        setattr(p, "grad", torch.zeros_like(p.grad)) for p in _with_gradients(model)
    ],
}


def _with_gradients(model):
    return [p for p in model.parameters() if p.grad is not None]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6))


def divide_gradients(model, divisor, how="in place"):
    for p in _with_gradients(model):
        if how == "replaced":
            p.grad = p.grad / divisor
        else:
            (p.grad.data if how == "through data" else p.grad).div_(divisor)


HABITS = ["plain", "dropped", "masked", "set aside", "rolled back"]


class RandomStep:
    """One step's backward passes, and all that loops do with their gradients in between.

    The plan follows from the seed, and each rank has its own data. ``counted`` has the inputs of
    the passes that the update comes from.
    """

    def __init__(self, seed, rank=0, habits=HABITS, scale=1.0):
        self.draw, self.habits, self.scale = random.Random(seed), habits, scale
        self.generator = torch.Generator().manual_seed(1000 * seed + rank)
        self.counted, self.plan = [], []

    def backward(self, model, weight=1.0):
        x = torch.randn(4, 8, generator=self.generator)
        (model(x).square().mean() * weight * self.scale).backward()
        return x

    def run(self, model):
        draw, set_aside = self.draw, []
        self.plan = draw.choices(self.habits, k=draw.randint(0, 3))
        for habit in self.plan:
            if habit == "rolled back":
                self.counted.append(self.backward(model))
                saved = [p.grad.clone() for p in model.parameters()]
                for _ in range(draw.choice([1, 1, 6])):
                    self.backward(model, weight=draw.choice([1.0, 1.0, 1e-3, math.nan]))
                for p, gradient in zip(model.parameters(), saved, strict=True):
                    p.grad.data.copy_(gradient)
                continue
            self.counted.append(self.backward(model, weight=0.0 if habit == "masked" else 1.0))
            if habit == "set aside":
                set_aside.append(([p.grad.clone() for p in model.parameters()], self.counted))
            if habit in ("dropped", "set aside"):
                CLEARINGS[draw.choice(sorted(CLEARINGS))](model)
                self.counted = []
        self.counted.append(self.backward(model))
        for gradients, inputs in set_aside:
            share, is_in_place = draw.choice([1.0, 0.5]), draw.random() < 0.5
            for p, gradient in zip(model.parameters(), gradients, strict=True):
                p.grad = p.grad.add_(share * gradient) if is_in_place else p.grad + share * gradient
            self.counted += inputs
