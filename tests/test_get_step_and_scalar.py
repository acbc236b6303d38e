"""``get_step`` and ``monitor.scalar``."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.cli import main
from support.loops import OUTPUT, forward, means, series, take_step, unit


@pytest.mark.parametrize(
    ("numbers", "every", "logged"),
    [
        ([1, 2, 5, 6, 7], 1, [1, 2, 5, 6, 7]),
        ([0, 1, 2], 1, [0, 1, 2]),
        ([101, 102, 105, 106, 109, 111, 115], 5, [101, 105, 115]),
        ([10, 20, 30, 40], 20, [10, 20, 40]),
    ],
)
@pytest.mark.parametrize("counts_first", [True, False])
def test_get_step_replaces_counting(watch, tmp_path, numbers, every, logged, counts_first):
    """The trainer may advance its number before the forward pass, or just before the update."""
    (model, optimizer), trainer = unit(), {}
    with watch(model, optimizer, every=every, get_step=lambda: trainer["step"]):
        for number in numbers:
            trainer["step"] = number if counts_first else number - 1
            forward(model, number).backward()
            trainer["step"] = np.int64(number)
            optimizer.step()
    assert means(tmp_path) == {number: number for number in logged}


def roll_back(logdir):
    (model, optimizer), numbers = unit(), iter([1, 2, 3, 2, 3, 4])
    with shardscope.watch(model, optimizer, logdir=logdir, get_step=numbers.__next__):
        for x in (1, 2, 3, 20, 30, 40):
            take_step(model, optimizer, x)


def test_a_trainer_that_goes_back_replaces_its_later_steps(ranks, tmp_path):
    ranks(2, roll_back, tmp_path)
    steps, values = shardscope.load(tmp_path).series(OUTPUT)
    assert (steps.tolist(), values.tolist()) == ([1, 2, 3, 4], [1, 20, 30, 40])


def test_a_get_step_that_fails_is_reported_and_steps_are_counted_on(watch, tmp_path, caplog):
    (model, optimizer), numbers = unit(), iter([7, 8.5])
    with watch(model, optimizer, get_step=numbers.__next__, strict=False):
        take_step(model, optimizer, 7)
        take_step(model, optimizer, 8)
    assert means(tmp_path) == {7: 7, 8: 8} and "get_step gave 8.5" in caplog.text
    with pytest.raises(ValueError, match="get_step=3 is not callable"):
        watch(model, get_step=3)


def test_a_scalar_is_the_mean_of_its_calls_in_charts_reports_and_stored_runs(
    watch, reports, tmp_path
):
    model, optimizer = unit()
    given = [[1, torch.tensor(2.0), torch.tensor([6])], [], [np.float32(0.5)], [1, math.nan]]
    with watch(model, optimizer, stats="std", charts="weight") as monitor:
        for values in given:
            for value in values:
                monitor.scalar("train/loss", value)
            take_step(model, optimizer)
    np.testing.assert_equal(series(reports, "model/train/loss"), [3, None, 0.5, math.nan])
    np.testing.assert_equal(
        means(tmp_path, "model/train/loss"), {1: 3, 2: None, 3: 0.5, 4: math.nan}
    )
    steps, values = shardscope.load(tmp_path).series("model/train/loss")
    np.testing.assert_equal([steps, values], [[1, 3, 4], [3, 0.5, math.nan]])
    assert [tag for tag in reports[0].scalars() if "loss" in tag] == ["model/train/loss"]
    assert not any(report.alerts for report in reports)


def test_a_scalar_is_read_when_it_is_given(watch, reports):
    (model, optimizer), total = unit(), torch.tensor(1.0)
    with watch(model, optimizer) as monitor:
        monitor.scalar("total", total)
        total += 100
        take_step(model, optimizer)
    assert series(reports, "model/total") == [1]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("", 1, "needs a name"),
        ("weight.norm", 1, "totals"),
        ("loss", "1", "got a str"),
        ("loss", torch.ones(2), r"shape \(2,\); reduce it first"),
    ],
)
def test_a_bad_scalar_names_the_fix(watch, name, value, words):
    with watch(nn.Identity()) as monitor, pytest.raises(ValueError, match=words):
        monitor.scalar(name, value)


def give_scalars(logdir, **degrees):
    model, optimizer = unit()
    rank, size = dist.get_rank(), dist.get_world_size()
    group = shardscope.ProcessGroup(**degrees)
    with shardscope.watch(model, optimizer, logdir=logdir, group=group, kinds="weight") as monitor:
        for value in torch.arange(4.0).chunk(size)[rank]:
            monitor.scalar("loss", value)
        if rank == size - 1:
            monitor.scalar("only here", 7)
        take_step(model, optimizer)


@pytest.mark.parametrize(
    "degrees", [{}, {"tp_degree": 2}, {"pp_degree": 2, "cp_degree": 2}], ids=str
)
def test_a_scalar_is_averaged_over_the_ranks_that_give_it(ranks, tmp_path, degrees):
    ranks(4, give_scalars, tmp_path / "four", **degrees)
    assert means(tmp_path / "four", "model/loss") == {1: 1.5}
    assert means(tmp_path / "four", "model/only here") == {1: 7}
    ranks(1, give_scalars, tmp_path / "one")
    assert main(["compare", str(tmp_path / "one"), str(tmp_path / "four")]) == 0


def test_a_scalar_in_compiled_code(watch, reports):
    class Giving(nn.Sequential):
        def forward(self, x, rate):
            output = super().forward(x)
            self.monitor.scalar("doubled", 2 * output.sum())
            self.monitor.scalar("rate", rate)
            return output

    inner, optimizer = unit()
    model = Giving(inner)
    with watch(model, optimizer) as model.monitor:
        run = torch.compile(model, backend="aot_eager", fullgraph=True)
        for x in range(12):  # More than torch would recompile for.
            take_step(functools.partial(run, rate=x / 10), optimizer, x)
    assert series(reports, "model/doubled") == [2 * x for x in range(12)]
    assert series(reports, "model/rate") == [x / 10 for x in range(12)]
