"""The kind ``scalar``: numbers from ``Monitor.scalar`` or a trainer, and the learning rate."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardscope.adapters.torch.dtensor_placements import is_partial, local_part
from shardscope.capture.context import Context, Extension
from shardscope.capture.modes.base import NotReplayable, Read
from shardscope.capture.step.deferred import (
    Deferred,
    StepResult,
    in_flight,
    number_on_host,
    read_number,
    set_field,
)
from shardscope.capture.step.state import Interval, Miss, Step, Update
from shardscope.core import kinds
from shardscope.core.placement import ShardingInfo
from shardscope.core.report import ALL_TOTALS
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostCopy


class Scalars(Extension):
    """Copies each value to the host, where all of one name and step are averaged."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._given_names: set[str] = set()
        self._handle = context.switch.register(self, [kinds.SCALAR])

    def add(self, name: str, value: float | torch.Tensor) -> None:
        """Log a value of the user's."""
        _check_scalar(name, value)
        if not self.context.late_names.admit(name):
            return
        if not torch.compiler.is_compiling():
            self._given_names.add(name)
            self._emit(name, value, is_partial(value))
        elif compiled.should_trace(self._handle, is_training=True, name=name):
            # A product, because making a tensor of a number would recompile for each value.
            one = torch.ones((), dtype=torch.float64, device="cpu")
            tensor = value.detach() if isinstance(value, torch.Tensor) else one * value
            compiled.trace_tensors(self._handle, [(name, tensor)], True)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        self._given_names.add(call.name)
        self._emit(call.name, call.tensor, compiled.PARTIAL in call.mesh_placements)

    def add_unless_given(self, name: str, get_value: Callable[[], torch.Tensor]) -> None:
        """Log a trainer's value, unless the user gives one under that name."""
        if name not in self._given_names and not self.context.steps.is_idle:
            with self.context.messages.guard(f"the trainer's {name} could not be read"):
                value = get_value()
                self._emit(name, value, is_partial(value))

    def add_after_update(self, getters: Mapping[str, Callable[[], object]]) -> None:
        """Log a trainer's values in a step that is being kept open. A getter may give None."""
        step = self.context.steps.open_step
        if step is None or not (step.updated and step.is_measured):
            return
        if kinds.SCALAR not in step.intervals[0].kinds:
            return
        for name, get_value in getters.items():
            with self.context.messages.guard(f"the trainer's {name} could not be read"):
                value = get_value()
                if value is not None:
                    _check_scalar(name, value)
                    read = functools.partial(_plain, value)
                    self._record_in(step.intervals[0], name, is_partial(value), read)

    def post_gradients(self, step: Step, update: Update) -> None:
        """Take the learning rate of the first group, in case no scalar of that name is given."""
        if step.updated or update.is_repeated or kinds.SCALAR not in step.interval.kinds:
            return
        with self.context.messages.guard("the learning rate could not be read"):
            for group in update.optimizer.groups():
                rate = read_number(group.settings.get("lr"))
                if rate is not None:
                    row = self.context.rows.scalar_row(kinds.LEARNING_RATE)
                    update.deferred.append(set_field(f.LEARNING_RATE, [row], rate))
                    return

    def _emit(self, name: str, value: float | torch.Tensor, is_partial_sum: bool) -> None:
        if private.in_backward():  # A checkpoint's recomputation would give it a second time.
            return
        record = functools.partial(self._record, name, is_partial_sum)
        try:
            if isinstance(value, torch.Tensor):
                self.context.mode.emit_copy(functools.partial(_plain, value), record)
            else:
                reason = "a replay cannot repeat a number; pass a tensor"
                warn = functools.partial(self._warn_of_graph, name, reason)
                self.context.mode.emit_live(lambda: record(lambda: value), on_replay=warn)
        except Exception as error:
            self.context.fault(error)

    def _record(self, name: str, is_partial_sum: bool, read: Read | Callable[[], float]) -> None:
        context = self.context
        if context.steps.is_idle or context.is_off() or private.in_backward():
            return
        interval = context.steps.interval()
        if kinds.SCALAR in interval.kinds:
            self._record_in(interval, name, is_partial_sum, read)

    def _record_in(
        self, interval: Interval, name: str, is_partial_sum: bool, read: Callable[[], object]
    ) -> None:
        rows = self.context.rows
        try:
            if is_partial_sum:
                raise tensors.Unmeasurable("it is a partial sum; pass its full_tensor()")
            with private.outside_dispatch_modes():
                value = _start_copy(read())
            finish = functools.partial(_add_to_mean, rows.scalar_row(name), value)
            interval.defer(Deferred(in_flight(value), finish))
        except NotReplayable as error:
            self._warn_of_graph(name, str(error))
        except tensors.Unmeasurable as error:
            rows.update_sharding(rows.scalar_row(name), ShardingInfo(withheld_because=str(error)))
        except Exception as error:
            row = rows.scalar_row(name)
            rows.set_reason(row, f"reading it raised {type(error).__name__}")
            interval.misses.add(Miss(row, ()))
            self.context.fault(error)

    def _warn_of_graph(self, name: str, reason: str) -> None:
        self.context.messages.warn(f"scalar({name!r}) is left out of a CUDA graph: {reason}")


def copy_numbers(logged: Mapping[str, object]) -> dict[str, float | HostCopy]:
    """Start to copy the single real numbers among some values to the host."""
    copies = {}
    for name, value in logged.items():
        is_tensor = (
            isinstance(value, torch.Tensor) and not value.is_complex() and value.numel() == 1
        )
        if isinstance(value, numbers.Real) or (is_tensor and not is_partial(value)):
            copies[str(name)] = _start_copy(_plain(value))
    return copies


def _check_scalar(name: object, value: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"scalar() needs a name first, such as 'loss', but got {name!r}")
    if name in ALL_TOTALS:
        raise ValueError(f"scalar({name!r}) has the name of one of the totals; choose another")
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, numbers.Real):
            raise ValueError(
                f"scalar({name!r}) needs a number or a 0-dim tensor, but got a"
                f" {type(value).__name__}"
            )
    elif value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"scalar({name!r}) needs one real number, but got a {tensors.dtype_name(value)} tensor"
            f" of shape {tuple(value.shape)}; reduce it first, or pass it to observe()"
        )


def _plain(value: Any) -> Any:
    """This rank's part of a tensor as an ordinary one, or a number as it is."""
    return tensors.plain(local_part(value)) if isinstance(value, torch.Tensor) else value


def _start_copy(value: Any) -> float | HostCopy:
    if not isinstance(value, torch.Tensor):
        return float(value)
    tensors.require_readable_now(value)
    return HostCopy(value)


def _add_to_mean(row: int, value: float | HostCopy, result: StepResult) -> None:
    """Fill in enough of a row for its mean, which is all that is kept of a scalar."""
    fields, number = result.table.at(row), number_on_host(value)
    fields[f.COUNT] += 1
    if math.isfinite(number):
        fields[f.SUM] += number
    elif math.isnan(number):
        fields[f.NANS] += 1
    else:
        fields[f.POSINFS if number > 0 else f.NEGINFS] += 1
