"""Find the copies of a weight on the axes other than the tensor-parallel one.

Data-parallel replicas should hold copies, so a row in which they differ is left out. Pipeline
stages may hold copies, such as a tied embedding, which count once.
"""

from __future__ import annotations

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import parent_of
from shardscope.core.rows import RowIndex, RowKey, Treatment
from shardscope.core.steps import GatheredStep, RunRows
from shardscope.core.table import Table, grown
from shardscope_hooks import fields as f

_EQUAL = 1e-6
_UNREDUCED = (
    "it differs between data-parallel replicas, so it is not the global loss's; reduce gradients"
    " before the step, which no_sync() prevents, and check any group=. If the optimizer reduces"
    " them, pass the results to monitor.capture_grads({weight: piece})"
)
_UNEQUAL_BIASES = (
    "it differs between data-parallel replicas; update it from the counts of all of them together"
)
_NEVER_EQUAL = (
    "the data-parallel replicas have held different values of its weight from the start; if those"
    " are different experts, give them their global names"
)
_MAY_BE_TIED = (
    "it equals a weight of an earlier stage, and no gradient shows whether the two are tied; if"
    " they are, give them one name, or pass this one to exclude="
)
_MAY_SPLIT_SEQUENCE = (
    "it is the same on ranks that communicate in the forward pass. If they split the sequence, pass"
    " group=shardscope.ProcessGroup(cp_degree=...), and if they are replicas, dp_degree=..."
)
_WHOLE_WITH_GRADIENT = (
    "each context-parallel rank holds all of it, and a term of its gradient; observe() this rank's"
    " part of the sequence instead"
)


class ReplicaCheck:
    """The check for rows that should be equal on all data-parallel replicas, and are not.

    A weight that drifts apart later keeps its row: the rule ``replica_drift`` reports it.
    """

    def __init__(self) -> None:
        self._has_been_equal = np.zeros(0, bool)

    def review(self, rows: RunRows, shards: Table) -> dict[int, str]:
        """Return the rows that have no value at this step, each with its reason."""
        index = rows.index
        is_unequal = (shards[f.IMBALANCE] != 0).any(axis=0) & ~rows.traits["is_forward"]
        self._has_been_equal = grown(self._has_been_equal, len(index), False)
        self._has_been_equal |= shards.has_elements().any(axis=0) & ~is_unequal

        reasons = {}
        never_equal = set()
        for number in np.flatnonzero(is_unequal).tolist():
            spec = index[number]
            if spec.kind == kinds.WEIGHT_GRAD:
                reasons[number] = _UNREDUCED
            elif spec.kind == kinds.ROUTER_BIAS:
                reasons[number] = _UNEQUAL_BIASES
            elif spec.kind == kinds.WEIGHT and not self._has_been_equal[number]:
                never_equal.add((spec.name, spec.stage))
        if never_equal:
            for number, spec in enumerate(index):
                if kinds.belongs_to_weight(spec.kind) and (spec.name, spec.stage) in never_equal:
                    reasons[number] = _NEVER_EQUAL
        return reasons


class SequenceCheck:
    """The check for tensors that are whole on each of the ranks that split one sequence.

    Such ranks are context-parallel. Ranks that were taken for replicas may be, if they communicate
    in the forward pass. Adding up their copies of a rotary table would count it several times.
    """

    def __init__(self) -> None:
        self.whole_on_each: set[int] = set()
        """The rows without a gradient of which each context-parallel rank holds all."""
        self._decided: set[int] = set()

    def review(self, step: GatheredStep, table: Table) -> dict[int, str]:
        """Return the rows that have no value at this step, each with its reason."""
        index, traits = step.rows.index, step.rows.traits
        is_compared = traits["is_forward"] & table.is_varied() & ~table.is_nonfinite()
        is_equal = is_compared & (table[f.IMBALANCE] == 0)
        for number in np.flatnonzero(is_compared & traits["is_constant"]).tolist():
            if number not in self._decided and is_equal[number]:
                self.whole_on_each.add(number)
            self._decided.add(number)

        reason = _WHOLE_WITH_GRADIENT if step.layout.grid.cp > 1 else _MAY_SPLIT_SEQUENCE
        reasons = {}
        for number in np.flatnonzero(is_equal & ~traits["is_constant"]).tolist():
            for row in (number, index.gradient_of(number)):
                if row is not None:
                    reasons[row] = reason
        return reasons


class TieFinder:
    """The search for weights that several pipeline stages hold a copy of.

    Equal values are not enough, since stages are often built from the same seed. Copies of one
    weight also get equal gradients. Without gradients, it takes equal values and the same name,
    and a weight that is equal under another name is left out.
    """

    def __init__(self) -> None:
        self.original_of: dict[int, int] = {}
        """The row of each copy's original, which is the first weight that it is tied to."""
        self.unused: set[int] = set()
        """The rows of weights that a stage has built, and that only another stage uses."""
        self.doubts: dict[int, str] = {}
        """The weights that may or may not be copies, each with that as its reason."""
        self.version = 0
        """A counter that grows whenever ``original_of`` or ``unused`` changes."""
        self._rows_version = -1
        self._is_pending = False
        self._with_name: dict[str, list[int]] = {}
        """The rows of weights, by name."""
        self._shared_names: set[str] = set()
        self._undecided: set[int] = set()
        """The weights that have not been compared with any, or not to the end."""
        self._row_count = 0

    def review(self, rows: RunRows, table: Table) -> None:
        """Weigh one step's values, merged over all axes but the pipeline."""
        index = rows.index
        has_news = index.version != self._rows_version or self._is_pending
        if len(rows.pipeline_rank) < 2 or not has_news:
            return
        self._rows_version = index.version
        has_new_weights = self._take_new_weights(rows)
        shared = [number for name in self._shared_names for number in self._with_name[name]]
        unused = _unused_copies(index, shared)
        undecided = self._undecided - unused - self.original_of.keys()
        can_decide = self._is_pending or table[f.COUNT][list(undecided)].any()
        if has_new_weights or can_decide or unused != self.unused:
            self._compare_weights(rows, table, unused)

    def _take_new_weights(self, rows: RunRows) -> bool:
        """Note the weights that are new in the index, and return whether there are any."""
        is_new_weight = rows.traits["is_weight"][self._row_count :]
        new = (self._row_count + np.flatnonzero(is_new_weight)).tolist()
        self._row_count = len(rows.index)
        self._undecided.update(new)
        for number in new:
            name = rows.index[number].name
            self._with_name.setdefault(name, []).append(number)
            if len(self._with_name[name]) > 1:
                self._shared_names.add(name)
        return bool(new)

    def _compare_weights(self, rows: RunRows, table: Table, unused: set[int]) -> None:
        index = rows.index
        self._is_pending = False
        original_of = dict(pair for pair in self.original_of.items() if unused.isdisjoint(pair))
        first_with_name: dict[str, int] = {}
        lookalikes: dict[tuple[float, ...], list[int]] = {}
        for number in rows.order.tolist():
            spec = index[number]
            if spec.kind != kinds.WEIGHT:
                break  # Weights come first.
            if number in unused:
                continue
            first = first_with_name.setdefault(spec.name, number)
            outline = tuple(table[field][number] for field in (f.COUNT, f.MAX, f.NEGMIN))
            earlier = lookalikes.setdefault(outline, [])
            if spec.treatment is Treatment.TIED and first != number:
                original_of[number] = first
            elif number in self._undecided and table[f.COUNT][number]:
                original_of.pop(number, None)
                original = self._find_original(number, earlier, index, table)
                if original is not None:
                    original_of[number] = original
            if number not in original_of:
                earlier.append(number)
        if (original_of, unused) != (self.original_of, self.unused):
            self.original_of, self.unused = original_of, unused
            self.version += 1

    def _find_original(
        self, number: int, candidates: list[int], index: RowIndex, table: Table
    ) -> int | None:
        """The candidate that a weight is a copy of. If unsure, the next step decides anew."""
        original = None
        is_certain = True
        self.doubts.pop(number, None)
        for other in candidates:
            is_equal = table.at(number).is_close(table.at(other), _EQUAL)
            if index[other].stage == index[number].stage or not is_equal:
                continue
            is_tied = _gradients_agree(number, other, index, table)
            if is_tied and not table.at(number).is_varied():
                is_tied = None  # Biases of residual branches that start at zero are alike at first.
            if is_tied is None:  # For example, after an overflow.
                is_tied = index[number].name == index[other].name
                is_certain = False
                if not is_tied and table.at(number).is_varied():
                    self.doubts[number] = _MAY_BE_TIED
            if is_tied:
                original = other
                self.doubts.pop(number, None)
                break
        if is_certain:
            self._undecided.remove(number)
        else:
            self._is_pending = True
        return original


def _unused_copies(index: RowIndex, weights: list[int]) -> set[int]:
    """Find the weights that are idle while a namesake is used.

    A row for a gradient, or for a module's output, exists only once there has been one.
    """
    used, idle = set(), {}
    for number in weights:
        spec = index[number]
        if spec.treatment is not Treatment.TIED:
            output = RowKey(kinds.ACTIVATION, parent_of(spec.name), spec.stage)
            if index.gradient_of(number) is None and index.find(output) is None:
                idle[number] = spec.name
            else:
                used.add(spec.name)
    return {number for number, name in idle.items() if name in used}


def _gradients_agree(one: int, other: int, index: RowIndex, table: Table) -> bool | None:
    """Whether two weights have equal gradients, or None if the gradients cannot tell."""
    numbers = []
    for weight in (index[one], index[other]):
        numbers.append(index.find(RowKey(kinds.WEIGHT_GRAD, weight.name, weight.stage)))
    if None in numbers:
        return None
    pair = table.at(numbers)
    if pair.is_nonfinite().any() or not pair[f.SQUARES].all():
        return None
    if not pair.at(0).is_close(pair.at(1), _EQUAL):
        return False
    return True if pair.is_varied().all() else None
