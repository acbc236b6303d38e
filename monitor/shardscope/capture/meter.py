"""Measure any tensor into the open step, or note why that cannot be done. Nothing here raises."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable

import torch

from shardscope.adapters.torch.dtensor_placements import DTensorPlacements, is_dtensor, local_part
from shardscope.capture.rows import RowRegistry
from shardscope.capture.step.deferred import Number
from shardscope.capture.step.state import RECEIVED, Interval, Miss
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import Identity, Label
from shardscope_hooks.fields import FieldSet
from shardscope_hooks.graph_buffers import Captured
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.pieces import Frame
from shardscope_hooks.recorder import Measurement, Recorder
from shardscope_hooks.tensors import Unmeasurable

Measurable = torch.Tensor | Captured
"""A tensor, or a stand-in for one that a replay has measured, which only needs a label."""


class Meter:
    def __init__(
        self,
        kernels: Kernels,
        fields: FieldSet,
        rows: RowRegistry,
        dtensors: DTensorPlacements,
        messages: Messages,
        *,
        takes_projections: bool,
    ) -> None:
        self.kernels = kernels
        self.fields = fields
        self.rows = rows
        self.dtensors = dtensors
        self.recorder = Recorder(kernels, fields, takes_projections=takes_projections)
        self.float64_rows = self.recorder.difficult_rows
        """The rows that take the exact float64 path in place of torch's native reductions."""
        self._messages = messages

    def prepare_for(self, *, histograms: bool, attention: bool, takes_projections: bool) -> None:
        """Get the kernels and buffers that new options need. No measurement may be waiting."""
        features = self.kernels.features
        self.kernels.use_features(
            dataclasses.replace(
                features,
                histograms=histograms or features.histograms,
                attention=attention or features.attention,
            )
        )
        self.recorder = Recorder(self.kernels, self.fields, takes_projections=takes_projections)
        self.recorder.difficult_rows = self.float64_rows

    def measure(
        self,
        interval: Interval,
        label: Label,
        tensor: Measurable,
        divisor: Number = 1.0,
        identity: Identity = None,
    ) -> None:
        """Measure a tensor now. Its histogram, if it has one, is of the tensor over ``divisor``.

        The tensor is not read if the latest measurement has this ``identity``, or this label.
        """
        try:
            if type(tensor) is Captured:
                tensor.label(label)
            elif identity is not None and self._try_repeat(label, tensor, identity):
                return
            elif not self.recorder.try_launch(label, tensor, identity):
                self._record(label, tensor, divisor, identity)
        except Exception as error:
            self.miss(interval, label, error)

    def measure_all(
        self,
        interval: Interval,
        origin: int,
        tensors_by_row: Iterable[tuple[int, Measurable]],
        divisor: Number = 1.0,
        *,
        checksum: bool = False,
        are_copies: bool = False,
    ) -> None:
        """Measure tensors that nothing overwrites, such as weights, in few launches.

        Quantised ones are widened a few at a time. So are any that ``are_copies``, which the
        iterable has to make as it goes.
        """
        batch: list[Measurement] = []
        held_bytes = 0

        def launch() -> None:
            for label, error in self.recorder.record_all(batch, checksum=checksum):
                self.miss(interval, label, error)
            batch.clear()

        with private.outside_dispatch_modes():
            for row, tensor in tensors_by_row:
                if row in self.rows.unreadable:
                    continue
                label = (row, origin, 0)
                try:
                    if isinstance(tensor, Captured):
                        tensor.label(label)
                        continue
                    local, start = self.local(row, tensor), 0
                    for part in tensors.parts(local):
                        size = part.numel() * part.itemsize if are_copies else 0
                        size = size or tensors.widened_bytes(part)
                        if held_bytes and held_bytes + size > tensors.WIDENED_BYTES:
                            launch()
                            held_bytes = 0
                        frame = None if part is local else Frame(local.shape, start)
                        batch.append(self.measurement(label, part, divisor, frame))
                        start += part.numel()
                        held_bytes += size
                except Exception as error:
                    self.miss(interval, label, error)
            launch()

    def measure_received(self, time: int, tensor: torch.Tensor) -> None:
        """Measure what a pipeline stage has received. No row is lost if that fails."""
        with contextlib.suppress(Exception):
            with private.outside_dispatch_modes():
                values = tensors.plain(local_part(tensor))
            self.recorder.record(Measurement((0, RECEIVED, time), values))

    def miss(self, interval: Interval, label: Label, error: Exception) -> None:
        """Note that a row lacks a tensor. It then has no value if the label's origin counts."""
        row, origin, _ = label
        self.rows.set_reason(row, self.reason_for(error))
        interval.misses.add(Miss(row, (origin,)))

    def reason_for(self, error: Exception) -> str:
        """Say why a row is left out. Any error but ``Unmeasurable`` is also logged as a fault."""
        if isinstance(error, Unmeasurable):
            return str(error)
        self._messages.fault("a tensor could not be measured", error)
        return f"measuring it raised {type(error).__name__}"

    def local(self, row: int, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor, which may still be a subclass. Raises ``Unmeasurable``."""
        if type(tensor) in tensors.PLAIN_TYPES or not is_dtensor(tensor):
            return tensor
        is_flowing = self.rows.index[row].kind in kinds.OF_TOKENS
        sharding = self.dtensors.describe(tensor, is_flowing)
        self.rows.check_sharding(row, sharding)
        if sharding.withheld_because:
            raise Unmeasurable(sharding.withheld_because)
        return local_part(tensor)

    def plain(self, row: int, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor, as an ordinary one. Raises ``Unmeasurable``."""
        with private.outside_dispatch_modes():
            return tensors.plain(self.local(row, tensor))

    def measurement(
        self, label: Label, tensor: torch.Tensor, divisor: Number, frame: Frame | None = None
    ) -> Measurement:
        """Prepare a tensor for a kernel. Raises ``Unmeasurable``."""
        row = label[0]
        if type(tensor) not in tensors.PLAIN_TYPES:
            tensor = self.plain(row, tensor)
        binned_over = divisor if row in self.rows.with_histogram else None
        return Measurement(label, tensor, binned_over, frame, self.rows.stacks.get(row))

    def send_to_host(self) -> None:
        self.recorder.send_to_host()

    def collect_filled(self, interval: Interval) -> None:
        """Give the interval the buffers that have run full."""
        if self.recorder.filled:
            interval.accumulator.add(self.recorder.take_filled())

    def collect_all(self, interval: Interval) -> None:
        """Give the interval everything that has been measured, once its measuring is over."""
        interval.accumulator.add(self.recorder.take_all())

    def prepare_for_new_devices(self) -> None:
        """Choose a kernel for each device that has been met since the last call."""
        self.kernels.prepare()

    def may_share_reading(self, row: int, tensor: torch.Tensor) -> bool:
        """Whether a row needs nothing of a tensor but what another row's reading has found."""
        is_special = row in self.rows.with_histogram or row in self.rows.unreadable
        return type(tensor) is torch.Tensor and not is_special

    def _try_repeat(self, label: Label, tensor: torch.Tensor, identity: Identity) -> bool:
        return self.may_share_reading(label[0], tensor) and self.recorder.try_repeat(
            label, identity
        )

    def _record(
        self, label: Label, tensor: torch.Tensor, divisor: Number, identity: Identity
    ) -> None:
        row = label[0]
        if row not in self.rows.unreadable:
            self.recorder.record(self.measurement(label, tensor, divisor), identity)
            if type(tensor) is torch.Tensor and row not in self.rows.with_histogram:
                self.recorder.prepare_shortcut(row, tensor)
