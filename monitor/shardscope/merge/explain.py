"""Put into words how each row was merged."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from shardscope.core import kinds
from shardscope.core.messages import printable
from shardscope.core.patterns import Globs, split_kind, suggestion
from shardscope.core.rows import describe_merge
from shardscope.core.statistics import DEFAULT, STATISTICS
from shardscope.core.table import Table
from shardscope.merge.merger import MergedStep
from shardscope.merge.warnings import NO_ROWS
from shardscope_hooks import fields as f

_NO_TENSOR = (
    "missing: its hook has seen no floating-point tensor. The module is unused or returns none, its"
    " parent uses its weights without calling it, or it is run through forward(), a fused"
    " operation, or code that was compiled or captured before watch()"
)


def explain(pattern: str, step: MergedStep, silent_modules: Collection[str]) -> str:
    """Explain the rows that match. ``silent_modules`` are watched, and have given no tensor."""
    rows, index = step.plan.logged.rows, step.plan.rows.index
    only_kind, glob = split_kind(pattern, {*kinds.BUILT_IN, *(row.kind for row in rows)})
    globs = Globs([glob])

    def matches(kind: str, name: str) -> bool:
        return name in globs and only_kind in (None, kind)

    blocks = []
    for number, row in enumerate(rows):
        if matches(row.kind, row.name):
            lines = [f"{row.kind} {row.name}", *describe_merge(row, step.grid)]
            blocks.append("\n  ".join(map(printable, lines + _describe_values(number, step))))
    for name in silent_modules:
        if matches(kinds.ACTIVATION, name):
            blocks.append(f"activation {printable(name)}\n  {_NO_TENSOR}")
    for copy, original in step.plan.tied_to.items():
        if matches(kinds.WEIGHT, index[copy].name):
            blocks.append(
                f"weight {printable(index[copy].name)} on stage {index[copy].stage}\n"
                f"  a tied copy, counted once as {printable(index[original].name)}"
            )
    if not blocks and only_kind in NO_ROWS and all(row.kind != only_kind for row in rows):
        return f"No row is of the kind {only_kind}: {NO_ROWS[only_kind]}."
    if not blocks:
        names = list(dict.fromkeys(row.name for row in rows))
        return f"No row matches {pattern!r}; {printable(suggestion(glob, names))}."
    return "\n\n".join([f"Step {step.number}, on {step.grid}.", *blocks])


def _describe_values(logged_row: int, step: MergedStep) -> list[str]:
    reason = step.why_left_out(logged_row)
    if reason is not None:
        return [f"left out: {reason}"]
    whole = step.contents.values.scalars.at([logged_row])
    if not whole.has_elements().any():
        return [
            "no value at this step: it had no elements or no gradient, or was not computed in a"
            " pass that the update came from"
        ]
    parts = step.plan.logged.parts_of(logged_row)
    if step.plan.is_scalar[parts[0]]:
        calls = step.parts[f.COUNT][parts].sum()
        source = f"{calls:.0f} values" if calls else "the optimizer's first parameter group"
        return [f"mean = {_texts('mean', whole)[0]}, of {source}"]

    kind = step.plan.logged.rows[logged_row].kind
    by_expert = step.contents.values.by_member.get(logged_row)
    if by_expert is not None and kind in (kinds.EXPERT_LOAD, kinds.EXPERT_OUTPUT):
        stats = [f"{stat} = {_texts(stat, whole)[0]}" for stat in DEFAULT]
        if kind == kinds.EXPERT_LOAD:
            counts = ", ".join(f"{count:.0f}" for count in by_expert)
            return [f"tokens of each expert, added up over the step: {counts}", *stats]
        sizes = ", ".join("none" if np.isnan(rms) else f"{rms:.4g}" for rms in by_expert)
        return [f"rms of each expert's outputs, over the step: {sizes}", *stats]

    # The formulas show one shard of each class. A replicated row shows all its copies instead.
    counted, replicas = [], []
    for number in parts:
        shards = step.shards.at(slice(None), number)
        is_held, classes = shards.has_elements(), step.plan.classes[:, number]
        _, first_of_each_class = np.unique(classes[is_held], return_index=True)
        counted += list(shards.values[is_held][first_of_each_class])
        if len(classes) > 1 and not classes.any():
            replicas += list(shards.values[is_held])
    if len(counted) > 1:
        return _formulas(Table(whole.fields, np.array(counted)), whole)

    lines = []
    for stat in DEFAULT:
        line = f"{stat} = {_texts(stat, whole)[0]}"
        if replicas:
            each = _texts(stat, Table(whole.fields, np.array(replicas)))
            line += f" (counted once, of {', '.join(each)})"
        lines.append(line)
    return lines


def _formulas(shards: Table, whole: Table) -> list[str]:
    counts = [f"{count:.0f}" for count in shards[f.COUNT]]
    terms = [f"{n}·{mean}" for n, mean in zip(counts, _texts("mean", shards), strict=True)]
    squares = [f"{norm}²" for norm in _texts("norm", shards)]
    formulas = {
        "max": f"max({', '.join(_texts('max', shards))})",
        "min": f"min({', '.join(_texts('min', shards))})",
        "mean": f"({' + '.join(terms)}) / ({' + '.join(counts)})",
        "norm": f"sqrt({' + '.join(squares)})",
    }
    return [f"{stat} = {formula} = {_texts(stat, whole)[0]}" for stat, formula in formulas.items()]


def _texts(stat: str, table: Table) -> list[str]:
    values, _ = STATISTICS[stat](table)
    return [f"{value:.6g}" for value in values]
