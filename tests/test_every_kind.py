"""``every={kind: n}``: each kind is logged at its own steps, with the values that it would have."""

import pytest

import shardscope
from shardscope_hooks.kernels.cpu import NumbaKernel
from shardscope_hooks.recorder import Recorder
from support import layouts
from support.loops import OUTPUT, series, take_step, unit
from support.reference import assert_matches, read_scalars


def steps_of(reports, tag):
    return [report.step for report in reports if tag in report.scalars()]


@pytest.mark.parametrize("has_get_step", [False, True])
def test_each_kind_has_its_own_steps(watch, reports, has_get_step):
    model, optimizer = unit()
    kinds = ["activation", "activation_grad", "weight", "update"]
    every = {"activation": 2, "update": 6, "*": 3}
    get_step = (lambda: step) if has_get_step else None
    with watch(model, optimizer, kinds=kinds, every=every, get_step=get_step) as monitor:
        for step in range(1, 8):
            monitor.scalar("loss", step)
            take_step(model, optimizer, step)
    assert [report.step for report in reports] == steps_of(reports, "model/loss") == [1, 2, 3, 4, 6]
    assert series(reports, OUTPUT) == [1, 2, None, 4, 6]
    for tag in ("activation_grad.max/(root)", "weight.max/weight", "model/weight.norm"):
        assert steps_of(reports, tag) == [1, 3, 6]
    assert steps_of(reports, "update.ratio/weight") == [1, 6]
    assert not any(report.alerts for report in reports)


def test_a_kind_that_is_not_due_is_not_read(watch, monkeypatch):
    model, optimizer = unit()
    with watch(model, optimizer, every={"weight_grad": 1, "*": 100}):
        take_step(model, optimizer)
        measure, seen = NumbaKernel.measure, []
        monkeypatch.setattr(NumbaKernel, "measure", lambda *a: (seen.append(a[1]), measure(*a)))
        monkeypatch.setattr(Recorder, "try_launch", lambda *args: False)
        take_step(model, optimizer, 5)
    assert [tensor.item() for tensor in seen] == [5]


def test_scalars_can_have_their_own_steps_and_the_setting_can_change(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer, every={"scalar": 1, "*": 4}) as monitor:
        for step in range(1, 7):
            monitor.scalar("loss", step)
            take_step(model, optimizer, step)
            if step == 4:
                monitor.every = {**monitor.every, "activation": 1}
        with pytest.raises(TypeError):
            monitor.every["weight"] = 1
    assert series(reports, "model/loss") == [1, 2, 3, 4, 5, 6]
    assert steps_of(reports, OUTPUT) == [1, 4, 5, 6]
    assert steps_of(reports, "weight.max/weight") == [1, 4]


@pytest.mark.parametrize(
    ("every", "words"),
    [
        ({"update": 2}, "names 'update'.*add it to kinds="),
        ({3: 2}, "names 3"),
        ({"weight": 0}, r"every\['weight'\]=0 must be a whole number"),
        ({"*": 1.5}, "must be a whole number"),
    ],
)
def test_a_bad_entry_is_named(watch, every, words):
    with pytest.raises(ValueError, match=words):
        watch(*unit(), every=every)


def train(logdir, seed, every):
    layouts.STEPS = 6
    rank = layouts.Rank(layouts.Plan(seed))
    options = {"every": every, "grad_scale": rank.plan.loss_scale, "strict": True}
    with shardscope.watch(rank.model, rank.optimizer, logdir=logdir, **options):
        rank.train()


@pytest.mark.parametrize("seed", range(8))
def test_a_kind_is_exact_at_steps_without_the_kinds_that_are_its_evidence(
    ranks, tmp_path, monkeypatch, seed
):
    every = {"activation_grad": 1, "weight_grad": 2, "*": 3}
    if seed % 2:
        every = {"activation": 1, "weight": 2, "*": 3}
    plan = layouts.Plan(seed)
    ranks(plan.size, train, tmp_path, seed, every)
    monkeypatch.setattr(layouts, "STEPS", 6)
    steps, partial = layouts.train_whole(plan)
    assert len(steps) == 6
    for step, tensors in steps.items():
        for kind, name in list(tensors):
            if step > 1 and step % every.get(kind, every["*"]):
                del tensors[kind, name]
    assert_matches(read_scalars(tmp_path), steps, without=lambda *row: row in partial, noise=1e-7)
    assert shardscope.load(tmp_path).alerts == ()
