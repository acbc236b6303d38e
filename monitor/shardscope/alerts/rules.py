"""The ``alerts`` option, and running the rules that it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardscope.alerts.builtin.attention_logit import AttentionLogit
from shardscope.alerts.builtin.dead_experts import DeadExperts
from shardscope.alerts.builtin.expert_output import ExpertOutput
from shardscope.alerts.builtin.gradient_mismatch import GradientMismatch
from shardscope.alerts.builtin.identical_ranks import IdenticalRanks
from shardscope.alerts.builtin.loop_faults import (
    LeakedGradient,
    LeftInEval,
    RecomputeDiffers,
    StaleAutocast,
)
from shardscope.alerts.builtin.nonfinite import NonFinite
from shardscope.alerts.builtin.not_learning import NotLearning
from shardscope.alerts.builtin.rank_outlier import RankOutlier
from shardscope.alerts.builtin.replica_drift import ReplicaDrift
from shardscope.alerts.builtin.resume import Resume
from shardscope.alerts.builtin.spike import Spike
from shardscope.alerts.builtin.trend import Trend
from shardscope.alerts.context import AlertContext, Past, Rule, RuleWithHistory, RunFacts
from shardscope.alerts.exclusion import Exclusion
from shardscope.alerts.history import StoredRun, stored_runs
from shardscope.alerts.kept_inputs import InputFetcher
from shardscope.alerts.weight_rows import WeightRows
from shardscope.core.messages import Messages
from shardscope.core.patterns import list_of_strings
from shardscope.core.report import Alert, Report
from shardscope.core.steps import AskRank, FetchRankRows
from shardscope.merge.merger import MergedStep
from shardscope.storage.format import RunError

BUILT_IN: dict[str, Callable[..., Rule]] = {
    "replica_drift": ReplicaDrift,
    "nonfinite": NonFinite,
    "resume": Resume,
    "recompute_differs": RecomputeDiffers,
    "stale_autocast": StaleAutocast,
    "left_in_eval": LeftInEval,
    "leaked_gradient": LeakedGradient,
    "attention_logit": AttentionLogit,
    "dead_experts": DeadExperts,
    "expert_output": ExpertOutput,
    "trend": Trend,
    "spike": Spike,
    "rank_outlier": RankOutlier,
    "identical_ranks": IdenticalRanks,
    "gradient_mismatch": GradientMismatch,
    "not_learning": NotLearning,
}
"""The rules in the order in which they run: a cause comes before what it can cause."""

EXCLUDE = "exclude"
_ROWS_ARE_KNOWN = 8
"""After so many measured steps, an exclusion that matches no row is taken for a typo."""
Settings = Mapping[str, Any]
"""The rules that are on, each with a built-in one's thresholds or the user's function."""


def parse(option: object) -> Settings:
    """Check the ``alerts`` option. A function under a built-in rule's name replaces that rule."""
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
        if callable(value):
            settings[str(name)] = value
        elif name not in BUILT_IN:
            raise ValueError(
                f"alerts has no rule {name!r}; choose from {', '.join(BUILT_IN)}, or give a"
                " function of the report to add one"
            )
        elif value is False:
            del settings[name]
        elif value is not True:
            settings[name] = _checked_thresholds(name, value)
    return settings


def built_in(settings: Settings) -> list[str]:
    """The names of the built-in rules that are on, in the order in which they run."""
    return [name for name in BUILT_IN if name in settings and not callable(settings[name])]


def evidence_for(settings: Settings) -> frozenset[str]:
    """The names of the evidence that the hooks have to take for the rules that are on."""
    names: set[str] = set()
    for rule in built_in(settings):
        names.update(getattr(BUILT_IN[rule], "evidence", ()))
    return frozenset(names)


def thresholds_of(name: str) -> list[str]:
    return [*inspect.signature(BUILT_IN[name]).parameters, EXCLUDE]


def _checked_thresholds(name: str, given: Any) -> dict[str, Any]:
    try:
        thresholds = {**given}
        if EXCLUDE in thresholds:
            thresholds[EXCLUDE] = list_of_strings(EXCLUDE, thresholds[EXCLUDE])
        _build(name, thresholds)
    except (TypeError, ValueError) as error:
        known = ", ".join(thresholds_of(name))
        text = f"alerts[{name!r}]={given!r} must be False or a dict of its thresholds: {known}"
        if isinstance(error, ValueError):
            text += f" ({error})"
        raise ValueError(text) from None
    return thresholds


def _build(name: str, thresholds: Mapping[str, Any]) -> Rule:
    return BUILT_IN[name](**{key: value for key, value in thresholds.items() if key != EXCLUDE})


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
            alerts.append(item.with_plain_types())  # A bad one fails here, in its own rule.
        before, self._lasting = self._lasting, {(alert.kind, alert.name) for alert in alerts}
        return [alert for alert in alerts if (alert.kind, alert.name) not in before]


class RuleRunner:
    """The runner of the rules that are on. A rule that raises loses only its alerts of a step."""

    def __init__(self, settings: Settings, run: RunFacts, messages: Messages) -> None:
        self._settings = settings
        self._run = run
        self._messages = messages
        self._weights = WeightRows()
        self._inputs = None if run.inputs_prefix is None else InputFetcher(run.inputs_prefix)
        self._steps = 0
        self._user_rules: dict[str, Rule] = {}
        for name, setting in settings.items():
            if callable(setting):
                self._user_rules[name] = FunctionRule(name, setting)
        self._exclusions = {
            name: Exclusion(settings[name].get(EXCLUDE, ())) for name in built_in(settings)
        }
        self._selection: object = None
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._forget_history()
        self._past = Past()

    def _forget_history(self) -> None:
        settings = self._settings
        self._rules = {name: _build(name, settings[name]) for name in built_in(settings)}

    def check(
        self,
        step: MergedStep,
        skips_overflows: bool,
        fetch_rank_rows: FetchRankRows,
        ask_rank: AskRank = lambda question: None,
    ) -> Report:
        """Run all rules, and return the step's report."""
        previous = self._past.previous_number
        if previous is not None and step.number < previous:  # get_step= has shown a rollback.
            self._begin_attempt()
        selection = step.contents.settings.selection
        if self._selection not in (None, selection):  # The totals are of other tensors now.
            self._forget_history()
        self._selection = selection
        past = self._past
        stored: list[StoredRun] = []
        if self._rules:
            self._weights.update(step.plan.rows)
            if past.previous_number is None:
                stored = self._recall(step)
        context = AlertContext(
            step, self._run, self._weights, past, stored, skips_overflows, fetch_rank_rows, ask_rank
        )
        self._run_built_in(step, context)
        if self._inputs is not None:
            with self._messages.guard("an alert's inputs could not be fetched"):
                self._inputs.fetch(context)
        self._steps += 1
        if self._steps == _ROWS_ARE_KNOWN:
            self._warn_of_idle_exclusions(step)
        past.previous_number, past.was_nonfinite = step.number, context.is_nonfinite
        for name, rule in self._user_rules.items():
            with self._messages.guard(f"the alert rule {name!r} raised"):
                context.alerts += rule.check(context)
        return context.report()

    def _recall(self, step: MergedStep) -> list[StoredRun]:
        """Open what a resumed run has stored, and give the rules their history back."""
        rules = self._rules.values()
        with_history = [rule for rule in rules if isinstance(rule, RuleWithHistory)]
        is_needed = with_history or any(getattr(rule, "reads_stored_runs", False) for rule in rules)
        if self._run.logdir is None or step.number <= 1 or not is_needed:
            return []
        stored = []
        with self._messages.guard("the stored steps could not be recalled"):
            try:
                stored = stored_runs(self._run.logdir, step)
                for position in stored[0].worth_remembering() if stored else ():
                    parts = stored[0].parts_at(position)
                    for rule in with_history:
                        rule.remember(int(stored[0].steps[position]), parts, step.plan)
            except (OSError, RunError) as error:
                self._messages.warn(
                    f"the stored steps cannot be read ({error}), so the alert rules cannot check"
                    " that this attempt continues them"
                )
                return []
        return stored

    def _warn_of_idle_exclusions(self, step: MergedStep) -> None:
        for name, exclusion in self._exclusions.items():
            for text in exclusion.unmatched(step.plan) if exclusion.patterns else ():
                self._messages.warn(f"in alerts[{name!r}], {EXCLUDE}={text}")

    def _run_built_in(self, step: MergedStep, context: AlertContext) -> None:
        known = step.without(step.is_left_out)
        for name, rule in self._rules.items():
            with self._messages.guard(f"the alert rule {name!r} raised"):
                exclusion = self._exclusions[name]
                seen = step if getattr(rule, "reads_left_out_rows", False) else known
                context.step = exclusion.applied_to(seen)
                for alert in rule.check(context):
                    if not (alert.name and exclusion.covers(alert.kind, alert.name)):
                        context.alerts.append(alert)
        context.step = step
