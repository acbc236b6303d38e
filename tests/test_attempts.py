"""Restarts, rollbacks and stray jobs: each is an attempt, and all can be read."""

import contextlib
import json
import math
import shutil
import threading
import time
import urllib.request

import pytest
import torch
import torch.distributed as dist

import shardscope
from shardscope.cli import main
from shardscope.sinks import other_jobs
from support.loops import means
from support.stored import TAG, Job, counting, series, write_run
from support.tensorboard import tensorboard


def resumed_by(logdir):
    return {number: attempt.resumes for number, attempt in shardscope.load(logdir).attempts.items()}


def test_a_launch_that_forgets_start_step_costs_nothing(tmp_path, caplog):
    write_run(tmp_path, range(1, 101))
    assert "holds a run already" not in caplog.text
    write_run(tmp_path, [-1])
    assert "pass start_step to resume" in caplog.text and series(tmp_path) == {1: -1}
    write_run(tmp_path, range(101, 106), start_step=100)
    assert series(tmp_path) == counting(1, 105) and series(tmp_path, attempt=2) == {1: -1}
    run = shardscope.load(tmp_path)
    assert run.attempt == 3 and "another job" not in caplog.text
    assert [
        (a.first_step, a.last_step, a.step_count, a.resumes) for a in run.attempts.values()
    ] == [
        (1, 100, 100, None),
        (1, 1, 1, None),
        (101, 105, 5, 1),
    ]


@pytest.mark.parametrize("start_step", [0, 20])
@pytest.mark.parametrize("shares_host", [True, False])
def test_a_stray_job_hides_nothing_and_both_warn(
    tmp_path, caplog, monkeypatch, start_step, shares_host
):
    if not shares_host:
        monkeypatch.setattr(other_jobs, "_lock", lambda path: (None, False))
    first = Job(tmp_path)
    first.train(range(1, 51))
    stray = Job(tmp_path, start_step=start_step)
    stray.train([-1, -1, -1])
    if not shares_host:
        first.train([51])
    stray.monitor.close()
    first.train(range(len(first.reports) + 1, 101))
    first.monitor.close()
    assert caplog.text.count("another job is writing") == 2
    assert series(tmp_path) == counting(1, 100)
    assert list(series(tmp_path, attempt=2).values()) == [*range(1, start_step + 1), -1, -1, -1]


def test_an_incident_stays_in_its_attempt_and_is_compared_with_its_replay(tmp_path, capsys):
    write_run(tmp_path, [*[5] * 24, 5000, *[5] * 5])
    write_run(tmp_path, [5] * 15, start_step=20)
    incident = shardscope.load(tmp_path, attempt=1)
    assert [(alert.step, alert.rule) for alert in incident.alerts] == [(25, "spike")]
    assert incident.series(TAG)[1][24] == 5000 and incident.attempts[1].alert_count == 1
    assert (
        series(tmp_path) == dict.fromkeys(range(1, 36), 5) and not shardscope.load(tmp_path).alerts
    )

    folder = str(tmp_path)
    capsys.readouterr()
    assert main(["report", folder]) == 0
    text = capsys.readouterr().out
    assert "attempt 1  steps 1 to 30" in text and "1 alert" in text and "Alerts: none" in text
    assert main(["report", folder, "--attempt", "1"]) == 0
    assert "step 25, spike" in capsys.readouterr().out
    assert main(["export", folder, "--attempt", "1", "--steps", "25", "--stat", "mean"]) == 0
    assert "25,activation,'0,mean,5000" in capsys.readouterr().out
    for words in ([folder, "--attempt", "1"], [folder, folder, "--attempt", "2", "--attempt", "1"]):
        assert main(["compare", *words, "--json"]) == 1
        result = json.loads(capsys.readouterr().out)
        assert (result["first"]["step"], result["compared"]) == (25, 2 * 10)


@pytest.mark.parametrize(
    ("launches", "parents"),
    [
        # Each is (start_step, steps).
        ([(0, 10), (5, 2), (6, 2), (3, 1)], [None, 1, 2, 1]),
        ([(0, 10), (5, 2), (10, 2)], [None, 1, 1]),  # The rollback was given up.
        ([(0, 10), (0, 2), (50, 2)], [None, None, 1]),  # Some steps were never watched.
        ([(0, 10), (500, 2), (10, 2)], [None, 1, 1]),  # A wrong start_step.
        ([(20, 5), (10, 5)], [None, None]),
    ],
)
def test_an_attempt_resumes_the_latest_that_got_as_far_as_its_checkpoint(
    tmp_path, launches, parents
):
    for number, (start_step, steps) in enumerate(launches, start=1):
        write_run(tmp_path, [number] * steps, start_step=start_step)
    assert list(resumed_by(tmp_path).values()) == parents
    for number, (start_step, steps) in enumerate(launches, start=1):
        ours = [step for step, value in series(tmp_path, attempt=number).items() if value == number]
        assert ours == list(range(start_step + 1, start_step + steps + 1))


@pytest.mark.parametrize("option", ["every", "store_every"])
def test_a_checkpoint_may_lie_beyond_the_last_stored_step(tmp_path, option):
    options = {option: 10}
    write_run(tmp_path, [1] * 60, **options)
    write_run(tmp_path, [2] * 17, start_step=20, **options)
    write_run(tmp_path, [9] * 3, **options)
    write_run(tmp_path, [3] * 5, start_step=35, **options)
    assert series(tmp_path) == {1: 1, 10: 1, 20: 1, 21: 2, 30: 2, 36: 3, 40: 3}


def killed_after(logdir, values, **options):
    """Leaves the folder as it was before the job closed its monitor."""
    job, live = Job(logdir, **options), logdir.with_name("live")
    with job.monitor:
        job.train(values)
        shutil.copytree(logdir, live)
    shutil.rmtree(logdir)
    live.rename(logdir)


@pytest.fixture(scope="module")
def seldom_stored(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("seldom")
    write_run(logdir, [1] * 100, store_every=1000)
    return logdir


@pytest.mark.parametrize("launch", [write_run, killed_after])
@pytest.mark.parametrize(("start_step", "steps"), [(0, 1), (0, 20), (50, 2)])
def test_a_short_launch_is_not_credited_with_a_whole_store_every(
    seldom_stored, tmp_path, launch, start_step, steps
):
    logdir = shutil.copytree(seldom_stored, tmp_path / "run")
    launch(logdir, [2] * steps, start_step=start_step, store_every=1000)
    write_run(logdir, [3] * 5, start_step=100, store_every=1000)
    assert resumed_by(logdir)[3] == 1 and series(logdir) == {1: 1, 101: 3}


def test_a_launch_that_has_closed_is_not_credited_with_a_whole_every(tmp_path):
    write_run(tmp_path, range(1, 101))
    write_run(tmp_path, [-1] * 3, every=200)
    write_run(tmp_path, range(101, 106), start_step=100)
    assert series(tmp_path) == counting(1, 105)


@pytest.mark.parametrize("options", [{}, {"every": 7}, {"store_every": 50}])
def test_a_replay_that_was_killed_is_resumed_and_not_the_incident(tmp_path, options):
    """Its last steps may have been in flight."""
    logdir = tmp_path / "run"
    write_run(logdir, [1] * 120)
    killed_after(logdir, [2] * 47, start_step=40, **options)
    for unwritten in (0, 2):
        copy = shutil.copytree(logdir, tmp_path / str(unwritten))
        write_run(copy, [3], start_step=87 + unwritten)
        assert resumed_by(copy) == {1: None, 2: 1, 3: 2}


def test_a_replay_is_resumed_beyond_its_last_measured_step_if_it_changed_every(tmp_path):
    write_run(tmp_path, [1] * 80)
    job = Job(tmp_path, start_step=40)
    with job.monitor:
        job.train([2] * 5)
        job.monitor.every = 100
        job.train([2] * 15)
    write_run(tmp_path, [3], start_step=60)
    assert resumed_by(tmp_path)[3] == 2


def test_get_step_may_count_in_strides(tmp_path):
    for number, (first, last) in enumerate([(8, 400), (208, 304), (312, 320)], start=1):
        now = [0]
        job = Job(tmp_path, get_step=lambda now=now: now[0])
        with job.monitor:
            for now[0] in range(first, last + 1, 8):
                job.train([number])
    assert resumed_by(tmp_path) == {1: None, 2: 1, 3: 2}


def test_a_launch_that_fails_in_its_first_step_points_to_the_others(tmp_path, capsys):
    write_run(tmp_path, [1, 2])
    job = Job(tmp_path)
    with pytest.raises(KeyError), job.monitor:
        job.model["0"](torch.ones(1))
        raise KeyError
    with pytest.warns(UserWarning, match="pass its number, such as 1"):
        assert not len(shardscope.load(tmp_path).steps)
    assert main(["export", str(tmp_path)]) == 0 and "such as 1" in capsys.readouterr().err


def test_a_host_whose_clock_is_behind_still_wrote_last(tmp_path, monkeypatch):
    write_run(tmp_path, [1, 2, 3])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e9)
        patch.setattr(time, "time_ns", lambda: 10**18)
        write_run(tmp_path, [30], start_step=2)
    assert series(tmp_path) == {1: 1, 2: 2, 3: 30} and resumed_by(tmp_path) == {1: None, 2: 1}


def test_a_rollback_within_one_watch_is_an_attempt_too(tmp_path):
    now = [0]
    job = Job(tmp_path, get_step=lambda: now[0])
    with job.monitor:
        for now[0], value in [(1, 1), (2, 2), (3, math.nan), (3, 3), (4, 4)]:
            job.train([value])
    assert series(tmp_path) == counting(1, 4) and not shardscope.load(tmp_path).alerts
    assert [alert.step for alert in shardscope.load(tmp_path, attempt=1).alerts] == [3]


def test_a_number_that_never_rises_does_not_flood_the_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("shardscope.sinks.tensorboard._MAX_ATTEMPTS", 3)
    write_run(tmp_path, range(10), get_step=lambda: 7)
    assert len(shardscope.load(tmp_path).attempts) == 3 and "keeps repeating" in caplog.text


def test_attempts_may_have_other_rows(tmp_path):
    write_run(tmp_path, [1, 2, 3], ["0", "old"])
    write_run(tmp_path, [30], ["new", "0"], start_step=2)
    run = shardscope.load(tmp_path, kinds="activation")
    assert [row.name for row in run.rows] == ["new", "0", "old"]
    assert run.present.tolist() == [[False, True, True]] * 2 + [[True, True, False]]
    assert run.values["mean"][:, 1].tolist() == [1, 2, 30]


def test_a_wrong_attempt_gets_an_error_that_lists_the_right_ones(tmp_path, capsys):
    write_run(tmp_path, [1])
    write_run(tmp_path, [2], start_step=1)
    for attempt, words in [(0, "from 1 to 2"), (3, "from 1 to 2"), ("1", "must be the number")]:
        with pytest.raises(ValueError, match=words):
            shardscope.load(tmp_path, attempt=attempt)
    for words, cause in [
        ([], "pass a second run"),
        (["--attempt", "1"], "where the other ends"),
        (["--attempt", "2"], "with itself"),
    ]:
        assert main(["compare", str(tmp_path), *words]) == 2 and cause in capsys.readouterr().err


def test_store_every_keeps_few_steps_and_those_around_an_alert(tmp_path):
    values = [5000 if step == 47 else 5 for step in range(1, 76)]
    reports = write_run(tmp_path, values, store_every=20)
    kept = [1, 20, 40, *range(43, 52), 60]
    assert series(tmp_path) == {step: values[step - 1] for step in kept}
    assert list(means(tmp_path, TAG)) == kept and len(reports) == 75
    assert [alert.step for alert in shardscope.load(tmp_path).alerts] == [47]


def test_store_every_keeps_the_steps_before_a_crash(tmp_path):
    job = Job(tmp_path, store_every=100)
    with pytest.raises(ArithmeticError), job.monitor:
        job.train(range(1, 21))
        job.model["0"](torch.tensor([math.nan]))
        raise ArithmeticError
    assert series(tmp_path) == {1: 1} | counting(17, 20)
    assert [alert.step for alert in shardscope.load(tmp_path).alerts] == [21]


def test_store_every_keeps_the_steps_before_a_crash_that_the_rules_are_behind(tmp_path):
    has_failed = threading.Event()

    def slow_rule(report):
        has_failed.wait()

    job = Job(tmp_path, store_every=100, alerts={"slow": slow_rule})
    with pytest.raises(ArithmeticError), job.monitor:
        for step in range(1, 21):
            job.model["0"](torch.tensor([float(step)]))
            job.monitor.step()
        threading.Timer(0.5, has_failed.set).start()
        raise ArithmeticError
    assert series(tmp_path).items() >= counting(17, 20).items()


def replicas_resumed(logdir):
    for start_step in (0, 40):
        values = [step + dist.get_rank() for step in range(start_step + 1, start_step + 51)]
        write_run(logdir, values, start_step=start_step, per_replica=True, store_every=20)


def test_each_replica_has_the_same_attempts_and_stored_steps(ranks, tmp_path):
    assert not ranks(2, replicas_resumed, tmp_path)[0].warnings
    for folder, shift in ((".", 0.5), ("replica_0", 0), ("replica_1", 1)):
        assert series(tmp_path / folder) == {n: n + shift for n in (1, 20, 40, 41, 60, 80)}
        assert resumed_by(tmp_path / folder) == {1: None, 2: 1}


@pytest.mark.parametrize(
    ("option", "value"),
    [("per_replica", "false"), ("strict", "no"), ("alerts", "false"), ("store_every", 0)],
)
def test_a_bad_option_is_refused_by_name(tmp_path, option, value):
    with pytest.raises(ValueError, match=f"{option}={value!r}"):
        Job(tmp_path, **{option: value})


@pytest.mark.parametrize("loader", ["true", "false"])
def test_the_text_tab_has_no_alert_of_a_replaced_step(tmp_path, loader):
    write_run(tmp_path, [1, math.nan, 3, 4, 5, math.nan, 7])
    write_run(tmp_path, [5, 6, 7, 8, math.nan], start_step=4)
    with tensorboard(tmp_path, f"--load_fast={loader}") as url:
        deadline, texts = time.monotonic() + 120, {}
        while 9 not in texts and time.monotonic() < deadline:
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                answer = urllib.request.urlopen(f"{url}data/plugin/text/text?run=.&tag=alerts")
                texts = {entry["step"]: entry["text"] for entry in json.load(answer)}
    assert list(texts) == [2, 5, 9]
    assert "attempt 1, step 2, nonfinite" in texts[2] and "attempt 2, step 9" in texts[9]
    assert "attempt 2 begins at step 5" in texts[5]
