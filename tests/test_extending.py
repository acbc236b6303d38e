"""Each kind of addition takes one place, as the development page says."""

import pytest
import torch
import torch.distributed as dist

import shardscope
from shardscope.alerts import rules
from shardscope.capture import session
from shardscope.capture.context import Extension, RuleEvidence
from shardscope.capture.modes.eager import EagerMode
from shardscope.core.statistics import STATISTICS, Statistic
from shardscope.exchange import algorithms
from shardscope.sinks.base import Sink
from shardscope.startup import build
from shardscope_hooks import fields
from support import models
from support.loops import OUTPUT, forward, take_step, unit
from support.manual import run_block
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


def documented(name):
    """Run the development page's example of an extension, and list that."""
    session.EXTENSIONS.append(run_block(f"class {name}")[name])


@pytest.fixture
def extensions(monkeypatch):
    monkeypatch.setattr(session, "EXTENSIONS", list(session.EXTENSIONS))
    monkeypatch.setattr(fields, "DECLARED", list(fields.DECLARED))
    return session.EXTENSIONS


def with_a_new_kind(logdir):
    documented("WeightSigns")
    tp, dp = models.groups(2)
    net = models.Net(models.Split(tp))
    model = torch.nn.parallel.DistributedDataParallel(net, process_group=dp)
    optimizer = torch.optim.SGD(net.parameters(), 0.0)
    options = {"kinds": ["activation", "weight_sign"], "every": {"weight_sign": 3}, "strict": True}
    with shardscope.watch(model, optimizer, logdir=logdir, **options):
        for step in (1, 2, 3):
            net.loss(model(models.batch(step, dist.get_rank() // 2))).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_a_listed_kind_is_accepted_scheduled_merged_and_stored(ranks, tmp_path):
    ranks(4, with_a_new_kind, tmp_path)
    run = shardscope.load(tmp_path, kinds="weight_sign")
    for name, weight in models.Net(models.Split()).named_parameters():
        steps, norms = run.series(f"weight_sign.norm/{name}")
        assert steps.tolist() == [1, 3]
        assert norms == pytest.approx(float(weight.detach().sign().norm()))


@pytest.mark.parametrize("is_on", [True, False])
def test_listed_evidence_is_taken_only_for_a_rule_that_is_on(watch, extensions, monkeypatch, is_on):
    documented("WeightDecay")
    seen = []

    class Decays:
        evidence = ("weight_decay",) if is_on else ()

        def check(self, context):
            seen.extend(context.step.parts[fields.named("weight_decay")][context.weights.values])
            return []

    monkeypatch.setitem(rules.BUILT_IN, "decays", Decays)
    model, _ = unit()
    optimizer = torch.optim.SGD(model.parameters(), 0.0, weight_decay=0.25)
    with watch(model, optimizer):
        take_step(model, optimizer)
    assert seen == [0.25 if is_on else -float("inf")]


def test_all_evidence_that_a_rule_lists_is_taken_by_something():
    taken = {cls.name for cls in session.EXTENSIONS if issubclass(cls, RuleEvidence)}
    by_kernels = {"checksums", "replica_checksums"}
    assert rules.evidence_for(rules.parse(True)) == taken | by_kernels


def test_a_listed_mode_gets_the_hooks_events(watch, reports, extensions):
    class Doubling(EagerMode):
        def tensors_passed(self, probe, found, module, arguments):
            doubled = [(suffix, 2 * tensor) for suffix, tensor in found]
            super().tensors_passed(probe, doubled, module, arguments)

    class DoubleTheFirstStep(Extension):
        def attach(self):
            self.usual, self.context.mode = self.context.mode, Doubling(self.context.steps)
            return ()

        def post_step(self, step):
            self.context.mode = self.usual

    extensions.append(DoubleTheFirstStep)
    model, optimizer = unit()
    with watch(model, optimizer):
        take_step(model, optimizer, 3)
        take_step(model, optimizer, 3)
    assert [report.scalars()[OUTPUT] for report in reports] == [6, 3]


def test_the_moments_come_in_their_documented_order(watch, extensions):
    passes = ["pre_forward", "post_forward", "pre_backward", "post_backward"]
    update = ["pre_optim_step", "post_gradients", "post_optim_step"]
    measured, heard = ["pre_step", *passes, *update, "pre_seal", "post_step"], []
    methods = {name: lambda *args, name=name: heard.append(name) for name in measured}
    extensions.append(type("Listening", (Extension,), methods))
    model, optimizer = unit()
    with watch(model, optimizer, every=10):
        for _ in range(2):
            forward(model, 1).backward()
            optimizer.step()
    assert heard == [*measured, "pre_step", "pre_forward", "post_forward", "post_step"]


@pytest.mark.parametrize(("base", "logged"), [(Extension, [2]), (RuleEvidence, [1, 2])])
def test_an_extension_that_raises_costs_its_step_unless_it_is_evidence(
    watch, reports, extensions, base, logged
):
    class Failing(base):
        name = "weight_settings"

        def post_gradients(self, step, update):
            if not self.context.steps.counter.has_stepped:
                raise ArithmeticError

    extensions.append(Failing)
    model, optimizer = unit()
    with watch(model, optimizer, strict=False):
        take_step(model, optimizer)
        take_step(model, optimizer)
    assert [report.step for report in reports] == logged
