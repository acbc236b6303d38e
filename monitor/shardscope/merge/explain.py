"""Put into words how each row was merged."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from shardscope.core import kinds
from shardscope.core.grid import RankGrid, describe_merge
from shardscope.core.patterns import Globs, split_kind, suggestion
from shardscope.core.placement import Placement
from shardscope.core.statistics import DEFAULT, STATISTICS
from shardscope.core.table import Floats
from shardscope.merge.merger import Merged
from shardscope_hooks import columns as c


def explain(
    pattern: str, step: int, merged: Merged, layout: RankGrid, silent: Collection[str]
) -> str:
    """``silent`` names the watched modules that have given no tensor."""
    kind, glob = split_kind(pattern, {*kinds.BUILT_IN, *(row.kind for row in merged.rows)})
    globs = Globs([glob])
    blocks = [
        "\n  ".join([f"{row.kind} {row.name}", *_lines(number, merged, layout)])
        for number, row in enumerate(merged.rows)
        if row.name in globs and kind in (None, row.kind)
    ]
    blocks += [
        f"activation {name}\n  missing: its hook has seen no floating-point tensor. The module is"
        " unused or returns none, or is run through forward(), a CUDA graph or code that was"
        " compiled before watch()"
        for name in silent
        if name in globs and kind in (None, kinds.ACTIVATION)
    ]
    blocks += [
        f"weight {name} on stage {stage}\n  a tied copy, counted once as {original}"
        for (name, stage), (original, _) in merged.ties.items()
        if name in globs and kind in (None, kinds.WEIGHT)
    ]
    if not blocks:
        names = list(dict.fromkeys(row.name for row in merged.rows))
        return f"No row matches {pattern!r}; {suggestion(glob, names)}."
    return "\n\n".join([f"Step {step}, on {layout}.", *blocks])


def _lines(number: int, merged: Merged, layout: RankGrid) -> Iterator[str]:
    yield from describe_merge(merged.rows[number], layout)
    if reason := merged.why_left_out(number):
        yield f"left out: {reason}"
        return
    whole = merged.table.rows[number]
    if not whole[c.COUNT]:
        yield "no value at this step: it had no elements, no gradient, or was not computed"
        return
    counted, copies = [], []
    for index in np.flatnonzero(merged.row_of == number).tolist():
        shards = merged.shards[:, index]
        shards = shards[shards[:, c.COUNT] > 0]
        verdict = merged.verdicts[index]
        if verdict is not None and verdict.placement is Placement.REPLICATED:
            copies += list(shards)
            shards = shards[:1]
        counted += list(shards)
    if len(counted) == 1:
        for stat in DEFAULT:
            each = f" (counted once, of {', '.join(_texts(stat, copies))})" if copies else ""
            yield f"{stat} = {_texts(stat, [whole])[0]}{each}"
        return
    counts = [f"{row[c.COUNT]:.0f}" for row in counted]
    terms = (f"{n}·{mean}" for n, mean in zip(counts, _texts("mean", counted), strict=True))
    formulas = {
        "max": f"max({', '.join(_texts('max', counted))})",
        "min": f"min({', '.join(_texts('min', counted))})",
        "mean": f"({' + '.join(terms)}) / ({' + '.join(counts)})",
        "norm": f"sqrt({' + '.join(text + '²' for text in _texts('norm', counted))})",
    }
    for stat, formula in formulas.items():
        yield f"{stat} = {formula} = {_texts(stat, [whole])[0]}"


def _texts(stat: str, rows: list[Floats]) -> list[str]:
    return [f"{value:.6g}" for value in STATISTICS[stat](np.array(rows).T)[0]]
