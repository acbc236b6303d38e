"""What a comparison has covered, in the words of both the command and the tab."""

from __future__ import annotations

from shardscope.analysis.compare import Comparison, Pair
from shardscope.core.messages import count_of

_LISTED = 8


def scope(pair: Pair) -> str:
    """Say what is compared, as in ``16 rows over 5 steps``."""
    steps = count_of(len(pair.steps) - pair.shared_steps, "step")
    text = f"{count_of(len(pair.rows), 'row')} over {steps}"
    if pair.shared_steps:
        text += f" after step {pair.steps[pair.shared_steps - 1]}, where the attempts part"
    return text


def verdict(pair: Pair, result: Comparison) -> str:
    if result.first_few:
        first = result.first_few[0]
        return f"DIFFERENT, first at step {first.step}, in {first.kind} {first.name}"
    if pair.has_losses:
        return f"UNKNOWN: a run is damaged. What can be read is the same: {scope(pair)}."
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


def unpaired(result: Comparison) -> list[str]:
    if not result.unpaired:
        return []
    return [f"At common steps, only one run has a value for {count_of(result.unpaired, 'tensor')}."]
