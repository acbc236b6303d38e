"""Score the alert rules on the corpus: ``make score``, perhaps with ``RECIPES=``."""

import concurrent.futures
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from corpus import packing
from corpus.catalogue import JUNK_STEP, NAN_STEP, RATE_STEP, RECIPES, RUNS
from shardscope.alerts import replay, rules
from shardscope.storage.reader import Store

RATE_SHOWS_WITHIN = 10
"""The steps after a change of the rate within which it has to be reported."""


class Score(NamedTuple):
    steps: int
    """Of the healthy run."""
    false_alarms: list
    handled: int
    junk: object
    """The alert that names each fault at its step, or None."""
    rate: object
    nan: object
    rate_from_start: object
    repeats: int
    """The further alerts of the two runs with faults, once the rate is too high."""

    def line(self):
        found = [self.junk, self.rate, self.nan, self.rate_from_start]
        steps = [str(alert.step) if alert else "missed" for alert in found]
        return [self.steps, len(self.false_alarms), self.handled, *steps, self.repeats]


def alerts_of(name, scenario):
    """The run's steps, and its alerts: replayed, and as stored for the rules that cannot be."""
    with tempfile.TemporaryDirectory() as folder:
        packing.unpack(RUNS / f"{name}.{scenario}.npz.xz", Path(folder) / "run")
        store = Store.open(Path(folder) / "run")
        alerts = replay.replay(store, rules.parse(True))
    for alert in store.alerts:
        is_live_only = alert.rule == "not_learning" and "all zeros" not in alert.message
        if is_live_only or replay.needs_live_run(alert.rule):
            alerts.append(alert)
    return len(store.steps), sorted(alerts, key=lambda alert: alert.step)


def score(name):
    steps, healthy = alerts_of(name, "healthy")
    false_alarms = [alert for alert in healthy if not alert.handled]
    known = {(alert.step, alert.rule) for alert in false_alarms}
    incidents, too_fast = (
        [alert for alert in alerts_of(name, scenario)[1] if not alert.handled]
        for scenario in ("incidents", "high_rate")
    )
    incidents = [alert for alert in incidents if (alert.step, alert.rule) not in known]

    def first(alerts, rules, steps):
        return next((one for one in alerts if one.rule in rules and one.step in steps), None)

    junk = first(incidents, ["spike"], [JUNK_STEP])
    rate = first(incidents, ["spike", "trend"], range(RATE_STEP, RATE_STEP + RATE_SHOWS_WITHIN))
    in_layer = [alert for alert in incidents if alert.name == RECIPES[name].faulty_module]
    nan = first(in_layer, ["nonfinite"], [NAN_STEP])
    from_start = first(too_fast, ["spike", "trend", "nonfinite"], range(1000))
    later = [alert for alert in incidents if alert.step >= RATE_STEP] + too_fast
    repeats = len([alert for alert in later if alert not in (rate, nan, from_start)])
    handled = len(healthy) - len(false_alarms)
    return Score(steps, false_alarms, handled, junk, rate, nan, from_start, repeats)


def main(names):
    titles = ["", "steps", "false", "handled", "junk", "rate", "NaN", "from start", "repeats"]
    print("".join(f"{title:>12}" for title in titles).rjust(112))
    with concurrent.futures.ProcessPoolExecutor() as pool:
        for name, result in zip(names, pool.map(score, names), strict=True):
            print(f"{name:16}" + "".join(f"{cell:>12}" for cell in result.line()))
            for alert in result.false_alarms:
                print(f"    {alert}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(RECIPES))
