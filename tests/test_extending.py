"""An accumulator, a rule and a sink each take one place, as the development page says."""

import pytest
import torch
import torch.distributed as dist

import shardscope
from shardscope.alerts import rules
from shardscope.core.statistics import STATISTICS, Statistic
from shardscope.exchange import algorithms
from shardscope.sinks.base import Sink
from shardscope.startup import build
from shardscope_hooks import fields
from support import models
from support.loops import take_step, unit
from support.reference import Reference, read_scalars


def with_new_accumulators(logdir, gather_limit):
    algorithms.GATHER_LIMIT = gather_limit
    total = fields.declare("abs_sum", power=1, measure=lambda x: x.double().abs().sum())
    peak = fields.declare(
        "top_square", fields.Reduction.MAX, power=2, measure=lambda x: x.square().max()
    )
    STATISTICS["l1"] = Statistic(lambda row: row[total])
    STATISTICS["top_square"] = Statistic(lambda row: row[peak])

    tp, dp = models.groups(2)
    net = models.Net(models.Split(tp))
    model = torch.nn.parallel.DistributedDataParallel(net, process_group=dp)
    optimizer, stats = torch.optim.SGD(net.parameters(), 0.0), ["l1", "top_square", "std"]
    with shardscope.watch(model, optimizer, logdir=logdir, stats=stats, grad_scale=8, strict=True):
        (8 * net.loss(model(models.batch(1, dist.get_rank() // 2)))).backward()
        optimizer.step()


@pytest.mark.parametrize("gather_limit", [0, 1 << 30])
def test_a_declared_accumulator_is_measured_unscaled_and_merged(ranks, tmp_path, gather_limit):
    ranks(4, with_new_accumulators, tmp_path, gather_limit)
    net = models.Net(models.Split())
    expected = Reference(net)
    for replica in range(2):
        (net.loss(net(models.batch(1, replica))) / 2).backward()
    expected.step(torch.optim.SGD(net.parameters(), 0.0))
    logged = read_scalars(tmp_path)[1]
    for (kind, name), x in expected.steps[1].items():
        assert logged[f"{kind}.l1/{name}"] == pytest.approx(float(x.abs().sum()), rel=1e-4)
        assert logged[f"{kind}.top_square/{name}"] == pytest.approx(
            float(x.square().max()), rel=1e-4
        )


def test_a_listed_rule_is_on_by_default_and_takes_thresholds(watch, reports, monkeypatch):
    class Late:
        def __init__(self, after=1):
            self.after = after

        def check(self, context):
            step = context.step.number
            return [shardscope.Alert(step, "late", "", "", (), "late")] * (step > self.after)

    monkeypatch.setitem(rules.BUILT_IN, "late", Late)
    for alerts in (True, {"late": {"after": 0}}, {"late": False}):
        model, optimizer = unit()
        with watch(model, optimizer, alerts=alerts):
            take_step(model, optimizer)
            take_step(model, optimizer)
    assert [len(report.alerts) for report in reports] == [0, 1, 1, 1, 0, 0]


def test_a_listed_sink_gets_every_report_and_cannot_harm_the_others(watch, reports, monkeypatch):
    events, usual = [], build._sinks

    class Failing(Sink):
        def write(self, report):
            events.append(report.step)
            raise ArithmeticError

        def close(self):
            events.append("closed")

    monkeypatch.setattr(build, "_sinks", lambda *args: [Failing(), *usual(*args)])
    model, optimizer = unit()
    with watch(model, optimizer, strict=False):
        take_step(model, optimizer)
        take_step(model, optimizer)
    assert events == [1, 2, "closed"] and len(reports) == 2
