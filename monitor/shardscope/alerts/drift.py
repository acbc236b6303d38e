"""A weight whose copies are no longer identical. Merging alone would hide it."""

from __future__ import annotations

import collections

import numpy as np

from shardscope.alerts.situation import Situation
from shardscope.core import kinds
from shardscope.core.messages import count_of, name_ranks
from shardscope.core.placement import Placement
from shardscope.core.report import Alert
from shardscope.core.rows import Key
from shardscope.core.table import IMBALANCE, MISSED, PREFERENCE, Floats
from shardscope_hooks import columns as c

_INQUIRIES = 8
"""How many of a step's drifting weights get their ranks looked up."""
_DATA, _TENSOR, _TIED = "data-parallel ranks", "tensor-parallel ranks", "tied pipeline stages"


class ReplicaDrift:
    def __init__(self) -> None:
        self._drifting: set[tuple[Key, str]] = set()
        self._verdicts: object = None

    def check(self, situation: Situation) -> list[Alert]:
        if situation.was_nonfinite:  # NaNs differ in their bits.
            return []
        specs = situation.merged.specs
        found = self._differences(situation)
        known, self._drifting = self._drifting, {(specs[index].key, axis) for index, axis in found}
        # Once replicas within one model differ, their gradients do, and all the others follow.
        spreading = any(axis == _TENSOR for _, axis in known & self._drifting)
        new: dict[int, dict[str, None]] = {}
        for index, axis in found:
            if (specs[index].key, axis) not in known and not (spreading and axis == _TENSOR):
                new.setdefault(index, {})[axis] = None
        if not new:
            return []

        by_ranks: dict[tuple[int, ...], list[tuple[int, bool]]] = {}
        for index in sorted(new)[:_INQUIRIES]:
            ranks, has_majority = self._odd_ranks(situation, index)
            if ranks:
                by_ranks.setdefault(ranks, []).append((index, has_majority))
        alerts = []
        unexamined = max(len(new) - _INQUIRIES, 0)
        for ranks, [(index, has_majority), *alike] in by_ranks.items():
            name = situation.name_of(index)
            verdict = "the rest agree with each other" if has_majority else "there is no majority"
            message = (
                f"weight {name} should be identical across {' and '.join(new[index])}, but differs"
                f" on {name_ranks(ranks)} ({verdict})"
            )
            if others := len(alike) + unexamined:
                message += f"; {count_of(others, 'more weight')} drifted too"
            unexamined = 0
            alerts.append(
                Alert(situation.step, "replica_drift", kinds.WEIGHT, name, ranks, message)
            )
        return alerts

    def _differences(self, situation: Situation) -> list[tuple[int, str]]:
        merged = situation.merged
        if merged.verdicts is not self._verdicts:
            self._verdicts = merged.verdicts
            self._weights = sum(
                spec.kind == kinds.WEIGHT for spec in merged.specs
            )  # They come first.
            placements = (v and v.placement for v in merged.verdicts[: self._weights])
            self._replicated = np.array([p is Placement.REPLICATED for p in placements], bool)
        shards = merged.shards[:, : self._weights]
        checksums, everywhere = shards[..., c.CHECKSUM], (shards[..., c.COUNT] > 0).all(axis=0)
        unequal = self._replicated & everywhere & (checksums != checksums[0]).any(axis=0)
        found = [(int(i), _DATA) for i in np.flatnonzero(merged.parts[: self._weights, IMBALANCE])]
        found += [(int(index), _TENSOR) for index in np.flatnonzero(unequal)]
        for copy, original in merged.ties.items():
            one, other = (situation.catalog.index[(kinds.WEIGHT, *w, 0)] for w in (copy, original))
            if merged.parts[one, c.CHECKSUM] != merged.parts[other, c.CHECKSUM]:
                found.append((other, _TIED))
        return [(index, axis) for index, axis in found if not merged.parts[index, MISSED]]

    def _odd_ranks(self, situation: Situation, index: int) -> tuple[tuple[int, ...], bool]:
        """The ranks that differ from their majority, or all that hold a piece that has none."""
        merged, tp = situation.merged, situation.catalog.layout.tp
        spec = merged.specs[index]
        weight = (spec.name, spec.stage)
        original = merged.ties.get(weight, weight)
        copies = [original, *(copy for copy, of in merged.ties.items() if of == original)]
        answers = situation.inquire([(kinds.WEIGHT, *copy, 0) for copy in copies])
        first_line = situation.catalog.pipeline_rank[original[1]] * tp
        holders: dict[float, list[tuple[float, int]]] = {}
        for line, place, copy in np.argwhere(answers[..., c.COUNT] > 0):
            # Whoever holds the same piece as the original's holder in this position.
            reference: Floats = answers[
                first_line + (0 if self._replicated[index] else line % tp), place, 0
            ]
            own = answers[line, place, copy]
            piece = (reference if reference[c.COUNT] else own)[PREFERENCE]
            holders.setdefault(piece, []).append(
                (own[c.CHECKSUM], int(situation.ranks[line, place]))
            )
        odd, has_majority = set(), True
        for group in holders.values():
            [(usual, votes)] = collections.Counter(checksum for checksum, _ in group).most_common(1)
            decided = 2 * votes > len(group)
            odd |= {rank for checksum, rank in group if checksum != usual or not decided}
            has_majority &= decided
        return tuple(sorted(odd)), has_majority
