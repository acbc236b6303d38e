"""``new_alerts`` gives every rank the same alerts at the same step, and never hangs."""

import math
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import shardscope
from support.loops import take_step, unit


def watch_replicas(logdir, **options):
    model, optimizer = unit()
    group = shardscope.ProcessGroup(dp_degree=dist.get_world_size())
    monitor = shardscope.watch(
        model, optimizer, logdir=logdir, group=group, kinds="activation", **options
    )
    return model, optimizer, monitor


def slow_rule(report):
    time.sleep(0.05)
    return "it is step 8" if report.step == 8 else None


def collect(logdir, every, asking_ranks, alerts):
    """The last rank has a NaN at step 4. Only the logging rank has the user's rule."""
    if dist.get_rank() == 0:
        alerts = {**alerts, "mine": slow_rule}
    model, optimizer, monitor = watch_replicas(logdir, every=every, alerts=alerts, strict=True)
    found = []
    for step in range(1, 17):
        is_bad = step == 4 and dist.get_rank() == dist.get_world_size() - 1
        take_step(model, optimizer, math.nan if is_bad else 1 + dist.get_rank())
        time.sleep(0.01 * dist.get_rank())
        if dist.get_rank() in asking_ranks:
            found += [(step, alert) for alert in monitor.new_alerts()]
    monitor.close()
    return found


@pytest.mark.parametrize(("size", "asking_ranks"), [(1, [0]), (3, [0, 1, 2]), (2, [1])])
@pytest.mark.parametrize(("every", "steps"), [(1, [6, 10]), (4, [12, 16])])
def test_ranks_get_each_alert_once_two_measured_steps_later(
    ranks, tmp_path, size, asking_ranks, every, steps
):
    outcomes = ranks(size, collect, tmp_path, every, asking_ranks, {})
    stored = shardscope.load(tmp_path).alerts
    assert [(alert.step, alert.rule) for alert in stored] == [(4, "nonfinite"), (8, "mine")]
    for rank in asking_ranks:
        assert outcomes[rank].value == list(zip(steps, stored, strict=True))


def test_a_rule_of_the_users_needs_no_built_in_one(ranks, tmp_path):
    from shardscope.alerts.rules import BUILT_IN

    outcomes = ranks(2, collect, tmp_path, 1, [0, 1], dict.fromkeys(BUILT_IN, False))
    for outcome in outcomes:
        assert [(step, alert.rule) for step, alert in outcome.value] == [(10, "mine")]


def test_it_waits_for_no_step_within_the_last_two_and_closing_gives_the_rest(watch):
    may_go_on = threading.Event()

    def rule(report):
        if report.step == 2:
            may_go_on.wait()
        return shardscope.Alert(report.step, "mine", "", str(report.step), (), "")

    model, optimizer = unit()
    with watch(model, optimizer, alerts={"mine": rule}) as monitor:
        for _ in range(3):
            take_step(model, optimizer)
        try:
            assert [alert.step for alert in monitor.new_alerts()] == [1]
            assert monitor.new_alerts() == []
        finally:
            may_go_on.set()
    assert [alert.step for alert in monitor.new_alerts()] == [2, 3]


def lose_a_rank(logdir, victim, how):
    model, optimizer, monitor = watch_replicas(logdir, timeout=4 if how == "idles" else 1800)
    for step in range(1, 13):
        if step == 4 and dist.get_rank() == victim:
            monitor.flush()
            if how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            elif how == "closes":
                monitor.close()
            break
        take_step(model, optimizer, 1 + dist.get_rank())
        assert monitor.new_alerts() == []
    if how != "dies":
        dist.barrier()
    monitor.close()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("how", "warning"),
    [("dies", "logging has stopped"), ("closes", "logging has stopped"), ("idles", "has waited")],
)
def test_it_does_not_hang_when_a_rank_is_gone(ranks, tmp_path, victim, how, warning):
    survivor = ranks.outcomes(2, lose_a_rank, tmp_path, victim, how, limit=120)[1 - victim]
    assert (survivor.error, survivor.status) == (None, 0)
    assert any(warning in text for text in survivor.warnings)
