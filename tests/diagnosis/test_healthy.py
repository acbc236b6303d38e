"""A false alarm is a fault."""

import statistics

import pytest
from healthy import HEALTHY

import shardscope
import tensor_parallel

RANDOM_TOKENS = "TheMegatronExample"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", list(HEALTHY)[::-1])  # The longest runs first.
def test_a_healthy_run_raises_no_alert(run_job, tmp_path, name):
    alerts, outcome = run_job(HEALTHY[name])
    alarms = [alert for alert in alerts if not alert.handled]
    assert not alarms, "\n".join(map(str, alarms))
    assert shardscope.load(tmp_path, steps=[300], stats=[]).steps.tolist() == [300]
    losses = outcome.value
    assert statistics.mean(losses[-20:]) < statistics.mean(losses[:20]) or name == RANDOM_TOKENS


def train_the_example(logdir):
    training = tensor_parallel.Training(layers=2)
    kinds = [
        "activation",
        "activation_grad",
        "weight",
        "weight_grad",
        "update",
        "exp_avg",
        "exp_avg_sq",
    ]
    monitor = shardscope.watch(training.model, training.optimizer, logdir=logdir, kinds=kinds)
    with monitor:
        return [loss for _, loss in training.steps(200, monitor)]


def test_the_example_learns_and_raises_no_alert_with_updates_and_state(ranks, tmp_path):
    outcome = ranks(2, train_the_example, tmp_path)[0]
    assert outcome.value[-1] < outcome.value[0] / 2 and not outcome.warnings
