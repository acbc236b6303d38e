"""What the tests of the trainers' integrations share."""

import pytest
import torch

import shardscope
from support.reference import read_scalars

LONGER_RUN = 70
ALERT_STEP = 2
STOP_STEP = ALERT_STEP + 2
"""The ranks learn of an alert two measured steps later."""


def planted(report):
    """A rule. A real NaN would not do, since these trainers raise on one by themselves."""
    return "something is wrong" if report.step == ALERT_STEP else None


STOPPING = {"alerts": {"planted": planted}, "stop_on": ["planted"]}


def assert_same_losses(logdir, losses):
    """``model/loss`` is the reference's at each step."""
    logged = {step: scalars["model/loss"] for step, scalars in read_scalars(logdir).items()}
    assert logged == pytest.approx(losses, rel=1e-5)


def assert_same_stages(outcomes, expected):
    """The ranks trained what the reference did, so torchtitan's faults are not taken for ours."""
    trained = set()
    for outcome in outcomes:
        its_stages = {name: expected[name] for name in outcome.value}
        torch.testing.assert_close(outcome.value, its_stages, rtol=1e-5, atol=1e-6)
        trained.update(outcome.value)
    assert trained == expected.keys()


def assert_is_quiet(logdir):
    run = shardscope.load(logdir, stats=[])
    assert len(run.steps) == LONGER_RUN and not run.alerts, "\n".join(map(str, run.alerts))
