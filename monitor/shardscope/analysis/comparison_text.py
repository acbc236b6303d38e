"""What a comparison has covered, in the words of both the command and the tab."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.analysis.compare import Comparison, Pair
from shardscope.core import kinds
from shardscope.core.messages import NEXT_LINE, count_of
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

_LISTED = 8


def scope(pair: Pair) -> str:
    """Say what is compared, as in ``16 rows over 5 steps``."""
    rows, steps = count_of(int(pair.is_chosen.sum()), "row"), count_of(len(pair.positions), "step")
    text = f"{rows} over {steps}"
    if pair.shared_steps:
        text += f" after step {pair.steps[pair.shared_steps - 1]}, where the attempts part"
    return text


def doubts(pair: Pair, result: Comparison, *, may_be_running: bool = False) -> list[str]:
    """Why two runs cannot be called the same, even if nothing differs."""
    found = ["a run is damaged"] if pair.has_losses else []
    if result.first_broken is not None:
        step, row = result.first_broken
        found.append(
            f"both runs hold a NaN or an infinity at step {step}, in {row.kind} {row.name}"
        )
    are_equally_long = pair.a.steps[-1] == pair.b.steps[-1]
    for label, store in (("A", pair.a), ("B", pair.b)):
        last, died = int(store.steps[-1]), store.unfinished
        may_be_killed = store.is_open and not (may_be_running or are_equally_long)
        if died is not None and pair.filters.takes_step(died.step):
            how = died.message.replace(NEXT_LINE, " ").removesuffix(".")
            found.append(f"{label} died: {how}")
        elif result.first_broken is None and _ends_in_nan(pair, store):
            found.append(f"{label} holds a NaN at its last step, {last}")
        elif store.has_failed and pair.filters.takes_step(last + 1):
            found.append(f"{label} died after step {last}, of an exception")
        elif may_be_killed and pair.filters.takes_step(last + 1):
            found.append(f"{label} was killed after step {last}, or is still running")
    return found


def _ends_in_nan(pair: Pair, store: Store) -> bool:
    """Whether a run has turned to NaN, even if that was after the other run's last step."""
    if not pair.filters.takes_step(int(store.steps[-1])):
        return False
    is_value = [
        row.kind not in kinds.GRADIENTS and pair.filters.takes_row(row) for row in store.rows
    ]
    last = store.read(np.array([len(store.steps) - 1]), np.flatnonzero(is_value))
    return bool(last[f.NANS].any())


def verdict(pair: Pair, result: Comparison, reasons_to_doubt: Sequence[str]) -> str:
    if result.first_few:
        first = result.first_few[0]
        return f"DIFFERENT, first at step {first.step}, in {first.kind} {first.name}"
    if reasons_to_doubt:
        return f"UNKNOWN: {'; '.join(reasons_to_doubt)}. Nothing else differs in {scope(pair)}."
    return f"SAME: {scope(pair)}."


def only_in_one(pair: Pair) -> list[str]:
    """A line for the rows, and one for the steps, that each run has and the other lacks."""
    lines = []
    for label, store in (("A", pair.a), ("B", pair.b)):
        rows, steps = pair.only_in(store)
        for noun, items in (("row", [f"{row.kind} {row.name}" for row in rows]), ("step", steps)):
            if items:
                listing = ", ".join(map(str, items[:_LISTED]))
                more = ", ..." if len(items) > _LISTED else ""
                lines.append(f"Only in {label}: {count_of(len(items), noun)}: {listing}{more}")
    return lines


def not_compared(pair: Pair, result: Comparison) -> list[str]:
    lines = []
    if result.unpaired:
        tensors = count_of(result.unpaired, "tensor")
        lines.append(f"At common steps, only one run has a value for {tensors}.")
    if len(pair.steps) == 1 and not result.different and kinds.UPDATE not in _kinds_of(pair):
        lines.append("One step shows nothing of the optimizer or its learning rate.")
    return lines


def _kinds_of(pair: Pair) -> set[str]:
    return {row.kind for row in pair.rows}
