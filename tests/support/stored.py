"""Write small runs whose numbers can be told at a glance, and read them back."""

import base64
import pathlib

import numpy as np
import torch
from torch import nn

import shardscope
from shardscope.alerts import rules
from shardscope.alerts.replay import replay
from shardscope.plugin.routes import Routes
from shardscope.plugin.runs import Runs
from shardscope.storage.reader import Store

DATA = pathlib.Path(__file__).parent.parent / "data"
TAG = "activation.mean/0"


class Job:
    """At each step, every module gives that step's value, and its square as a gradient."""

    def __init__(self, logdir, names=("0",), **options):
        self.model = nn.ModuleDict({name: nn.Identity() for name in names})
        self.reports = []
        options = {"on_report": self.reports.append, "strict": True, **options}
        self.monitor = shardscope.watch(self.model, logdir=logdir, **options)

    def train(self, values):
        for value in values:
            for module in self.model.values():
                x = torch.tensor([value - 1.0, value + 1.0], requires_grad=True)
                module(x).backward(x.detach().square())
            self.monitor.step()
            self.monitor.flush()


def write_run(logdir, values, names=("0",), **options):
    job = Job(logdir, names, **options)
    with job.monitor:
        job.train(values)
    return job.reports


def series(logdir, **options):
    steps, values = shardscope.load(logdir, **options).series(TAG)
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


def counting(first, last):
    """What ``series`` gives if each step's value is its number."""
    return {step: step for step in range(first, last + 1)}


def checked(logdir, **alerts):
    """The alerts that ``shardscope check`` finds."""
    return replay(Store.open(logdir), rules.parse(alerts))


def event_file(logdir):
    [file] = pathlib.Path(logdir).glob("*.shardscope")
    return file


def ask_tab(logdir, route, **query):
    """What the tab's server answers, by default of the activations' rms."""
    query = {"run": ".", "kind": "activation", "stat": "rms", "columns": 50, **query}
    routes = Routes(Runs(str(logdir), ""))
    return getattr(routes, route)({key: str(value) for key, value in query.items()})


def cells(answer, key):
    """One of a heatmap's arrays, as ``[line, column]``."""
    return np.frombuffer(base64.b64decode(answer[key])).reshape(len(answer["lines"]), -1)


def tab_lines(logdir, **query):
    return [line["name"] for line in ask_tab(logdir, "heatmap", **query)["lines"]]
