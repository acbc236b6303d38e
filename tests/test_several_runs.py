"""A sweep's runs in one table, and a run as a ``DataFrame``."""

import math
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

import shardscope
from shardscope.analysis import ranges
from shardscope.cli import main
from support.attention import Decoder, causal, products
from support.loops import take_step, unit
from support.stored import DATA

KINDS = ["activation", "weight", "weight_grad", "update", "attention_logit"]


def train_decoder(watch, logdir, rate):
    """Returns the last loss, the peak gradient norm and logit, and the last update's ratio."""
    decoder = Decoder()
    optimizer = torch.optim.SGD(decoder.parameters(), rate)
    norms, logits = [], []

    def note_logits(attention, args):
        queries, keys, _ = attention.heads(args[0])
        logits.append(float(causal(products(queries, keys)).max().detach()))

    for block in decoder.blocks:
        block.attention.register_forward_pre_hook(note_logits)
    every = {"update": 4, "*": 1}
    with watch(decoder, optimizer, logdir=logdir, kinds=KINDS, every=every) as monitor:
        for step in range(1, 7):
            optimizer.zero_grad()
            loss = decoder(torch.arange(10).view(2, 5) + step).square().mean()
            loss.backward()
            monitor.scalar("loss", loss)
            norms.append(float(nn.utils.clip_grad_norm_(decoder.parameters(), 0.5)))
            before = nn.utils.parameters_to_vector(decoder.parameters()).detach()
            optimizer.step()
            if step == 4:
                after = nn.utils.parameters_to_vector(decoder.parameters()).detach()
                ratio = float((after - before).norm() / before.norm())
    return [loss.item(), max(norms), max(logits), ratio]


def table_of(output):
    return [re.split(r"\s{2,}", line.strip()) for line in output.splitlines() if line[0] == " "]


def test_each_run_gets_a_line(watch, tmp_path, capsys):
    expected = {str(tmp_path / f"lr {rate}"): rate for rate in (0.1, 0.5)}
    expected = {logdir: train_decoder(watch, logdir, rate) for logdir, rate in expected.items()}
    old = [str(DATA / name) for name in ("format-1", "format-1-unfinished")]
    assert main(["report", *expected, *old]) == 0
    output = capsys.readouterr().out
    titles, *lines = table_of(output)
    assert titles[2:] == [
        "last loss",
        "first alert",
        "peak gradient norm",
        "peak logit",
        "update ratio",
    ]
    for (logdir, numbers), (name, steps, loss, alert, *peaks) in zip(
        expected.items(), lines, strict=False
    ):
        assert (name, steps, alert) == (logdir, "6", "none")
        assert list(map(float, [loss, *peaks])) == pytest.approx(numbers, rel=1e-3)
    assert lines[2][1:] == ["3", "-", "nonfinite at 3", "-", "-", "-"]
    assert lines[3][1] == "1 (stopped)" and "- is not stored" in output


@pytest.mark.parametrize("is_summarised", [False, True])
def test_an_overflow_hides_no_peak(watch, tmp_path, capsys, monkeypatch, is_summarised):
    model, _ = unit()
    with watch(model, alerts=False, on_report=None) as monitor:
        for step in range(1, 101):
            model.zero_grad()
            model(torch.tensor([{40: 50.0, 41: math.inf}.get(step, 1.0)])).backward()
            monitor.step()
            monitor.flush()
    if is_summarised:
        monkeypatch.setattr(ranges, "level_for", lambda *_: 0)
    assert main(["report", str(tmp_path), str(tmp_path)]) == 0
    assert table_of(capsys.readouterr().out)[1][4] == "50"


def test_a_run_of_some_weights_is_marked(watch, tmp_path, capsys):
    model, optimizer = unit()
    with watch(model, optimizer, include="weight"):
        take_step(model, optimizer)
    assert main(["report", str(tmp_path), str(DATA / "format-1")]) == 0
    names = [line[0] for line in table_of(capsys.readouterr().out)[1:]]
    assert names == [f"{tmp_path} (part of the model)", str(DATA / "format-1")]


def test_a_folder_that_is_no_run_costs_only_its_line(tmp_path, capsys):
    assert main(["report", str(tmp_path / "gone"), str(DATA / "format-1")]) == 2
    output = capsys.readouterr()
    assert len(table_of(output.out)) == 2 and "gone is not a folder" in output.err


def test_a_frame_has_a_line_for_each_step_and_row(watch, tmp_path, monkeypatch):
    model, optimizer = unit()
    with watch(model, optimizer, kinds=["activation", "weight"], every={"weight": 3, "*": 1}):
        for x in (2, -3, 4):
            take_step(model, optimizer, x)
    run = shardscope.load(tmp_path, kinds=["activation", "weight"], stats=["mean", "norm"])
    frame = run.to_pandas()
    assert list(frame.columns) == ["step", "kind", "name", "mean", "norm"]
    np.testing.assert_equal(
        frame.values.tolist(),
        [
            [1, "weight", "weight", 1, 1],
            [1, "activation", "(root)", 2, 2],
            [2, "weight", "weight", math.nan, math.nan],
            [2, "activation", "(root)", -3, 3],
            [3, "weight", "weight", 1, 1],
            [3, "activation", "(root)", 4, 4],
        ],
    )
    assert len(frame[run.present.ravel()]) == 5
    frame.loc[0, "mean"] = 9
    assert run.values["mean"][0, 0] == 1

    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        run.to_pandas()


@pytest.mark.parametrize(
    ("log_to", "message"), [("wnb", "must be 'wandb', 'mlflow'"), ("wandb", "pip install wandb")]
)
def test_a_logger_that_is_not_there_is_refused(watch, tmp_path, monkeypatch, log_to, message):
    (tmp_path / "wandb").mkdir()  # Python would take a folder of runs for the package.
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ValueError, match=message):
        watch(*unit(), log_to=log_to)
