"""What a stored run comes to, in a few lines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.analysis import vitals
from shardscope.core.messages import count_of, name_ranks
from shardscope.core.report import Alert
from shardscope.storage.reader import Store

_HEADLINES = {
    "nonfinite": "a NaN or an infinity has appeared",
    "trend": "the model is diverging or collapsing",
    "resume": "the run was not resumed soundly",
    "replica_drift": "replicas have drifted apart",
    "gradient_mismatch": "the optimizer gets wrong gradients",
    "recompute_differs": "a checkpoint recomputes other values than the forward pass had",
    "leaked_gradient": "one network's loss leaks into another's gradients",
    "stale_autocast": "the forward pass uses stale weights",
    "left_in_eval": "the model is trained in eval mode",
    "identical_ranks": "ranks that should differ are identical",
    "not_learning": "some weights are not learning",
    "attention_logit": "attention logits are growing too large",
    "dead_experts": "some experts get no tokens",
    "expert_output": "an expert's output has run away or faded",
    "rank_outlier": "one replica is far from its peers",
    "spike": "a value has jumped",
}
"""The headline of each rule, the gravest first."""
_HANDLED = {
    "nonfinite": "overflows that the loss scaler has handled",
    "spike": "jumps of the gradient that clipping has absorbed",
}
_SAMPLED_STEPS = 24
_LOSS_RISE = 2.0


def by_gravity(alerts: Sequence[Alert], store: Store) -> list[Alert]:
    """Sort alerts: first the one that the job stopped at, then the first of each rule (so that many
    spikes hide nothing), and last those that a loss scaler or clipping has handled.
    """
    fatal = None if store.unfinished is None else store.unfinished.alert
    gravity = {rule: place for place, rule in enumerate(_HEADLINES)}
    firsts = {(alert.rule, alert.handled): alert for alert in reversed(alerts)}

    def key(alert: Alert) -> tuple[int, ...]:
        is_repeat = alert is not firsts[alert.rule, alert.handled]
        return alert != fatal, alert.handled, is_repeat, gravity.get(alert.rule, len(gravity))

    return sorted(alerts, key=key)


def verdict(store: Store) -> list[str]:
    """Sum up a run in a few lines, the most important first."""
    alerts = [alert for alert in by_gravity(store.alerts, store) if not alert.handled]
    lines = []
    if alerts:
        lines.append(_headline(alerts[0]))
        earliest = min(alerts, key=lambda alert: alert.step)
        if earliest.step < alerts[0].step:
            lines.append(f"before that, {_headline(earliest)}")
    unfinished = store.unfinished
    if unfinished is not None:
        lines.append(f"the job stopped within step {unfinished.step}")
    elif store.has_failed:
        lines.append(f"an exception ended the job after step {store.steps[-1]}")
    # A loss can be NaN while every tensor is finite, as when all labels are masked.
    if len(store.steps) and not any(alert.rule == "nonfinite" for alert in store.alerts):
        step = vitals.nonfinite_loss_step(store)
        if step is not None:
            lines.append(f"the loss is NaN or infinite at step {step}")
    rise = _rise_of_loss(store) if len(store.steps) else None
    if rise is not None:
        lines.append(rise)
    if store.damage.has_losses:
        lines.append("the run's files are damaged, so alerts may be missing")
    lines += store.notices
    if not alerts:
        steps = count_of(len(store.steps), "stored step")
        handled = " and ".join(
            dict.fromkeys(_HANDLED.get(alert.rule, "handled ones") for alert in store.alerts)
        )
        lines.append(f"no rule has raised an alert in {steps}{handled and f', but for {handled}'}")
    return lines


def _headline(alert: Alert) -> str:
    text = _HEADLINES.get(alert.rule, "a rule of your own has raised an alert")
    where = [f"step {alert.step}"]
    if alert.name:
        where.append(f"{alert.kind} {alert.name}")
    if alert.ranks:
        where.append(name_ranks(alert.ranks))
    return f"{text} ({alert.rule}: {', '.join(where)})"


def _rise_of_loss(store: Store) -> str | None:
    """Describe a loss that ends well above its start. Noise around a small loss is no rise."""
    sampled = vitals.read_vitals(store, vitals.throughout(store, _SAMPLED_STEPS))
    is_usable = sampled.loss.present & np.isfinite(sampled.loss.values)
    losses = sampled.loss.values[is_usable]
    if len(losses) < 6:
        return None
    first, last = np.median(losses[:3]), np.median(losses[-3:])
    first = min(first, losses[0])
    if not last > _LOSS_RISE * first > 0:
        return None
    return f"the loss has risen from {losses[0]:.3g} to {last:.3g}"
