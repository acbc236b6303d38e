"""While nothing can be written, no alert is lost, and readers name the steps that are."""

import csv
import io
import math
import os
import pathlib
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import shardscope
from shardscope.cli import main
from shardscope.runtime import worker
from shardscope.storage import output
from shardscope.storage.files import Folder
from support.loops import mlp
from support.stored import Job, ask_tab


def values(first, last, bad=()):
    return [math.nan if step in bad else 1.0 for step in range(first, last + 1)]


def assert_names_the_gaps(logdir, last_step, capsys):
    with pytest.warns(UserWarning, match="dropped") as caught:
        run = shardscope.load(logdir)
    missing = np.setdiff1d(np.arange(1, last_step + 1), run.steps)
    gaps = np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1)
    main(["report", str(logdir)])
    texts = [str(caught[0].message), capsys.readouterr().out, *ask_tab(logdir, "run")["notices"]]
    assert len(gaps) > 1 and len(texts) == 3
    for text in texts:
        assert f"({len(missing)} in all)" in text
        assert all(f"{len(gap)} steps from {gap[0]} to {gap[-1]}" in text for gap in gaps)
    return run


def with_a_full_disk(logdir, is_killed):
    output.DiskFiles.max_held_bytes = 3000
    job, append = Job(logdir, strict=False), Folder.append

    def refuse(*_):
        raise OSError("no space")

    job.train(values(1, 5))
    Folder.append = refuse
    job.train(values(6, 40, bad=[12]))
    Folder.append = append
    job.train(values(41, 42))
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)
    job.monitor.close()


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_alert_and_its_step_outlast_a_full_disk(ranks, tmp_path, capsys, is_killed):
    ranks.outcomes(1, with_a_full_disk, tmp_path, is_killed)
    run = assert_names_the_gaps(tmp_path, 42, capsys)
    assert [alert.step for alert in run.alerts] == [12] and 12 in run.steps


@pytest.mark.parametrize("steps_after", [0, 3])
def test_an_alert_and_its_step_outlast_a_stalled_disk(tmp_path, capsys, monkeypatch, steps_after):
    is_working, append = threading.Event(), Folder.append
    is_working.set()
    monkeypatch.setattr(Folder, "append", lambda *args: (is_working.wait(), append(*args)))
    monkeypatch.setattr(worker, "MIN_BYTES", 1)
    job = Job(tmp_path)
    with job.monitor:
        job.train(values(1, 2))
        is_working.clear()
        for value in values(3, 30, bad=[20]):
            job.model["0"](torch.tensor([value]))
            job.monitor.step()
            job.monitor.explain()  # It waits for the rules, and not for the writer.
        is_working.set()
        job.monitor.flush()
        job.train(values(31, 30 + steps_after))
    run = assert_names_the_gaps(tmp_path, 30 + steps_after, capsys)
    assert [alert.step for alert in run.alerts] == [20] and 20 in run.steps
    assert [report.step for report in job.reports if report.alerts] == [20]


@pytest.mark.parametrize("bad", [0, 1])
def test_two_monitors_in_one_folder_hide_neither_ones_alerts(tmp_path, capsys, bad):
    jobs = [Job(tmp_path), Job(tmp_path)]
    for step in range(1, 6):
        for number, job in enumerate(jobs):
            job.train(values(step, step, bad=[3] * (number == bad)))
    for job in jobs:
        job.monitor.close()
    main(["report", str(tmp_path)])
    assert capsys.readouterr().out.startswith("Verdict: a NaN")
    with pytest.warns(UserWarning, match="at the same time"):
        assert [alert.step for alert in shardscope.load(tmp_path).alerts] == [3]
    assert not shardscope.load(tmp_path, attempt=2 - bad).alerts

    resumed = Job(tmp_path, start_step=5)
    resumed.train(values(6, 7))
    resumed.monitor.close()
    with pytest.warns(UserWarning, match="at the same time"):
        assert [alert.step for alert in shardscope.load(tmp_path).alerts] == [3]


def train(logdir, model, steps, **options):
    optimizer, reports = torch.optim.SGD(model.parameters(), 0.05), []
    with shardscope.watch(
        model, optimizer, logdir=logdir, on_report=reports.append, **options
    ) as m:
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := model(torch.randn(4, 8)).square().mean()).backward()
            m.scalar("loss", loss)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    return [report.scalars() for report in reports]


@pytest.mark.parametrize("store_every", [1, 4])
@pytest.mark.parametrize("resumed", [1, 2])
def test_the_weights_tell_which_attempt_a_launch_resumes(tmp_path, resumed, store_every):
    models = [mlp(), nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6))]
    for model in models:
        train(tmp_path, model, 10, store_every=store_every)
    train(tmp_path, models[resumed - 1], 3, start_step=10)
    assert shardscope.load(tmp_path).attempts[3].resumes == resumed


TOTALS = ["model/weight.norm", "model/weight_grad.norm", "model/weight_grad.unclipped_norm"]


@pytest.mark.parametrize(
    "selection", [{}, {"stats": ["rms"]}, {"kinds": "activation"}, {"names": TOTALS[1]}], ids=str
)
def test_the_totals_load_as_they_were_charted(tmp_path, selection):
    charted = train(tmp_path, mlp(), 3)
    run = shardscope.load(tmp_path, **selection)
    for tag in TOTALS + ["model/loss"] * (not {"kinds", "names"} & {*selection}):
        assert run.series(tag)[1] == pytest.approx([scalars[tag] for scalars in charted])


@pytest.mark.parametrize("options", [[], ["--kind", "model"], ["--name", TOTALS[2]]], ids=str)
def test_the_totals_are_exported(tmp_path, capsys, options):
    charted = train(tmp_path, mlp(), 3)
    assert main(["export", str(tmp_path), *options]) == 0
    lines = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    totals = [line for line in lines if line["kind"] == "model"]
    assert len(totals) == (3 if "--name" in options else 9) and (lines == totals) == bool(options)
    for line in totals:
        expected = charted[int(line["step"]) - 1][f"model/{line['name']}"]
        assert float(line["value"]) == pytest.approx(expected)


def test_a_url_that_pathlib_has_collapsed_is_still_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logdir = pathlib.Path(f"memory://{tmp_path.name}") / "run"
    train(logdir, mlp(), 2)
    assert not os.listdir(tmp_path)
    for location in (logdir, f"memory://{tmp_path.name}/run"):
        assert shardscope.load(location).steps.tolist() == [1, 2]
