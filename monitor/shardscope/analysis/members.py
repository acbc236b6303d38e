"""Read a run's values for each head and each expert."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from shardscope.analysis import vitals
from shardscope.core import kinds
from shardscope.core.rows import is_of_expert
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

_OF_WEIGHTS = (kinds.WEIGHT, kinds.WEIGHT_GRAD)
_WITH_MEMBERS = (*kinds.ATTENTION, kinds.EXPERT_LOAD, kinds.EXPERT_OUTPUT, *_OF_WEIGHTS)
_PROBED_STEPS = 16
_NUMBERED = (
    re.compile(r"(.*experts\.(?:expert_)?)([0-9]{1,4})(\..*)", re.DOTALL),
    re.compile(r"(.*experts\.linear_fc[12]\.(?:weight|bias))([0-9]{1,4})()", re.DOTALL),
)
"""A weight of one of a list of experts, and one of Megatron's grouped layers."""


def count_members(store: Store, rows: Sequence[int]) -> dict[int, int]:
    """Count the members of those rows of one kind that have any, from a few steps. The kind may
    have no value at most steps, so ever more are tried.
    """
    if not (rows and len(store.steps)) or store.rows[rows[0]].kind not in _WITH_MEMBERS:
        return {}
    count = _PROBED_STEPS
    while True:
        steps = vitals.throughout(store, count)
        if count >= len(store.steps) or store.read(steps, np.array(rows))[f.COUNT].any():
            found = zip(rows, store.read_members(steps, rows), strict=True)
            return {row: values.shape[1] for row, values in found if values.shape[1]}
        count *= 8


def read_members(store: Store, steps: Ints, rows: Sequence[int]) -> dict[str, dict[str, Floats]]:
    """The members of some rows as ``[step, member]``, by kind and name."""
    stored: list[int] = []
    for kind in _WITH_MEMBERS:
        of_kind = [row for row in rows if store.rows[row].kind == kind]
        # Few models stack experts, and the others are spared a further read of all steps.
        stored += count_members(store, of_kind) if kind in _OF_WEIGHTS else of_kind
    found: dict[str, dict[str, Floats]] = {}
    for row, values in zip(stored, store.read_members(steps, stored), strict=True):
        kind, name, *_ = store.rows[row]
        if values.shape[1] or kind not in kinds.ATTENTION:
            found.setdefault(kind, {})[name] = values

    # Experts with a weight each have rows of their own.
    places: dict[int, tuple[Floats, int]] = {}
    families = _unstacked_experts(store, rows)
    for (kind, name), by_expert in families.items():
        # An expert that has never had a token has no row for its gradient.
        experts = max(*by_expert, *families.get((kinds.WEIGHT, name), ()), 0) + 1
        values = found.setdefault(kind, {})[name] = np.full((len(steps), experts), np.nan)
        places.update({row: (values, expert) for expert, row in by_expert.items()})
    for part, columns in store.blocks(steps, np.array(list(places), np.int64)) if places else ():
        rms, is_present = STATISTICS["rms"](columns)
        for column, (values, expert) in enumerate(places.values()):
            values[part, expert] = np.where(is_present[:, column], rms[:, column], np.nan)
    return found


def _unstacked_experts(store: Store, rows: Sequence[int]) -> dict[tuple[str, str], dict[int, int]]:
    """Each expert's row, by the kind and by the name with ``*`` for the expert's number."""
    families: dict[tuple[str, str], dict[int, int]] = {}
    for row in rows:
        kind, name, *_ = store.rows[row]
        if kind not in _OF_WEIGHTS or not is_of_expert(name):
            continue
        for pattern in _NUMBERED:
            match = pattern.fullmatch(name)
            if match is not None and "shared_expert" not in name:
                families.setdefault((kind, f"{match[1]}*{match[3]}"), {})[int(match[2])] = row
                break
    return families
