"""Each planted fault raises one alert, of the right rule, with the right tensor and ranks."""

import pathlib

import pytest
from planted import FAULTS, MISSED


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_once(run_job, name):
    job, expected = FAULTS[name]
    alerts, _ = run_job(job)
    found = [(alert.rule, alert.name, alert.ranks) for alert in alerts]
    assert found == [expected[:3]], "\n".join(map(str, alerts))
    [alert] = alerts
    assert expected.words in alert.message
    assert "Likely cause: " in alert.message and "Check " in alert.message
    assert alert.step <= (expected.by_step or job.steps)


@pytest.mark.parametrize("name", MISSED)
def test_a_fault_that_the_docs_call_missed_is(run_job, name):
    assert run_job(MISSED[name])[0] == ()


def test_the_docs_give_this_score():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "alerts.md").read_text()
    assert f"{len(FAULTS)} of {len(FAULTS) + len(MISSED)} planted faults" in page
