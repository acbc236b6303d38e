"""The rule ``expert_output``: an expert whose output runs away from its layer's, or fades.

The loss may hide the first, and the counts of tokens hide both. An expert with next to no tokens is
left to ``dead_experts``. Early in training, healthy experts grow at very different rates. So an
expert has to stand out from the others' spread too, and one that only lags has not faded.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, require_patience, with_advice, worst_layers
from shardscope.core import kinds
from shardscope.core.messages import name_numbers
from shardscope.core.patterns import ancestors_of
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Ints, Mask

_NORMAL_LOAD = 0.1
"""The share of an even load from which an expert is judged."""
_FEWEST_EXPERTS = 3
_SPREADS = 3
"""The limit widens by so many times the experts' median distance, which is two deviations."""
_RUNS_AWAY = (
    "nothing bounds that expert's activations, and its weights keep growing",
    "its weights in Run.per_expert, and consider clamping the activations inside the experts",
)
_FADES = (
    "that expert's weights have decayed or its activations are dead, though it still gets tokens",
    "its weights and their gradients in Run.per_expert, and the weight decay",
)


class _Finding(NamedTuple):
    distance: float
    name: str
    seen: str
    details: list[str]
    advice: tuple[str, str]


class _Layer:
    """How long each expert has been far from the others, and which have been reported."""

    def __init__(self, experts: int, first_step: int) -> None:
        self.first_step = first_step
        self.streaks: Ints = np.zeros(experts, np.int64)
        self.since: Ints = np.zeros(experts, np.int64)
        self.is_reported: Mask = np.zeros(experts, bool)
        self.highest: Floats = np.full(experts, np.nan)
        """Each expert's largest rms. It starts at the first median, if that is higher."""


class ExpertOutput:
    """The rule. An expert is ``factor`` times above or below the median of the others in its
    layer, at ``patience`` measured steps in a row.
    """

    runs_on_stored_steps = True

    def __init__(self, factor: float = 10.0, patience: int = 3) -> None:
        if not factor > 1:
            raise ValueError("factor must be above 1")
        self._limit = math.log(factor)
        self._patience = require_patience(patience)
        self._layers: dict[str, _Layer] = {}

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        if kinds.EXPERT_OUTPUT not in step.measured_kinds or context.is_nonfinite:
            return []
        rows, by_member = step.plan.logged.rows, step.contents.values.by_member
        loads = {rows[n].name: by_member[n] for n in by_member if rows[n].kind == kinds.EXPERT_LOAD}
        findings = []
        for row, rms in sorted(by_member.items()):
            kind, name, *_ = rows[row]
            if kind == kinds.EXPERT_OUTPUT:
                finding = self._judge(step.number, name, rms, _loads_of(name, len(rms), loads))
                findings += [finding] if finding else []

        findings.sort(key=lambda finding: -finding.distance)
        alerts = []
        for (_, name, seen, details, advice), others in worst_layers(findings):
            message = with_advice(f"in {name}{others}, {seen}", *advice, details)
            alerts.append(
                Alert(step.number, "expert_output", kinds.EXPERT_OUTPUT, name, (), message)
            )
        return alerts

    def _judge(self, step: int, name: str, rms: Floats, loads: Floats | None) -> _Finding | None:
        layer = self._layers.get(name)
        if layer is None or len(layer.streaks) != len(rms):
            layer = self._layers[name] = _Layer(len(rms), step)
        is_judged = np.isfinite(rms)
        if loads is not None:
            is_judged &= loads >= _NORMAL_LOAD * loads.mean()
        if is_judged.sum() < _FEWEST_EXPERTS:
            return None
        medians = np.full(len(rms), np.nan)
        medians[is_judged] = _medians_of_others(rms[is_judged])
        is_judged &= medians > 0  # Experts that start at zero all grow from there.
        if not is_judged.any():
            return None
        if np.isnan(layer.highest).all():
            layer.highest = medians.copy()
        layer.highest[is_judged] = np.fmax(layer.highest, rms)[is_judged]
        with np.errstate(all="ignore"):
            distances = np.where(is_judged, np.log(rms / medians), 0.0)
            has_fallen = ~(np.log(layer.highest / rms) <= self._limit)

        spread = np.median(abs(distances[is_judged]))
        is_far = abs(distances) > self._limit + _SPREADS * spread
        is_far &= (distances > 0) | has_fallen
        layer.since[is_far & (layer.streaks == 0)] = step
        layer.streaks[is_judged] = np.where(is_far, layer.streaks + 1, 0)[is_judged]
        layer.is_reported &= ~is_judged | (abs(distances) > self._limit / 2)
        is_new = is_far & (layer.streaks >= self._patience) & ~layer.is_reported
        if not is_new.any():
            return None
        # Experts that have gone the other way are named at the next step.
        worst = int(np.where(is_new, abs(distances), -1).argmax())
        is_new &= np.sign(distances) == np.sign(distances[worst])
        layer.is_reported |= is_new

        has_run_away = distances[worst] > 0
        seen = f"the output of expert {worst} of {len(rms)} has"
        seen += " run away" if has_run_away else " faded"
        size = (
            f"Its rms is {rms[worst]:.3g}, or {rms[worst] / medians[worst]:.3g} times the other"
            " experts' median"
        )
        if layer.since[worst] == layer.first_step:
            size += " from the first measured step on, as in some pretrained models"
        else:
            size += f", since step {layer.since[worst]}"
        details = [size]
        if loads is not None:
            details.append(f"It gets {loads[worst] / loads.mean():.2g} times an even load")
        alike = [expert for expert in np.flatnonzero(is_new).tolist() if expert != worst]
        if alike:
            details.append(f"The same goes for {name_numbers('expert', alike)}")
        advice = _RUNS_AWAY if has_run_away else _FADES
        return _Finding(abs(distances[worst]), name, seen, details, advice)


def _medians_of_others(values: Floats) -> Floats:
    """For each value, the middle one of all the others. Of two in the middle, it is the nearer, so
    that one odd expert among three does not make another look odd.
    """
    ordered, places = np.sort(values), np.argsort(np.argsort(values))
    middles = [(len(values) - 2) // 2, (len(values) - 1) // 2]
    lower, upper = (ordered[middle + (places <= middle)] for middle in middles)
    return np.clip(values, lower, upper)


def _loads_of(name: str, experts: int, by_router: dict[str, Floats]) -> Floats | None:
    """The loads of the one router in the nearest module around the experts that has any."""
    around = sorted(ancestors_of(name), key=len, reverse=True)
    for prefix in [*(f"{module}." for module in around), ""]:
        found = [loads for router, loads in by_router.items() if router.startswith(prefix)]
        if found:
            return found[0] if len(found) == 1 and len(found[0]) == experts else None
    return None
