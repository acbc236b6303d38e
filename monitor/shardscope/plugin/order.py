"""Put the parts of a model in order of execution, for any kind of row."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence

from shardscope.core import kinds
from shardscope.core.patterns import path_to
from shardscope.core.rows import Row

_NUMBERED = re.compile(r"([^:]*?)([0-9]+)")
_ROUTERS = ("router", "gate")
_SHOWING_ORDER = (kinds.ACTIVATION, kinds.ACTIVATION_GRAD, kinds.INPUT, kinds.INPUT_GRAD)


def split_last_number(name: str) -> tuple[str, int] | None:
    """``layers.3`` is ``("layers.", 3)``, and ``layer3`` is ``("layer", 3)``."""
    match = _NUMBERED.fullmatch(name)
    return None if match is None else (match[1], int(match[2]))


def is_named_expert(name: str) -> bool:
    """As in ``mlp.experts``, ``mlp.local_experts.`` and ``mlp.expert_``."""
    return "expert" in name.rstrip(".").rpartition(".")[2].lower()


def from_input_to_output(rows: Sequence[Row], kind: str) -> list[int]:
    """The positions of a kind's rows, as they are stored. Gradients are turned round."""
    positions = [position for position, row in enumerate(rows) if row.kind == kind]
    return positions[::-1] if kind in kinds.GRADIENTS else positions


class ExecutionOrder:
    """Weights are stored in the order in which they were defined, so their modules' calls tell."""

    def __init__(self, rows: Sequence[Row], kind: str) -> None:
        if kinds.belongs_to_weight(kind):
            present = {row.kind for row in rows}
            kind = next((other for other in _SHOWING_ORDER if other in present), "")
        names = [rows[position].name for position in from_input_to_output(rows, kind)]
        self._time_of_row = {name: time for time, name in enumerate(names)}
        self._times_within: dict[str, list[int]] = {}
        for time, name in enumerate(names):
            for part in path_to(name):
                self._times_within.setdefault(part, []).append(time)

    def sort(self, names: Sequence[str]) -> list[str]:
        """A part that has never been seen to run stays behind the one that it follows."""
        times, time = {}, -1
        for name in names:
            if name in self._time_of_row:
                time = self._time_of_row[name]
            elif name in self._times_within:
                within = self._times_within[name]
                time = within[len(within) // 2]
            times[name] = time
        return self._sort_numbered(sorted(names, key=times.__getitem__))

    def _sort_numbered(self, names: list[str]) -> list[str]:
        """Where the order of a list's items is an accident, they swap places to be in theirs."""
        lists = collections.defaultdict(list)
        for place, name in enumerate(names):
            numbered = split_last_number(name)
            if numbered is not None:
                lists[numbered[0]].append((numbered[1], name, place))
        result = list(names)
        for prefix, items in lists.items():
            if self._holds_experts(prefix) or not self._ran_in_turn([item[1] for item in items]):
                places = [place for _, _, place in items]
                for place, (_, name, _) in zip(places, sorted(items), strict=True):
                    result[place] = name
        return result

    def _holds_experts(self, prefix: str) -> bool:
        if is_named_expert(prefix):
            return True
        if not prefix.endswith("."):
            return False
        parent, dot, _ = prefix[:-1].rpartition(".")
        return any(f"{parent}{dot}{router}" in self._times_within for router in _ROUTERS)

    def _ran_in_turn(self, names: Sequence[str]) -> bool:
        """A module that first runs in a later pass is stored among the parts of another."""
        if not all(name in self._times_within for name in names):
            return False
        times = [self._times_within[name] for name in names]
        return all(earlier[-1] < later[0] for earlier, later in itertools.pairwise(times))
