"""The ``alerts`` option, and running the rules that it names."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from shardscope.alerts.drift import ReplicaDrift
from shardscope.alerts.nonfinite import NonFinite
from shardscope.alerts.situation import Situation
from shardscope.alerts.spike import Spike
from shardscope.core.messages import Messages
from shardscope.core.report import Alert, Report


class Rule(Protocol):
    def check(self, situation: Situation) -> list[Alert]: ...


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
    if not (option is True or isinstance(option, Mapping)):
        raise ValueError(
            f"alerts={option!r} must be True, False or a dict such as {{'spike': False}}"
        )
    settings: dict[str, Any] = {name: {} for name in BUILT_IN}
    for name, value in ({} if option is True else option).items():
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
            try:
                BUILT_IN[name](**value)
            except (TypeError, ValueError) as error:
                known = ", ".join(inspect.signature(BUILT_IN[name]).parameters) or "none"
                problem = f" ({error})" if isinstance(error, ValueError) else ""
                raise ValueError(
                    f"alerts[{name!r}]={value!r} must be False or a dict of its thresholds: {known}"
                    + problem
                ) from None
            settings[name] = dict(value)
    return settings


class Watchdog:
    def __init__(self, settings: Settings, messages: Messages) -> None:
        self._rules = [
            rule(**settings[name]) for name, rule in BUILT_IN.items() if name in settings
        ]
        self._custom = {name: rule for name, rule in settings.items() if name not in BUILT_IN}
        self._messages = messages
        self._was_nonfinite = False
        self._lasting: dict[str, set[tuple[str, str]]] = {}

    def check(self, situation: Situation) -> tuple[Alert, ...]:
        situation.was_nonfinite = self._was_nonfinite
        for rule in self._rules:
            situation.alerts += rule.check(situation)
        self._was_nonfinite = any(isinstance(r, NonFinite) and r.is_active for r in self._rules)
        return tuple(situation.alerts)

    def add_custom(self, report: Report) -> Report:
        """The report, with what the user's rules have newly found in it."""
        found: list[Alert] = []
        for name, rule in self._custom.items():
            try:
                alerts = _as_alerts(name, report.step, rule(report))
            except Exception as error:
                self._messages.fault(f"the alert rule {name!r} raised", error)
                continue
            before = self._lasting.get(name, set())
            self._lasting[name] = {(alert.kind, alert.name) for alert in alerts}
            found += [alert for alert in alerts if (alert.kind, alert.name) not in before]
        return dataclasses.replace(report, alerts=(*report.alerts, *found)) if found else report


def _as_alerts(
    rule: str, step: int, result: Alert | str | Iterable[Alert | str] | None
) -> list[Alert]:
    items = [result] if isinstance(result, (Alert, str)) else result or []
    return [
        item if isinstance(item, Alert) else Alert(step, rule, "", "", (), str(item))
        for item in items
    ]
