"""A false alarm is a fault."""

import statistics

import pytest
from healthy import HEALTHY

import shardscope

RANDOM_TOKENS = "TheMegatronExample"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_no_alert(run_job, tmp_path, name):
    alerts, outcome = run_job(HEALTHY[name])
    alarms = [alert for alert in alerts if not alert.handled]
    assert not alarms, "\n".join(map(str, alarms))
    assert shardscope.load(tmp_path, steps=[300], stats=[]).steps.tolist() == [300]
    losses = outcome.value
    assert statistics.mean(losses[-20:]) < statistics.mean(losses[:20]) or name == RANDOM_TOKENS
