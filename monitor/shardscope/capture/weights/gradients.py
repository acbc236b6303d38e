"""Measure the weights' gradients, as their optimizers get them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import term_of_sum
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.meter import Measurable
from shardscope.capture.step.deferred import Deferred, Divisor, Factor, Number, divisor_on_device
from shardscope.capture.step.moments import Moments
from shardscope.capture.step.state import Interval, Step, Term, Update, WeightBatch
from shardscope.capture.weights.watched import NO_OPTIMIZER
from shardscope.core import kinds
from shardscope_hooks import private, tensors
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import HostCopy

_TAKEN = (
    "it is trained, but its gradient is taken away before the step ends; pass watch() the"
    " optimizer or the engine that takes it, or call monitor.step() before that does"
)
_USED = (
    "it belongs to no optimizer that watch() was given, and something else has changed or cleared"
    " its gradient; pass a list of all optimizers"
)

_ByRow = list[tuple[int, Measurable]]
GradientReader = Callable[[list[int], OptimizerAdapter, list[Factor]], list[Deferred]]
"""Takes more of some gradients that have just been measured, given the weights' numbers, their
owner and their loss scale."""


class FoundGradients(NamedTuple):
    scaled: _ByRow
    unscaled: _ByRow
    """The gradients that a ``GradScaler`` has divided already."""
    problems: dict[int, str]
    """The rows whose gradients cannot be had, and why."""


class WeightGradients(Extension):
    """The kind ``weight_grad``, taken at each update or, if the user asks, ahead of it."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.readers: list[GradientReader] = []
        """Extensions that have to see the very gradients that are logged add themselves here."""
        self.taken: dict[OptimizerAdapter, list[WeightBatch]] = {}
        """The measurements that each owner's latest update in the open step has got."""
        self._strays = _StrayGradients()

    @property
    def is_ever_measured(self) -> bool:
        needed = self.context.layout.kinds_needed_for(self.context.options.kinds)
        return kinds.WEIGHT_GRAD in set(needed).union(*needed.values())

    def attach(self) -> Iterator[Removable]:
        if not self.context.model.hides_gradients:
            yield self._strays
            self._strays.watch_first_step(self.context.weights.parameters())

    def pre_backward(self, step: Step, is_full: bool) -> None:
        if is_full:  # What was taken early is no longer what an update would get.
            step.early_gradients.clear()

    def post_backward(self, step: Step) -> None:
        self._note_unowned(self.context.weights.unowned())

    def post_gradients(self, step: Step, update: Update) -> None:
        if update.is_repeated:
            return
        for owner in owners_in(step, update):
            if owner in step.early_gradients:
                self.taken[owner] = step.early_gradients[owner]
            else:
                self.taken[owner] = self._take(step, owner, update.optimizer)
            update.batches += self.taken[owner]

    def post_step(self, step: Step) -> None:
        self.taken.clear()
        self._strays.remove()

    def pre_close(self, closing: Closing) -> None:
        """Measure the gradients of an unfinished step, which may be all that holds a NaN."""
        step = self.context.steps.open_step
        if closing.is_collected or step is None:
            return
        if not (step.is_measured and step.interval.backward_count):
            return
        with contextlib.suppress(Exception):  # The device may be what has failed.
            for owner, numbers in self.context.weights.owners(step).items():
                if owner not in step.early_gradients:
                    step.early_gradients[owner] = self.measure(step.interval, numbers, owner, [])

    # Taking gradients ahead of their update.

    def take_early(self) -> None:
        """Measure all weight gradients now, for the updates to come."""
        steps = self.context.steps
        interval, step = steps.interval(), steps.step()
        if interval.is_recorded:
            with steps.guard(step):
                steps.listeners.announce(Moments.pre_clip, step)
                self.context.ledger.note_captured()
                for owner in self.context.weights.owners(step):
                    step.early_gradients[owner] = self._take(step, owner, stepping=None)
        self.context.messages.raise_fault()

    def take_measured(self, owner: OptimizerAdapter, found: FoundGradients) -> None:
        """Take gradients that a replay has measured, unless the step already has their owner's."""
        steps = self.context.steps
        interval, step = steps.interval(), steps.step()
        if interval.is_recorded and owner not in step.early_gradients:
            with steps.guard(step):
                optimizer = None if owner is NO_OPTIMIZER else owner
                scale = self.context.scaling.weight_factors(optimizer)
                step.early_gradients[owner] = self.measure_found(interval, found, scale)

    def note_clipped(self) -> None:
        """All gradients have been scaled alike, which is no sign of an unknown optimizer."""
        self._note_unowned(self._strays.unowned)

    # Measuring.

    def measure(
        self, interval: Interval, numbers: list[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> list[WeightBatch]:
        """Measure some weights' gradients, which carry ``scale`` unless a scaler has undone it."""
        if kinds.WEIGHT_GRAD not in interval.kinds:
            return []
        return self.measure_found(interval, self.find(numbers, owner), scale)

    def find(self, numbers: list[int], owner: OptimizerAdapter) -> FoundGradients:
        weights, unscaled = self.context.weights, self.context.scaling.unscaled
        found = FoundGradients([], [], {})
        unowned = set(self._strays.unowned)
        for number, parameter in weights.parameters(numbers):
            gradient = owner.gradient(parameter)
            problem = None
            if gradient is None or number in unowned:
                problem = self._problem(number, parameter, owner, gradient is not None)
            if problem is not None:
                row = weights.row(kinds.WEIGHT_GRAD, number, parameter, owner)
                found.problems[row] = problem
            elif gradient is not None:
                row = weights.row(kinds.WEIGHT_GRAD, number, gradient, owner)
                by_row = found.unscaled if id(parameter) in unscaled else found.scaled
                by_row.append((row, gradient))
        return found

    def histogram_divisor(self, factors: list[Factor]) -> Number:
        return divisor_on_device(factors) if self.context.options.histograms.patterns else 1.0

    def _take(
        self, step: Step, owner: OptimizerAdapter, stepping: OptimizerAdapter | None
    ) -> list[WeightBatch]:
        """Measure an owner's gradients for the log, and show them to the readers."""
        scale = self.context.scaling.weight_factors(stepping, owner)
        numbers = self.context.weights.owners(step)[owner]
        batches = self.measure(step.interval, numbers, owner, scale)
        for read in self.readers if batches else ():
            deferred = read(numbers, owner, scale)
            batches.append(WeightBatch(self.context.steps.new_origin(), deferred=deferred))
        return batches

    def measure_found(
        self, interval: Interval, found: FoundGradients, scale: list[Factor]
    ) -> list[WeightBatch]:
        if kinds.WEIGHT_GRAD not in interval.kinds:
            return []
        meter, new_origin = self.context.meter, self.context.steps.new_origin
        missing = WeightBatch(new_origin())
        for row, problem in found.problems.items():
            meter.miss(interval, (row, missing.origin, 0), tensors.Unmeasurable(problem))
        batches = [missing]
        for by_row, factors in ((found.scaled, scale), (found.unscaled, [])):
            if by_row:
                origin = new_origin()
                meter.measure_all(interval, origin, by_row, self.histogram_divisor(factors))
                batches.append(WeightBatch(origin, Divisor(factors), terms=self._terms(by_row)))
        return batches

    def _terms(self, gradients: _ByRow) -> list[Term]:
        """Copy the gradients that are small partial sums, so that the ranks can add them up."""
        rows, terms = self.context.rows, []
        for row, gradient in gradients if rows.partial else ():
            is_wanted = row in rows.partial and row not in rows.withheld
            if is_wanted and isinstance(gradient, torch.Tensor) and not gradient.is_complex():
                with private.outside_dispatch_modes():
                    term = term_of_sum(gradient)
                    if term is not None and rows.try_sending_whole(row, term.numel()):
                        terms.append(Term(row, HostCopy(tensors.plain(term))))
        return terms

    def _problem(
        self, number: int, parameter: torch.Tensor, owner: OptimizerAdapter, has_gradient: bool
    ) -> str | None:
        """Why the gradient that a weight shows, or lacks, is not the one that trains it."""
        is_hidden = self.context.model.hides_gradients and not has_gradient
        if is_hidden and parameter.requires_grad and owner.optimizer is None:
            return self.context.weights.describe(number).gradient_problem
        return self._strays.problem(number, parameter, has_gradient)

    def _note_unowned(self, unowned: Iterable[int]) -> None:
        optimizers = self.context.optimizers
        owned = (parameter for optimizer in optimizers for parameter in optimizer.parameters())
        self._strays.note(dict(self.context.weights.parameters(unowned)), owned)


def owners_in(step: Step, update: Update) -> list[OptimizerAdapter]:
    """Whose gradients go with an update. Those of no optimizer go with a step's first."""
    return [update.optimizer] if step.updated else [update.optimizer, NO_OPTIMIZER]


_GradientState = tuple[int, int | None] | None
"""A value that changes when a parameter's gradient is replaced or edited."""


class _StrayGradients:
    """Notices gradients that something other than the given optimizers takes, or changes."""

    def __init__(self) -> None:
        self._hooks: list[Removable] = []
        self._accumulated: dict[int, torch.Tensor] = {}
        self._first_versions: dict[int, int | None] = {}
        """The version of each weight that the first step's backward passes have left a gradient."""
        self._taken: set[int] = set()
        self._after_backward: dict[int, tuple[_GradientState, int | None]] = {}
        """The state of the gradient, and the version, of each weight of no optimizer."""
        self._owned_sample: tuple[torch.Tensor, _GradientState] | None = None

    @property
    def unowned(self) -> list[int]:
        """The weights of no optimizer that were last noted."""
        return list(self._after_backward)

    def watch_first_step(self, parameters: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Hook every weight until the first step ends. At every step, that would cost too much."""
        for number, parameter in parameters:
            if parameter.requires_grad:
                hook = functools.partial(self._accumulated.__setitem__, number)
                torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-untyped-call]
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        """Remove the first step's hooks, and forget what the latest step has noted."""
        while self._hooks:
            self._hooks.pop().remove()
        self._accumulated.clear()
        self._first_versions.clear()
        self._after_backward = {}
        self._owned_sample = None

    def note(self, unowned: Mapping[int, torch.Tensor], owned: Iterator[torch.Tensor]) -> None:
        """Note the gradients after a backward pass, or after all have been treated alike."""
        while self._accumulated:
            number, parameter = self._accumulated.popitem()
            if parameter.grad is None:
                self._taken.add(number)
            else:
                self._first_versions[number] = private.version(parameter)
        self._after_backward = {}
        for number, parameter in unowned.items():
            self._after_backward[number] = _state_of(parameter), private.version(parameter)
        self._owned_sample = None
        for parameter in owned if unowned else ():
            if parameter.grad is not None:
                self._owned_sample = parameter, _state_of(parameter)
                break

    def problem(self, number: int, parameter: torch.Tensor, has_gradient: bool) -> str | None:
        """Why the gradient that a weight shows now is not the one that it is trained with."""
        version = private.version(parameter)
        is_owned = number not in self._after_backward
        # A loop may also freeze a weight by deleting its gradient, but then it does not change.
        if is_owned and not has_gradient and self._first_versions.get(number, version) != version:
            self._taken.add(number)
        if number in self._taken and not has_gradient:
            return _TAKEN
        if is_owned:
            return None

        state, version_before = self._after_backward[number]
        if state is None or state == _state_of(parameter):
            return None
        if has_gradient and version == version_before and self._owned_sample:
            sample, sample_state = self._owned_sample
            if _state_of(sample) != sample_state:  # All gradients were averaged, for example.
                return None
        return _USED


def _state_of(parameter: torch.Tensor) -> _GradientState:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), private.version(gradient))
