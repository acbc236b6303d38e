"""What the logging rank warns of: rows that are left out or missing, and why."""

from __future__ import annotations

import numpy as np

from shardscope.core import kinds
from shardscope.core.layout import Expected
from shardscope.core.messages import OLD_TORCH, Messages, count_of, name_some
from shardscope.core.patterns import module_of
from shardscope.core.report import TOTALS
from shardscope.core.rows import is_of_expert
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

_BYPASSED = (
    "A module is not seen when it is run through forward(), when its parent or a fused operation"
    " uses its weights without calling it, when it was captured into a CUDA graph before watch(),"
    " or when it was compiled and run before watch(), which torch.compiler.reset() undoes"
)
_NO_ATTENTION = (
    "it needs to be among kinds=, and a watched module has to call scaled_dot_product_attention or"
    " a known framework's attention. Before a softmax of your own, call"
    " monitor.observe(self, scores, attention=True, mask=visible)"
)
NO_ROWS = {
    kinds.ATTENTION_LOGIT: _NO_ATTENTION,
    kinds.ATTENTION_ENTROPY: _NO_ATTENTION,
    kinds.EXPERT_LOAD: (
        "no watched router of Megatron, torchtitan, transformers or DeepSpeed has run, or kinds="
        " lacks it. In a router of your own, call monitor.observe(self, choices, experts=...)"
    ),
    kinds.EXPERT_OUTPUT: (
        "no watched experts of Megatron, torchtitan or transformers have run, nor any in a"
        " ModuleList or ModuleDict that is named experts"
    ),
}
"""Why a kind may have no row at all."""


def _heads_without_values(step: MergedStep) -> list[str]:
    """Find the heads that only other passes than training's have called, such as generation."""
    if kinds.ACTIVATION not in step.measured_kinds:
        return []
    has_value = step.parts.has_elements() | step.parts.is_missed()
    called, trained = set(), set()
    for number, spec in enumerate(step.plan.rows.index):
        if spec.kind == kinds.ACTIVATION and step.layout.modules.get(spec.name) is Expected.ALWAYS:
            called.add(spec.name)
            if has_value[number] or spec.reason:
                trained.add(spec.name)
    return sorted(called - trained)


class RowWarnings:
    """The warnings about a run's rows, each of which is given once."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._unchecked: set[str] = set()
        """The kinds that have not been due since the settings last changed."""
        self._fingerprint: int | None = None
        self._left_out: set[tuple[str, str]] = set()

    def review(self, step: MergedStep) -> None:
        settings = step.contents.settings
        if settings.fingerprint != self._fingerprint:
            self._fingerprint, self._unchecked = settings.fingerprint, set(settings.kinds)
        first_due = self._unchecked & step.measured_kinds
        self._unchecked -= first_due
        if first_due.intersection(kinds.OUTPUTS):
            self._warn_of_bypassed_modules(step)
        if first_due:
            self._warn_of_kinds_without_rows(step, first_due)
        self._warn_of_rows_left_out(step)
        self._warn_of_missing_histograms(step)

    def silent_modules(self, step: MergedStep) -> list[str]:
        """The watched modules that have given no tensor."""
        if set(step.contents.settings.kinds).isdisjoint(kinds.OUTPUTS):
            return []
        index = step.plan.rows.index
        seen = {module_of(spec.name) for spec in index if spec.kind in kinds.FLOWING}
        return [name for name in _watched_modules(step) if name not in seen]

    def _warn_of_bypassed_modules(self, step: MergedStep) -> None:
        silent = self.silent_modules(step)
        if self._messages.has_said(OLD_TORCH):
            return
        if silent and len(silent) == len(_watched_modules(step)):
            self._messages.warn(
                f"no module's hook has fired, so no activation is logged. {_BYPASSED}"
            )
            return
        trained = set()
        for spec, squares in zip(step.plan.rows.index, step.parts[f.SQUARES], strict=True):
            if spec.kind == kinds.WEIGHT_GRAD and squares:
                trained.add(spec.name.rpartition(".")[0])
        missing = list(filter(step.contents.settings.watches, _heads_without_values(step)))
        for name in silent:
            expected = step.layout.modules[name]
            if expected is Expected.ALWAYS or (expected is Expected.IF_TRAINED and name in trained):
                missing.append(name)
        if missing:
            self._messages.warn(
                f"{count_of(len(missing), 'module')} had weights, but their hooks never fired, so"
                f" their activations are missing: {name_some(missing)}. {_BYPASSED}. To log a"
                " tensor that no module returns, pass it to monitor.observe()"
            )

    def _warn_of_kinds_without_rows(self, step: MergedStep, due: set[str]) -> None:
        missing = due - {spec.kind for spec in step.plan.rows.index}
        if not any(map(is_of_expert, _watched_modules(step))):  # One list may serve dense models.
            missing -= {kinds.EXPERT_LOAD, kinds.EXPERT_OUTPUT}
        when = f"step {step.number}" if step.contents.settings.revision else "the first step"
        for kind, reason in NO_ROWS.items():
            if kind in missing:
                self._messages.warn(f"{when} has no row of {kind}: {reason}", key=reason)

    def _warn_of_rows_left_out(self, step: MergedStep) -> None:
        by_reason: dict[str | None, list[tuple[str, str]]] = {}
        for number in np.flatnonzero(step.contents.values.scalars.is_missed()).tolist():
            kind, name, *_ = step.plan.logged.rows[number]
            if (kind, name) not in self._left_out:
                self._left_out.add((kind, name))
                by_reason.setdefault(step.why_left_out(number), []).append((kind, name))
        for reason, rows in by_reason.items():
            text = "left out " + name_some([f"{kind} {name}" for kind, name in rows])
            affected = {kind for kind, _ in rows}
            totals = [f"model/{tag}" for tag, kind in TOTALS.items() if kind in affected]
            if totals:
                text += f", and so {' and '.join(totals)}"
            self._messages.warn(
                f"{text}: {reason}. explain() lists every such row", key=("left out", reason)
            )

    def _warn_of_missing_histograms(self, step: MergedStep) -> None:
        values, logged = step.contents.values, step.plan.logged
        wanted = logged.row_of[step.plan.has_histogram]
        if not len(wanted):
            return
        missing = np.setdiff1d(wanted[wanted >= 0], values.vector_rows)
        missing = missing[values.scalars[f.COUNT][missing] > 0]
        if len(missing):
            names = [f"{logged.rows[n].kind} {logged.rows[n].name}" for n in missing]
            self._messages.warn(
                f"no histogram of {name_some(names)} at steps where the loss is divided by a"
                " number, such as that of tokens or of replicas, that was not known when the"
                " gradient was binned",
                key="histograms",
            )


def _watched_modules(step: MergedStep) -> list[str]:
    return list(filter(step.contents.settings.watches, step.layout.modules))
