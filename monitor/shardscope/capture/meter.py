"""Measure any tensor into the open step, or note why that cannot be done. It never raises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch

from shardscope.adapters.torch.dtensor_placements import DTensorPlacements, is_dtensor, local_part
from shardscope.capture.divisors import Factor
from shardscope.capture.rows import OwnRows
from shardscope.capture.step import RECEIVED, Interval, Miss
from shardscope.capture.tape import NO_KERNEL, Tape
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import Label
from shardscope_hooks.graph_buffers import Captured
from shardscope_hooks.recorder import Measurement, Recorder
from shardscope_hooks.tensors import Unmeasurable


class Meter:
    def __init__(
        self, recorder: Recorder, rows: OwnRows, dtensors: DTensorPlacements, messages: Messages
    ) -> None:
        self.rows = rows
        self.dtensors = dtensors
        self.difficult_rows = recorder.difficult_rows
        self._recorder = recorder
        self._messages = messages

    def measure(
        self,
        interval: Interval,
        label: Label,
        tensor: torch.Tensor | Captured,
        divisor: Factor = 1.0,
    ) -> None:
        """``divisor`` is what the tensor is divided by for its histogram, if it has one."""
        try:
            if type(tensor) is Captured:
                tensor.label(label)
            elif not self._recorder.try_launch(label, tensor):
                self._record(label, tensor, divisor)
        except Exception as error:
            self.miss(interval, label, error)

    def measure_all(
        self,
        interval: Interval,
        origin: int,
        tensors_by_row: Iterable[tuple[int, torch.Tensor | Captured]],
        divisor: Factor = 1.0,
        *,
        checksum: bool = False,
    ) -> None:
        """The same for tensors that stay alive, in as few launches as possible."""

        def measurements() -> Iterable[Measurement]:
            for row, tensor in tensors_by_row:
                if row in self.rows.unreadable:
                    continue
                try:
                    if isinstance(tensor, Captured):
                        tensor.label((row, origin, 0))
                    else:
                        yield self._measurement((row, origin, 0), tensor, divisor)
                except Exception as error:
                    self.miss(interval, (row, origin, 0), error)

        for label, error in self._recorder.record_all(measurements(), checksum=checksum):
            self.miss(interval, label, error)

    def capture(
        self, tape: Tape, row: int, tensor: torch.Tensor, divisor: Factor = 1.0
    ) -> Captured:
        """Put the measurement into the graph. What it returns can be measured after a replay."""
        if tape.buffer is None or row in self.rows.unreadable:
            return Captured(problem=NO_KERNEL)
        try:
            _, values, histogram_divisor = self._measurement((row, 0, 0), tensor, divisor)
            return tape.buffer.measure(self.rows.index[row].kind, values, histogram_divisor)
        except Exception as error:
            return Captured(problem=self._reason(error))

    def collect_replay(self, tape: Tape) -> None:
        """Take what has been measured of the latest replay, before the next overwrites it."""
        contents = None if tape.buffer is None else tape.buffer.to_host()
        if contents is not None:
            self._recorder.add_filled(contents)

    def measure_received(self, time: int, tensor: torch.Tensor) -> None:
        """What a pipeline stage has received. Nothing is lost if it cannot be measured."""
        with contextlib.suppress(Exception):
            with private.outside_dispatch_modes():
                values = tensors.plain(local_part(tensor))
            self._recorder.record(Measurement((0, RECEIVED, time), values))

    def send_to_host(self) -> None:
        self._recorder.send_to_host()

    def plain(self, row: int, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor, as an ordinary one. It raises ``Unmeasurable``."""
        if type(tensor) in tensors.PLAIN_TYPES:
            return tensor
        if is_dtensor(tensor):
            is_flowing = self.rows.index[row].kind in kinds.OF_TOKENS
            sharding = self.dtensors.describe(tensor, is_flowing)
            self.rows.confirm(row, sharding)
            if sharding.withheld_because:
                raise Unmeasurable(sharding.withheld_because)
        with private.outside_dispatch_modes():
            return tensors.plain(local_part(tensor))

    def miss(self, interval: Interval, label: Label, error: Exception) -> None:
        """The row lacks a tensor, so it has no value if the label's origin counts."""
        row, origin, _ = label
        self.rows.set_reason(row, self._reason(error))
        interval.misses.add(Miss(row, (origin,)))

    def collect_filled(self, interval: Interval) -> None:
        """Give the interval the buffers that have run full."""
        if self._recorder.filled:
            interval.accumulator.add(self._recorder.take_filled())
            interval.compact()

    def collect_all(self, interval: Interval) -> None:
        """Give the interval everything that has been measured. Nothing more may be, for it."""
        interval.accumulator.add(self._recorder.take_all())

    def _record(self, label: Label, tensor: torch.Tensor, divisor: Factor) -> None:
        row = label[0]
        if row not in self.rows.unreadable:
            self._recorder.record(self._measurement(label, tensor, divisor))
            if type(tensor) is torch.Tensor and row not in self.rows.with_histogram:
                self._recorder.prepare_shortcut(row, tensor)

    def _reason(self, error: Exception) -> str:
        if isinstance(error, Unmeasurable):
            return str(error)
        self._messages.fault("a tensor could not be measured", error)
        return f"measuring it raised {type(error).__name__}"

    def _measurement(self, label: Label, tensor: torch.Tensor, divisor: Factor) -> Measurement:
        row = label[0]
        if type(tensor) not in tensors.PLAIN_TYPES:
            tensor = self.plain(row, tensor)
        return Measurement(label, tensor, divisor if row in self.rows.with_histogram else None)
