"""The ``alerts`` option, and running the rules that it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardscope.alerts.context import AlertContext, Rule
from shardscope.alerts.drift import ReplicaDrift
from shardscope.alerts.nonfinite import NonFinite
from shardscope.alerts.spike import Spike
from shardscope.core.messages import Messages
from shardscope.core.report import Alert, Report
from shardscope.core.steps import FetchRankRows
from shardscope.merge.merger import MergedStep

BUILT_IN: dict[str, Callable[..., Rule]] = {
    "replica_drift": ReplicaDrift,
    "nonfinite": NonFinite,
    "spike": Spike,
}
"""A cause comes before what it can cause."""

Settings = Mapping[str, Any]
"""For each rule that is on: a built-in one's thresholds, or the user's function."""


def parse(option: object) -> Settings:
    if option is False or option is None:
        return {}
    if option is True:
        option = {}
    if not isinstance(option, Mapping):
        raise ValueError(
            f"alerts={option!r} must be True, False or a dict such as {{'spike': False}}"
        )
    settings: dict[str, Any] = {name: {} for name in BUILT_IN}
    for name, value in option.items():
        if name not in BUILT_IN:
            if not callable(value):
                raise ValueError(
                    f"alerts has no rule {name!r}; choose from {', '.join(BUILT_IN)}, or give a"
                    " function of the report to add one"
                )
            settings[str(name)] = value
        elif value is False:
            del settings[name]
        elif value is not True:
            _check_thresholds(name, value)
            settings[name] = dict(value)
    return settings


def _check_thresholds(name: str, thresholds: Any) -> None:
    try:
        BUILT_IN[name](**thresholds)
    except (TypeError, ValueError) as error:
        known = ", ".join(inspect.signature(BUILT_IN[name]).parameters) or "none"
        text = f"alerts[{name!r}]={thresholds!r} must be False or a dict of its thresholds: {known}"
        if isinstance(error, ValueError):
            text += f" ({error})"
        raise ValueError(text) from None


class FunctionRule:
    """A user's function of the report, as a rule. What it keeps returning is reported once."""

    def __init__(
        self, name: str, function: Callable[[Report], Alert | str | Iterable[Alert | str] | None]
    ) -> None:
        self._name = name
        self._function = function
        self._lasting: set[tuple[str, str]] = set()

    def check(self, context: AlertContext) -> list[Alert]:
        result = self._function(context.report())
        if isinstance(result, (Alert, str)):
            result = [result]
        alerts = []
        for item in result or ():
            if not isinstance(item, Alert):
                item = Alert(context.step.number, self._name, "", "", (), str(item))
            alerts.append(item)
        before, self._lasting = self._lasting, {(alert.kind, alert.name) for alert in alerts}
        return [alert for alert in alerts if (alert.kind, alert.name) not in before]


class RuleRunner:
    """Runs the rules that are on. One that raises costs only its own alerts, at that step."""

    def __init__(self, settings: Settings, messages: Messages) -> None:
        self._built_in: dict[str, Rule] = {}
        self._users: dict[str, Rule] = {}
        for name, setting in settings.items():
            if name in BUILT_IN:
                self._built_in[name] = BUILT_IN[name](**setting)
            else:
                self._users[name] = FunctionRule(name, setting)
        self._messages = messages
        self._was_nonfinite = False

    def check(
        self,
        step: MergedStep,
        skips_overflows: bool,
        fetch_rank_rows: FetchRankRows,
        release_ranks: Callable[[], None],
    ) -> Report:
        """``release_ranks`` is called as soon as no rule will fetch their rows any more."""
        context = AlertContext(step, skips_overflows, fetch_rank_rows, self._was_nonfinite)
        self._run(self._built_in, context)
        release_ranks()
        self._run(self._users, context)
        self._was_nonfinite = context.is_nonfinite
        return context.report()

    def _run(self, rules: Mapping[str, Rule], context: AlertContext) -> None:
        for name, rule in rules.items():
            with self._messages.guard(f"the alert rule {name!r} raised"):
                context.alerts += rule.check(context)
