"""Runs in a bucket, through the real s3fs and gcsfs."""

import json
import math
import os
import pathlib
import shutil
import subprocess
import sys
import time
import uuid

import emulators
import fsspec
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import shardscope
from shardscope.cli import main
from shardscope.runtime import requests
from shardscope.storage import output
from shardscope.storage.files import Folder, Span
from support.stored import Job, counting, series, write_run
from support.tensorboard import tensorboard

NAMES = [str(number) for number in range(100)]


@pytest.fixture(scope="module", params=["s3", "gs"])
def bucket(request):
    with (
        emulators.running(request.param) as (proxy, environment),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        filesystem = fsspec.filesystem(request.param)
        if request.param == "s3":
            filesystem.mkdir("bucket")
        yield request.param, filesystem, proxy
        type(filesystem).clear_instance_cache()


@pytest.fixture
def logdir(bucket):
    return f"{bucket[0]}://bucket/{uuid.uuid4().hex}/my run"


def test_every_step_is_stored_with_traffic_near_its_size(bucket, logdir):
    _, filesystem, proxy = bucket
    proxy.counts.clear()
    write_run(logdir, range(1, 101), NAMES)  # It flushes at every step, which is the worst case.
    traffic = sum(proxy.counts)
    filesystem.invalidate_cache()
    stored = filesystem.du(logdir)
    print(f"{traffic:,} bytes moved to store {stored:,}")
    assert stored < traffic < 1.5 * stored and series(logdir) == counting(1, 100)


@pytest.mark.parametrize("size", [10, 6 << 20])
def test_a_file_is_stored_as_it_is_whatever_it_ends_in(logdir, size):
    folder = Folder(logdir)
    for number, ending in enumerate([b"\r", b"\n", b"\r\n", b"\n\r", b"--", b"\0"]):
        data = b"x" * size + ending
        folder.write(str(number), data)
        assert folder.sizes()[str(number)] == len(data), ending
        assert folder.read([Span(str(number), size, 9)]) == [ending]


def test_steps_share_an_upload_and_go_out_when_training_hangs(logdir, monkeypatch):
    monkeypatch.setattr(output, "_UPLOAD_PAUSES", (3.0, 3.0))
    job = Job(logdir)
    with job.monitor:
        for step in range(1, 201):
            job.model["0"](torch.tensor([float(step)]))
            job.monitor.step()
        while len(job.reports) < 200 or len(series(logdir)) < 200:
            time.sleep(0.2)
    assert series(logdir) == counting(1, 200) and len(Folder(logdir).sizes()) < 50


def test_attempts_alerts_and_the_commands(bucket, logdir, capsys, caplog):
    write_run(logdir, [*range(1, 39), math.nan, 40, math.nan])
    first, stray = Job(logdir, start_step=36), Job(logdir)
    first.train([37])
    stray.train([-1])
    first.train([38, 39])
    stray.monitor.close()
    first.monitor.close()
    assert series(logdir) == counting(1, 39) and caplog.text.count("another job is writing") == 2
    assert [alert.step for alert in shardscope.load(logdir, attempt=1).alerts] == [39, 41]
    lines = bucket[1].cat_file(f"{logdir}/alerts.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [39, 41]
    assert main(["index", logdir]) == 0 and main(["compare", logdir, "--attempt", "1"]) == 1
    assert series(logdir, steps=range(99)) == counting(1, 39)
    assert main(["report", logdir.rpartition("/")[0]]) == 2
    assert "holds 1 run" in capsys.readouterr().err


def test_a_slash_at_the_end_of_the_url_makes_no_difference(logdir):
    write_run(f"{logdir}/", range(1, 41))
    write_run(logdir, range(41, 81), start_step=40)
    assert series(logdir) == series(f"{logdir}/") == counting(1, 80)
    assert main(["index", f"{logdir}/"]) == 0


def test_a_url_that_pathlib_has_collapsed_reaches_the_bucket(logdir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(pathlib.Path(logdir) / "run", [1, 2])
    assert series(f"{logdir}/run") == counting(1, 2) and not os.listdir(tmp_path)


def test_a_mistyped_bucket_is_not_created(bucket):
    protocol, filesystem, _ = bucket
    with pytest.raises(OSError, match="cannot be written"):
        write_run(f"{protocol}://mistyped/run", [1])
    filesystem.invalidate_cache()
    assert not filesystem.exists("mistyped")


def test_steps_are_held_through_an_outage(logdir, monkeypatch, caplog):
    def refuse(*args):
        raise ConnectionError("planted")

    job = Job(logdir, strict=False)
    with job.monitor:
        job.train([1, 2])
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "write", refuse)
            job.train([3, 4])
        job.train([5])
    assert series(logdir) == counting(1, 5) and caplog.text.count("cannot write") == 1


SCRIPT = """
import os, signal, sys, time, torch, shardscope
from shardscope.sinks import other_jobs
from shardscope.storage import output
output._UPLOAD_PAUSES, other_jobs._SHORTEST_PAUSE = (999, 999), 999
model = torch.nn.ModuleDict({"0": torch.nn.Identity()})
reports = []
monitor = shardscope.watch(model, logdir=sys.argv[1], on_report=reports.append)
for step in range(1, 6):
    model["0"](torch.tensor([float(step)]))
    monitor.step()
time.sleep(float(sys.argv[3]))
while len(reports) < 5 and sys.argv[2] != "ends":
    time.sleep(0.1)
if sys.argv[2] != "ends":
    model["0"](torch.tensor([float("nan")]))
if sys.argv[2] == "raises":
    raise KeyError
if sys.argv[2] == "is terminated":
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize(
    ("ending", "pause", "status"),
    # After the pause, the client has to connect again, and to look the host up.
    [("ends", 0, 0), ("raises", 16, 1), ("is terminated", 0, -15)],
)
def test_held_steps_are_uploaded_however_a_script_ends(logdir, ending, pause, status):
    command = [sys.executable, "-c", SCRIPT, logdir, ending, str(pause)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status and series(logdir) == counting(1, 5), result.stderr
    assert [alert.step for alert in shardscope.load(logdir).alerts] == ([6] if status else [])


def test_the_tab_shows_a_run_in_a_bucket_and_follows_it(logdir):
    job = Job(logdir, NAMES[:3])
    job.train([*[5] * 40, 5000])
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    # The default loader has a client of its own for gs://, which cannot be led to an emulator.
    served = tensorboard(logdir.rpartition("/")[0], "--load_fast=false")
    with job.monitor, served as url, sync_playwright() as playwright:
        options = ["--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=path, args=options).new_page()
        page.goto(f"{url}#shardscope")
        frame = page.frame_locator("iframe[src*=shardscope]")
        expect(frame.locator(".label")).to_have_count(3, timeout=90_000)
        expect(frame.locator("body")).to_contain_text("Its rms is 5e+03")
        job.train([5, 5])
        expect(frame.locator("body")).to_contain_text("steps 1 to 43", timeout=60_000)


def test_a_job_in_a_bucket_is_configured_from_a_shell(bucket, logdir, monkeypatch, capsys):
    monkeypatch.setattr(requests, "_BUCKET_PAUSE", 0.0)
    job = Job(logdir, every=5)
    with job.monitor:
        job.train([1])
        assert main(["configure", logdir, "--include", "typo", "--wait", "120"]) == 2
        assert main(["configure", logdir, "--every", "1", "--wait", "0"]) == 0
        while job.monitor.every != 1:
            job.train([2])
            time.sleep(0.05)
        job.train([3, 4])
        while "has taken the latest request" not in capsys.readouterr().out:
            assert main(["configure", logdir]) == 0
    *_, before, last = series(logdir).items()
    assert (before[1], last[1], last[0] - before[0]) == (3, 4, 1)
