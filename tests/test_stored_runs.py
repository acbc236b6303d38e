"""What is written, and reading it back with ``load`` and the command line."""

import csv
import io
import json
import math
import pathlib
import subprocess
import sys

import fsspec
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import shardscope
from shardscope.cli import main
from shardscope.storage import format as stored
from support.reference import read_scalars
from support.stored import TAG, series, write_run

AWKWARD = ["0", "=cmd()", 'a,"b"', "<b>*é*</b>"]


def test_load_gives_exactly_what_was_reported(tmp_path):
    stats = ["max", "mean", "norm", "std", "kurtosis", "zero_fraction"]
    reports = write_run(tmp_path, [1, 1 / 3, 1e15, math.nan], AWKWARD, stats=stats, grad_scale=3)
    run = shardscope.load(tmp_path, stats=stats)
    for report in reports:
        for tag, value in report.scalars().items():
            steps, values = run.series(tag)
            np.testing.assert_equal(values[steps == report.step], [value])
    assert [row.name for row in run.rows] == AWKWARD + AWKWARD[::-1]
    assert run.alerts == reports[-1].alerts


def test_load_selects_rows_statistics_and_steps(tmp_path):
    write_run(tmp_path, [1, 2, 3, 4], ["a1", "a2", "b"])
    run = shardscope.load(
        tmp_path, names="a*", kinds="activation", stats="absmax", steps=slice(3, None)
    )
    assert run.values["absmax"].tolist() == [[4, 4], [5, 5]] and run.steps.tolist() == [3, 4]
    for selection, words in [
        ({"names": "a3"}, "nearest names"),
        ({"kinds": "weight"}, "it has activation"),
        ({"stats": "std"}, "only if watch"),
        ({"steps": [9]}, "it has 1 to 4"),
    ]:
        with pytest.raises(ValueError, match=words):
            shardscope.load(tmp_path, **selection)


def test_a_run_can_be_read_while_it_is_going_and_gains_rows(tmp_path):
    model = nn.ModuleList([nn.Identity(), nn.Identity()])
    with shardscope.watch(model, logdir=tmp_path) as monitor:
        for step in (1, 2):
            for module in list(model)[-step:]:
                module(torch.ones(1))
            monitor.step()
            monitor.flush()
            assert len(shardscope.load(tmp_path).steps) == step
    run = shardscope.load(tmp_path, kinds="activation")
    assert run.present.tolist() == [[False, True], [True, True]] and math.isnan(
        run.values["max"][0, 0]
    )


def test_a_resumed_run_is_one_curve_and_shares_its_folder(tmp_path):
    write_run(tmp_path, [1, 2, 3, 4, math.nan])
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 0.5, 3)
        write_run(tmp_path, [30, 40], start_step=2)
    curve = {1: 1, 2: 2, 3: 30, 4: 40}
    assert series(tmp_path) == curve and not shardscope.load(tmp_path).alerts
    events = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars(TAG)] == list(curve.items())
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, make_ndarray(e.tensor_proto)) for e in events.Tensors(TAG)] == list(
        curve.items()
    )
    assert len(events.Tensors("loss")) == 1


def test_logdir_takes_a_home_path_a_url_or_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for logdir in (
        pathlib.Path("~/my runs/größe"),
        "memory://bucket/run",
        f"file://{tmp_path}/url",
    ):
        write_run(logdir, [1, 2])
        assert series(logdir) == {1: 1, 2: 2}
    fsspec.filesystem("memory").rm("/bucket", recursive=True)
    assert (
        len(read_scalars(tmp_path / "my runs" / "größe"))
        == len(read_scalars(tmp_path / "url"))
        == 2
    )
    write_run(None, [1])
    write_run(None, [1])
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_names_stay_text_in_the_text_tab(tmp_path):
    write_run(tmp_path, [math.nan], ["<b>*é*</b>"])
    [event] = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload().Tensors("alerts")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert "<b>" not in html and "<em>" not in html and "é" in html


def test_many_rows_keep_only_the_telling_charts(tmp_path, caplog):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Identity()) for _ in range(110)))
    for name, charts in (("default", None), ("chosen", "5.*")):
        with shardscope.watch(model, logdir=tmp_path / name, charts=charts, stats="max") as monitor:
            model(torch.ones(2)).sum().backward()
            monitor.step()
    default, chosen = ({*read_scalars(tmp_path / name)[1]} for name in ("default", "chosen"))
    assert {"activation.max/7", "activation_grad.max/7", "weight_grad.max/7.0.weight"} <= default
    assert len(default) == 442 and "charts for the 440 most telling rows" in caplog.text
    assert {tag.partition("/")[2] for tag in chosen} == {
        "5.0",
        "5.1",
        "5.0.weight",
        "5.0.bias",
        "weight.norm",
        "weight_grad.norm",
    }
    assert len(shardscope.load(tmp_path / "default").rows) == 1102


def test_compare_finds_the_first_difference_and_lists_what_one_run_lacks(tmp_path, capsys):
    write_run(tmp_path / "a", [1e-9, 2, 3, 4], ["x", "y", "only"])
    write_run(tmp_path / "b", [-1e-9, 2.00001, 3, 4, 5], ["x", "y"])
    write_run(tmp_path / "c", [0, 2.1, 3.1], ["x", "y"])
    a, b, c = (str(tmp_path / name) for name in "abc")
    assert main(["compare", a, b]) == 0
    text = capsys.readouterr().out
    assert "Only in A: 2 rows: activation only" in text and "Only in B: 1 step: 5" in text
    assert (
        main(["compare", a, b, "--json"]) == 0
        and json.loads(capsys.readouterr().out)["first"] is None
    )
    assert main(["compare", a, c, "--json"]) == 1
    first = json.loads(capsys.readouterr().out)["first"]
    assert [first[key] for key in ("step", "kind", "name", "stat")] == [
        2,
        "activation",
        "x",
        "norm",
    ]
    assert main(["compare", a, c, "--tolerance", "0.2"]) == 0


def test_report_fits_on_a_screen_and_looks_before_a_divergence(tmp_path, capsys):
    write_run(tmp_path, [10, 20, 40, math.nan, math.nan], [str(n) for n in range(50)])
    assert main(["report", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "1 rank, 100 rows" in text and "step 4, nonfinite" in text and "from 10 to 40" in text
    assert len(text.splitlines()) <= 30


def test_export_is_tidy_and_its_names_stay_text(tmp_path, capsys):
    write_run(tmp_path, [1, 2.5, 3], AWKWARD)
    assert (
        main(["export", str(tmp_path), "--stat", "mean", "--kind", "activation", "--steps", "2"])
        == 0
    )
    names = ["'0", "'=cmd()", 'a,"b"', "<b>*é*</b>"]
    assert list(csv.reader(io.StringIO(capsys.readouterr().out))) == [
        ["step", "kind", "name", "stat", "value"],
        *(["2", "activation", name, "mean", "2.5"] for name in names),
    ]


def test_export_quotes_a_name_that_any_spreadsheet_would_split(tmp_path):
    write_run(tmp_path, [1], ["a;=b", "a\t=b", "a\r=b", "a\n=b"], kinds="activation")
    assert main(["export", str(tmp_path), "--stat", "mean", "-o", str(tmp_path / "out.csv")]) == 0
    lines = "".join(f'1,activation,"a{mark}=b",mean,1\n' for mark in ";\t\r\n")
    assert (tmp_path / "out.csv").read_bytes().decode() == "step,kind,name,stat,value\n" + lines


def test_bad_input_gets_one_line_that_names_the_cause(tmp_path, capsys, monkeypatch):
    write_run(tmp_path / "parent" / "a", [1])
    write_run(tmp_path / "parent" / "b", [1], ["other"])
    write_run(tmp_path / "later", [1], start_step=5)
    with SummaryWriter(tmp_path / "foreign") as writer:
        writer.add_scalar("loss", 1)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", stored.VERSION + 1)
        write_run(tmp_path / "newer", [1])
    monkeypatch.chdir(tmp_path)
    for words, cause in [
        ("report missing", "missing is not a folder"),
        ("export parent", "holds 2 runs; pass one, such as parent/a"),
        ("report foreign", "another tool"),
        ("compare parent/a newer", "upgrade shardscope"),
        ("compare parent/a parent/b", "no row in common"),
        ("compare parent/a later", "no step in common"),
        ("export later --stat median", "choose from max"),
        ("export later --steps x", "like 100:200"),
    ]:
        capsys.readouterr()
        assert main(words.split()) == 2
        out, error = capsys.readouterr()
        assert cause in error and error.count("\n") == 1 and not out


def test_reading_never_imports_torch(tmp_path):
    write_run(tmp_path, [1])
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import shardscope, shardscope.cli, shardscope.plugin.server\n"
        "shardscope.load(sys.argv[1]); sys.exit(shardscope.cli.main(['report', sys.argv[1]]))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_compare_sees_past_a_mask_and_sees_a_repeated_batch(tmp_path, capsys):
    for name, values in {"a": [1, 3], "b": [2, 3], "twice": [1, 3, -math.inf, 1, 3]}.items():
        model = nn.Identity()
        with shardscope.watch(model, logdir=tmp_path / name) as monitor:
            model(torch.tensor([*values, -math.inf]))
            monitor.step()
    for other in ("b", "twice"):
        assert main(["compare", str(tmp_path / "a"), str(tmp_path / other)]) == 1
