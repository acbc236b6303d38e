"""Values that are still on their way from a device, and the work that waits for them.

The training thread never waits for a device. So an extension starts a copy to the host, and leaves
a :class:`Deferred` with the step. The gatherer's thread runs that once the copy has arrived.
"""

from __future__ import annotations

import abc
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch

from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.step.accumulator import Entries
from shardscope.capture.step.passes import BackwardPass, ForwardPass
from shardscope.core import kinds, members
from shardscope.core.flags import Flags
from shardscope.core.rows import RowSpec
from shardscope.core.table import Floats, Table
from shardscope_hooks import fields as f
from shardscope_hooks import private
from shardscope_hooks.buffers import HostCopy

Number = float | torch.Tensor
"""A number on the host, or on a device."""


class LateFactor(abc.ABC):
    """A factor that is worked out on the host, from values that a device has yet to deliver."""

    predicted: Number
    """What a kernel has to take the factor for, since it cannot wait."""

    @abc.abstractmethod
    def is_ready(self) -> bool: ...

    @abc.abstractmethod
    def item(self) -> float:
        """The factor, or NaN if it cannot be known."""

    @abc.abstractmethod
    def is_as_predicted(self) -> bool: ...


Factor = Number | LateFactor


class InFlight(Protocol):
    """Anything that a device has yet to deliver, such as a ``HostCopy``."""

    def is_ready(self) -> bool: ...


class Divisor:
    """A product of factors over another factor. Any of them may be a tensor on a device."""

    def __init__(self, factors: Sequence[Factor] = (), over: Factor = 1.0) -> None:
        self._factors = [_start_copy(factor) for factor in factors]
        self._over = _start_copy(over)

    def is_ready(self) -> bool:
        return all(copy.is_ready() for copy in in_flight(*self._factors, self._over))

    def value(self) -> float:
        over = number_on_host(self._over)
        if not over:
            return math.inf
        return math.prod(map(number_on_host, self._factors)) / over

    def is_as_predicted(self) -> bool:
        late = [factor for factor in self._factors if isinstance(factor, LateFactor)]
        return all(factor.is_as_predicted() for factor in late)


def divisor_on_device(factors: Sequence[Factor], over: Factor = 1.0) -> Number:
    """Compute a :class:`Divisor`'s quotient for a kernel. It is a tensor only if a term is."""
    terms = []
    for factor in (*factors, over):
        term = factor.predicted if isinstance(factor, LateFactor) else factor
        terms.append(term.double().reshape(()) if isinstance(term, torch.Tensor) else term)
    return math.prod(terms[:-1]) / terms[-1]


class StepPasses(NamedTuple):
    """A step's passes, and the origins of those that count."""

    forwards: Sequence[ForwardPass]
    backwards: Sequence[BackwardPass]
    counted: Collection[int]
    cleared: Collection[int]
    """The backward passes whose gradients the loop threw away."""


@dataclass
class StepResult:
    """One rank's step on the gatherer's thread, which deferred work completes."""

    table: Table
    """One row for each of ``specs``, merged over the passes that count."""
    specs: Sequence[RowSpec]
    uncounted: Entries
    """The single measurements that are not in the table, such as gradients before a clipping."""
    passes: StepPasses
    terms: dict[int, Floats]
    """This rank's term of each small partial sum, by row."""
    members: dict[int, Table] = field(default_factory=dict)
    """The heads or experts of the rows that have any."""
    unreduced_sums: dict[int, float] = field(default_factory=dict)
    """The sum of each ``.grad`` that an optimizer has gone on to reduce itself, by row."""
    batch: float = 0.0
    """A fingerprint of the inputs of the first pass that counts."""


class Deferred(NamedTuple):
    """Work for the gatherer's thread. ``finish`` must not refer to the model or to an extension."""

    waits_for: Sequence[InFlight]
    finish: Callable[[StepResult], None]


def set_field(
    target: f.Field, rows: Sequence[int], values: HostCopy | float, divisor: Divisor | None = None
) -> Deferred:
    """Write a field that no kernel measures. ``values`` has one for each row, or one for all."""

    def finish(result: StepResult) -> None:
        array = _as_array(values)
        if divisor is not None:
            with np.errstate(all="ignore"):
                array = array / divisor.value()
        if target.reduction is f.Reduction.MAX:  # gloo's MAX mishandles NaN.
            array = np.where(np.isfinite(array), array, -np.inf)
        result.table[target][list(rows)] = array

    return Deferred(in_flight(values, divisor), finish)


def add_flags(flags: Flags, rows: Sequence[int], where: HostCopy | float = 1.0) -> Deferred:
    """Add flags to some rows: those for which ``where`` is not zero."""

    def finish(result: StepResult) -> None:
        column, places = result.table[f.FLAGS], list(rows)
        added = np.where(_as_array(where) != 0, flags.value, 0)
        column[places] = np.maximum(column[places], 0).astype(np.int64) | added

    return Deferred(in_flight(where), finish)


def add_members(row: int, origin: int, sums: HostCopy, first: int = 0) -> Deferred:
    """Add to a row's members from the number ``first`` on, if the origin counts. ``sums`` has a
    line of their counts, one of their sums, and perhaps one of their maxima.
    """

    def finish(result: StepResult) -> None:
        if origin in result.passes.counted:
            counts, totals, *maxima = sums.numpy()
            more = members.table_of(counts, totals, next(iter(maxima), None), first)
            members.add(result.members, row, more)

    return Deferred([sums], finish)


def weight_rows(result: StepResult) -> list[int]:
    return [row for row, spec in enumerate(result.specs) if spec.kind == kinds.WEIGHT]


def read_number(value: object) -> float | HostCopy | None:
    """Start reading a setting such as a learning rate. Anything but one real number gives None."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        with private.outside_dispatch_modes():
            return HostCopy(local_part(value).reshape(()))
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    return None


def copies_by_device(by_row: Mapping[int, torch.Tensor]) -> Iterator[tuple[list[int], HostCopy]]:
    """Start copying 0-dim tensors to the host. Yields each device's rows, and their one copy."""
    rows_by_device: dict[torch.device, list[int]] = {}
    for row, value in by_row.items():
        rows_by_device.setdefault(value.device, []).append(row)
    for rows in rows_by_device.values():
        with private.outside_dispatch_modes():
            values = HostCopy(torch.stack([by_row[row] for row in rows]))
        yield rows, values


def in_flight(*values: InFlight | float | None) -> list[InFlight]:
    """Pick the values that have to be waited for."""
    return [value for value in values if value is not None and not isinstance(value, (float, int))]


def number_on_host(value: float | HostCopy | LateFactor) -> float:
    return value.item() if isinstance(value, (HostCopy, LateFactor)) else value


def _start_copy(factor: Factor) -> float | HostCopy | LateFactor:
    if isinstance(factor, LateFactor):
        return factor
    return HostCopy(factor) if isinstance(factor, torch.Tensor) else float(factor)


def _as_array(values: HostCopy | float) -> Floats:
    return values.numpy() if isinstance(values, HostCopy) else np.array(values)
