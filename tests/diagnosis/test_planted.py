"""Each planted fault raises one alert, of the right rule, with the right tensor and ranks."""

import fnmatch
import pathlib
import re
import warnings

import pytest
from planted import FAULTS, MISSED

CHAT_PREVIEW, WITHOUT_NAME = 160, 110
# Not read from the library, so that a rule which is added later may find any missed fault.
RULES_WITH_KNOWN_SUBJECTS = {
    "attention_logit",
    "dead_experts",
    "gradient_mismatch",
    "identical_ranks",
    "nonfinite",
    "not_learning",
    "rank_outlier",
    "replica_drift",
    "resume",
    "spike",
    "trend",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_once(run_job, name):
    job, expected = FAULTS[name]
    alerts, _ = run_job(job)
    found = [(alert.rule, alert.name, alert.ranks) for alert in alerts]
    assert found == [expected[:3]], "\n".join(map(str, alerts))
    [alert] = alerts
    assert expected.words in alert.message
    headline, *_, cause, check = str(alert).splitlines()
    assert len(headline) <= CHAT_PREVIEW and len(headline) - len(alert.name) <= WITHOUT_NAME
    assert cause.startswith("    Likely cause: ") and check.startswith("    Check ")
    assert expected.begins <= alert.step <= (expected.by_step or job.steps)


@pytest.mark.parametrize("name", MISSED)
def test_a_missed_fault_is_not_blamed_on_something_else(run_job, name):
    job, allowed = MISSED[name]
    alerts, _ = run_job(job)
    assert len(alerts) <= 1, "\n".join(map(str, alerts))
    for alert in alerts:
        assert alert.rule not in RULES_WITH_KNOWN_SUBJECTS - {allowed.rule}, alert
        assert not alert.name or fnmatch.fnmatchcase(alert.name, allowed.names), alert
        assert alert.step >= allowed.begins, alert
        warnings.warn(f"{name} is found, so it can become a @fault: {alert}", stacklevel=1)


def test_the_docs_claim_no_more_than_is_found():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "alerts.md").read_text()
    found, planted = map(int, re.search(r"(\d+) of (\d+) planted faults", page).groups())
    assert found <= len(FAULTS) and planted == len(FAULTS) + len(MISSED)
