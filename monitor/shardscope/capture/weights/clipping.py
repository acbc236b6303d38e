"""Follow torch's gradient clipping, to log the norm from before it and to check the norm it used.

Clipping by norm multiplies the gradients by one factor, so it is undone by arithmetic on the host.
For any other clipping, the gradients are measured once more, before it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from shardscope import patches
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import is_partial, local_part
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.deferred import (
    Deferred,
    Divisor,
    StepResult,
    in_flight,
)
from shardscope.capture.step.moments import Moments
from shardscope.capture.step.state import Interval, Step, Update, WeightBatch, terms_of
from shardscope.capture.weights.gradients import WeightGradients, owners_in
from shardscope.capture.weights.watched import NO_OPTIMIZER
from shardscope.core import kinds
from shardscope.core.table import Floats
from shardscope_hooks import fields as f
from shardscope_hooks import private
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import HostCopy

_CALLS = 4096
"""The most clippings whose limits are kept, in a loop that never ends a step."""
_IN_CUDA_GRAPH = (
    "gradients are clipped inside a CUDA graph, so model/weight_grad.unclipped_norm is not logged;"
    " to log them unclipped, call monitor.capture_grads() before that"
)


class Clipping(NamedTuple):
    """A call that clipped gradients. It has a ``factor``, or measurements from ``before``."""

    factor: HostCopy | None = None
    before: Sequence[WeightBatch] = ()
    norm: HostCopy | None = None
    """The norm that the factor follows from, if that should be the norm of these very gradients."""
    norm_scale: Divisor | None = None
    """The loss scale that the gradients, and so that norm, still had."""
    rows: Collection[int] = ()


@dataclass
class _PendingClipping:
    """A clipping whose gradients have not all reached their optimizers yet."""

    clipping: Clipping
    origin: int
    """A number that places the clipping among the step's measurements."""
    numbers: set[int]
    """The weights that are still to be updated."""
    sample: torch.Tensor
    """One of the gradients."""
    version: int | None

    @property
    def is_edited(self) -> bool:
        return private.version(self.sample) != self.version


class _ThreadState(threading.local):
    is_accounted_for = False
    """Whether the thread is inside a call whose inner calls need no further notice."""
    norm_type = 2.0
    """The type of the latest norm that the thread has taken."""


class GradientClipping(Extension):
    """Notes each call of torch's clipping functions, for the step whose gradients it clips."""

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return context.options.has_any_kind(kinds.GRADIENTS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gradients = context.extension(WeightGradients)
        self._thread = _ThreadState()
        self._pending: list[_PendingClipping] = []
        self._holders_by_gradient: dict[int, list[int]] = {}
        """The weights' numbers by the id of their gradient, as of this step's latest walk."""
        self._of_step: list[Clipping] = []
        self.of_update: dict[OptimizerAdapter, list[Clipping]] = {}
        """How each optimizer's gradients were clipped, in order, once it has them."""
        self.limits: collections.deque[tuple[float, list[int]]] = collections.deque(maxlen=_CALLS)
        """The ``max_norm`` of each of this step's clippings, and the numbers of its weights."""

    def attach(self) -> list[Removable]:
        return patches.gradient_clipping(
            self._take_norm, self._scale_by_norm, self._group_by_device
        )

    # torch's functions.

    def _take_norm(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._thread.norm_type = args[1] if len(args) > 1 else kwargs.get("norm_type", 2.0)
        with self._accounted_for():
            return function(*args, **kwargs)

    def _scale_by_norm(
        self,
        function: Callable[..., Any],
        parameters: Any,
        max_norm: float,
        total_norm: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._thread.is_accounted_for:
            return function(parameters, max_norm, total_norm, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if isinstance(max_norm, (int, float)) and not self.context.mode.is_idle():
            with self.context.messages.guard("a hook failed"):
                self.limits.append((float(max_norm), self._holders_of(gradients)))
        # A partial norm has no value on one rank, and reading it would start a collective.
        if is_partial(total_norm):
            return function(parameters, max_norm, total_norm, *args, **kwargs)
        sampled = self._announce(gradients)
        with self._accounted_for():
            result = function(parameters, max_norm, total_norm, *args, **kwargs)
        with self.context.messages.guard("a hook failed"):
            self.context.ledger.end_clipping(sampled)

        def keep_factor(interval: Interval, numbers: list[int]) -> Clipping:
            is_limited = isinstance(max_norm, torch.Tensor) or math.isfinite(float(max_norm))
            are_all_watched = len(numbers) == len(gradients)
            can_be_checked = is_limited and are_all_watched and self._thread.norm_type == 2
            self._gradients.note_clipped()
            with private.outside_dispatch_modes():
                norm = torch.as_tensor(local_part(total_norm)).detach()
                factor = HostCopy((float(max_norm) / (norm + 1e-6)).clamp(max=1.0))
                if not can_be_checked:
                    return Clipping(factor)
                # A scale that no scaler undoes may be in the limit too. A scaler's is a mistake.
                scaling = self.context.scaling
                scale = Divisor(scaling.weight_factors() if scaling.scaler is None else ())
                return Clipping(factor, norm=HostCopy(norm.reshape(())), norm_scale=scale)

        self._emit(gradients, keep_factor)
        return result

    def _group_by_device(
        self, function: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Measure gradients before any other clipping, each of which sorts them by device first."""
        if not self._thread.is_accounted_for:
            self._emit(lists[0], self._measure_before)
            self._announce(lists[0])
        return function(lists, *args, **kwargs)

    def _measure_before(self, interval: Interval, numbers: list[int]) -> Clipping:
        scale = self.context.scaling.weight_factors()
        return Clipping(before=self._gradients.measure(interval, numbers, NO_OPTIMIZER, scale))

    @contextlib.contextmanager
    def _accounted_for(self) -> Iterator[None]:
        before, self._thread.is_accounted_for = self._thread.is_accounted_for, True
        try:
            yield
        finally:
            self._thread.is_accounted_for = before

    def _announce(self, gradients: Sequence[torch.Tensor]) -> list[OptimizerAdapter]:
        """Say that gradients are about to be clipped. Returns whose samples are among them."""
        context, sampled = self.context, []

        def announce() -> None:
            step = context.steps.open_step
            if step is not None and not step.interval.is_closed:
                context.steps.listeners.announce(Moments.pre_clip, step)
            sampled.extend(context.ledger.begin_clipping(set(map(id, gradients))))

        if not context.mode.is_idle():
            with context.messages.guard("a hook failed"):
                context.mode.emit_live(announce)
        return sampled

    def _emit(
        self, gradients: Sequence[torch.Tensor], describe: Callable[[Interval, list[int]], Clipping]
    ) -> None:
        context = self.context
        if context.mode.is_idle() or kinds.WEIGHT_GRAD not in context.options.kinds:
            return
        numbers = self._holders_of(gradients)
        if not numbers:  # They are another model's.
            return

        def keep() -> None:
            interval, step = context.steps.interval(), context.steps.step()
            if interval.is_recorded:
                with context.steps.guard(step):
                    clipping, sample = describe(interval, numbers), gradients[-1]
                    origin, version = context.steps.new_origin(), private.version(sample)
                    pending = _PendingClipping(clipping, origin, set(numbers), sample, version)
                    self._pending.append(pending)

        warn = functools.partial(context.messages.warn_for_run, _IN_CUDA_GRAPH)
        context.mode.emit_live(keep, on_replay=warn)

    def _holders_of(self, gradients: Sequence[torch.Tensor]) -> list[int]:
        """The numbers of the weights that have these gradients."""
        weights, holders = self.context.weights, self._holders_by_gradient
        clipped = set(map(id, gradients))
        # A loop may clip each layer by itself, so one walk over all weights serves many calls.
        numbers = [number for key in clipped for number in holders.get(key, ())]
        if {id(parameter.grad) for _, parameter in weights.parameters(numbers)} == clipped:
            return numbers
        holders.clear()
        for number, parameter in weights.parameters():
            holders.setdefault(id(parameter.grad), []).append(number)
        return [number for key in clipped for number in holders.get(key, ())]

    # The step.

    def pre_backward(self, step: Step, is_full: bool) -> None:
        if is_full:
            self._pending.clear()

    def post_gradients(self, step: Step, update: Update) -> None:
        if not update.is_repeated:
            clippings = self.of_update[update.optimizer] = []
            for owner in owners_in(step, update):
                early = step.early_gradients.get(owner)
                measured_at = early[0].origin if early else math.inf
                clippings += self._take(self.context.weights.owners(step)[owner], measured_at)

    def post_optim_step(self, step: Step, update: Update) -> None:
        self._of_step += self.of_update.pop(update.optimizer, [])

    def pre_seal(self, step: Step) -> None:
        if self._of_step:
            waits_for = in_flight(*(clipping.factor for clipping in self._of_step))
            for clipping in self._of_step:
                for batch in clipping.before:
                    waits_for += batch.waits_for()
            step.deferred.append(Deferred(waits_for, functools.partial(_undo, self._of_step)))

    def post_step(self, step: Step) -> None:
        self._holders_by_gradient.clear()
        self._of_step = []
        self.of_update.clear()
        self.limits.clear()

    def close(self, closing: Closing) -> None:
        self._pending.clear()

    def _take(self, numbers: Sequence[int], measured_at: float) -> list[Clipping]:
        """Take the clippings that some gradients were measured after, if they can be undone."""
        taken, can_be_undone = [], True
        for pending in self._pending:
            clipped = pending.numbers.intersection(numbers)
            pending.numbers -= clipped
            if pending.origin > measured_at:
                continue
            has_factor = pending.clipping.factor is not None
            if clipped and (has_factor or pending.is_edited):  # Or else they were only read.
                rows = self.context.weights.existing_rows(kinds.WEIGHT_GRAD, clipped)
                taken.append(pending.clipping._replace(rows=rows))
                # After the last call they may have been changed again, for example by averaging.
                can_be_undone = not (has_factor and pending.is_edited)
        self._pending = [pending for pending in self._pending if pending.numbers]
        return taken if can_be_undone else []


def _undo(clippings: Sequence[Clipping], result: StepResult) -> None:
    """Fill in the table's unclipped squares, and put each term's unclipped self below it."""
    table, terms = result.table, result.terms
    squares, unclipped_terms = table[f.SQUARES].copy(), dict(terms)
    was_clipped = np.zeros(len(table), bool)
    with np.errstate(all="ignore"):
        for clipping in reversed(clippings):
            rows = list(clipping.rows)
            was_clipped[rows] = True
            if clipping.factor is None:
                squares[rows] = _squares_by_row(clipping.before, result)[rows]
                earlier = terms_of(clipping.before)
            else:
                factor = np.float64(clipping.factor.item())
                squares[rows] /= factor**2
                earlier = {row: term / factor for row, term in unclipped_terms.items()}
            unclipped_terms.update({row: earlier[row] for row in rows if row in earlier})
    table[f.UNCLIPPED] = np.where(was_clipped & table.has_elements(), squares, 0)
    for row, term in terms.items():
        terms[row] = np.concatenate([term, unclipped_terms[row]])


def _squares_by_row(batches: Sequence[WeightBatch], result: StepResult) -> Floats:
    entries, count = result.uncounted, len(result.table)
    squares = np.zeros(count)
    for batch in batches:
        in_batch = entries.origins == batch.origin
        scaled = np.bincount(entries.rows[in_batch], entries.table[f.SQUARES][in_batch], count)
        squares += scaled / np.float64(batch.divisor_value()) ** 2
    return squares
