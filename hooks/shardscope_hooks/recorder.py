"""The one way from a tensor, through a kernel, into a buffer."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardscope_hooks import buffers, columns, private, projection, tensors
from shardscope_hooks.buffers import DeviceBuffer, HostBuffer, Label
from shardscope_hooks.fields import PROJECTION, FieldSet
from shardscope_hooks.kernels.base import Histogram, Kernel
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.kernels.native import NativeKernel
from shardscope_hooks.kernels.portable import TorchKernel

_SPARE_BUFFERS = 4
"""For the streams of a GPU. A hook that Inductor warms up must allocate nothing that lasts."""


class Measurement(NamedTuple):
    label: Label
    tensor: torch.Tensor
    """A plain tensor, not a subclass."""
    histogram_divisor: float | torch.Tensor | None = None
    """If it gets a histogram, what its values are divided by before they are binned."""


class Recorder:
    def __init__(self, kernels: Kernels, fields: FieldSet, *, takes_projections: bool) -> None:
        self._kernels = kernels
        self._fields = fields
        self._takes_projections = takes_projections
        self._needs_only_a_launch = not (takes_projections or fields.measured)
        self._buffers: dict[tuple[Kernel, int], DeviceBuffer] = {}
        """By kernel and stream."""
        self._latest: DeviceBuffer | None = None
        """The one that was used last, if a measurement needs only a launch."""
        self._spares: dict[Kernel, list[DeviceBuffer]] = {}
        self.filled: list[HostBuffer] = []
        """What buffers held when they ran out of slots, until it is taken."""
        self.difficult_rows: set[int] = set()
        """Those of which the native reductions have left something unknown. Any thread may add."""
        self._lock = threading.RLock()  # Each device's backward pass has a thread of its own.
        for kernel in kernels.chosen.values():
            if kernel.device.pinned is not None:
                self._allocate_ahead(kernel)

    def try_launch(self, label: Label, tensor: torch.Tensor) -> bool:
        """The short way for nearly every tensor, on which each call counts.

        Returns False, having done nothing, if the tensor needs :meth:`record`.
        """
        buffer = self._latest
        if buffer is None or tensor.device != buffer.where:
            return False
        kernel = buffer.kernel
        if not buffer.is_on_host:
            device = kernel.device
            if device.stream_id() != buffer.stream_id or device.is_capturing():
                return False
        address, count = tensors.dense_extent(tensor)
        with self._lock:
            slot = len(buffer.labels)
            if not count or slot == buffers.SLOTS:
                return False
            if not kernel.launch(tensor.dtype, address, count, buffer, slot):
                return False
            buffer.labels.append(label)
        return True

    def record(self, measurement: Measurement) -> None:
        """Measure a tensor now, before anything can overwrite or free it.

        Raises:
            Unmeasurable: The tensor has no statistics that can be trusted.
        """
        with self._lock, private.outside_dispatch_modes():
            self._record_one(measurement, checksum=False)

    def record_all(
        self, measurements: Iterable[Measurement], *, checksum: bool
    ) -> list[tuple[Label, Exception]]:
        """Measure tensors that stay alive, in as few launches as possible. Returns the failures."""
        failures: list[tuple[Label, Exception]] = []
        alike: dict[tuple[torch.device, torch.dtype], list[Measurement]] = {}
        with self._lock, private.outside_dispatch_modes():
            for measurement in measurements:
                label, tensor, divisor = measurement
                try:
                    is_usual = divisor is None and label[0] not in self.difficult_rows
                    if is_usual and tensors.dense_extent(tensor)[1] and not tensor.is_mps:
                        alike.setdefault((tensor.device, tensor.dtype), []).append(measurement)
                    else:
                        self._record_one(measurement, checksum)
                except Exception as error:
                    failures.append((label, error))
            for waiting in alike.values():
                try:
                    while waiting:
                        del waiting[: self._record_batch(waiting, checksum)]
                except Exception as error:
                    failures += [(measurement.label, error) for measurement in waiting]
        return failures

    def stop_taking_projections(self) -> None:
        """From now on they are zero."""
        if not self._takes_projections:
            return
        with self._lock, private.outside_dispatch_modes():
            self._takes_projections = False
            self._needs_only_a_launch = not self._fields.measured
            self.filled = self.take_all()
            for buffer in self._buffers.values():
                device = buffer.kernel.device
                with device.on_stream(buffer.stream):
                    device.fill(buffer.table[:, self._fields.slot[PROJECTION]], 0.0)

    def add_filled(self, buffer: HostBuffer) -> None:
        with self._lock:
            self.filled.append(buffer)

    def take_filled(self) -> list[HostBuffer]:
        with self._lock:
            filled, self.filled = self.filled, []
        return filled

    def take_all(self) -> list[HostBuffer]:
        """Everything that has been recorded and not taken yet."""
        with self._lock, private.outside_dispatch_modes():
            self.filled += [buffer.to_host() for buffer in self._buffers.values() if buffer.labels]
            return self.take_filled()

    def send_to_host(self) -> None:
        """Start copying what is still on a device, where :meth:`peek` cannot see it."""
        for buffer in list(self._buffers.values()):
            if buffer.labels and not buffer.is_on_host:
                with self._lock, private.outside_dispatch_modes():
                    self.filled.append(buffer.to_host())

    def peek(self) -> list[HostBuffer]:
        """What has not been taken, and is on the host or on its way. It takes no lock."""
        in_use = [buffer.peek() for buffer in list(self._buffers.values()) if buffer.is_on_host]
        return [*self.filled, *filter(None, in_use)]

    def _allocate_ahead(self, kernel: Kernel) -> None:
        width = self._fields.slot_width
        self._spares[kernel] = [DeviceBuffer(kernel, width) for _ in range(_SPARE_BUFFERS)]
        projection.prepare(kernel.device.where)
        kernel.device.synchronize()

    def _buffer_for(self, tensor: torch.Tensor) -> DeviceBuffer:
        """The buffer of the tensor's device and current stream, with at least one free slot."""
        kernel = self._kernels.of(tensor.device)
        key = (kernel, kernel.device.stream_id())
        buffer = self._buffers.get(key)
        if buffer is None:
            if self._spares.get(kernel):
                buffer = self._spares[kernel].pop()
                buffer.move_to_current_stream()
            else:
                buffer = DeviceBuffer(kernel, self._fields.slot_width)
            self._buffers[key] = buffer
        elif buffer.is_full():
            self.filled.append(buffer.to_host())
        if self._needs_only_a_launch and kernel.fused_dtypes:
            self._latest = buffer
        return buffer

    def _record_one(self, measurement: Measurement, checksum: bool) -> None:
        label, tensor, divisor = measurement
        tensors.require_readable_now(tensor)
        values, omitted_zeros = tensors.stored_values(tensor)
        if omitted_zeros:
            self._record_zeros(measurement, omitted_zeros)
        for piece in tensors.dense_pieces(values) if values.numel() else ():
            buffer = self._buffer_for(piece)
            kernel, histogram = buffer.kernel, None
            if divisor is not None:
                histogram = Histogram(len(buffer.histogram_labels), divisor)
            if label[0] in self.difficult_rows and isinstance(kernel, NativeKernel):
                kernel = TorchKernel(kernel.device, kernel.features)
            kernel.measure(piece, buffer, len(buffer.labels), checksum, histogram)
            self._finish_slot(label, piece, buffer)
            if histogram is not None:
                buffer.histogram_labels.append(label)

    def _record_zeros(self, measurement: Measurement, count: int) -> None:
        """Those that a sparse tensor does not store."""
        buffer = self._buffer_for(measurement.tensor)
        device, slot = buffer.kernel.device, buffer.table[len(buffer.labels)]
        device.fill(slot, 0.0)
        device.fill(slot[columns.COUNT], count)
        device.fill(slot[columns.ZEROS], count)
        buffer.labels.append(measurement.label)
        if measurement.histogram_divisor is not None:
            bins = buffer.bins[len(buffer.histogram_labels)]
            device.fill(bins, 0.0)
            device.fill(bins[columns.ZERO_BIN], count)
            buffer.histogram_labels.append(measurement.label)

    def _record_batch(self, waiting: list[Measurement], checksum: bool) -> int:
        """As many dense tensors of one device and dtype as there is room for. Returns how many."""
        tensors.require_readable_now(waiting[0].tensor)
        tensors.require_real(waiting[0].tensor)
        buffer = self._buffer_for(waiting[0].tensor)
        batch = waiting[: buffers.SLOTS - len(buffer.labels)]
        contents = [measurement.tensor for measurement in batch]
        buffer.kernel.measure_many(contents, buffer, len(buffer.labels), checksum)
        if self._needs_only_a_launch:
            buffer.labels += [measurement.label for measurement in batch]
        else:
            for measurement in batch:
                self._finish_slot(measurement.label, measurement.tensor, buffer)
        return len(batch)

    def _finish_slot(self, label: Label, piece: torch.Tensor, buffer: DeviceBuffer) -> None:
        """Add the fields that torch computes to the slot that a kernel has filled, and label it."""
        device, slot, column_of = buffer.kernel.device, len(buffer.labels), self._fields.slot
        if self._takes_projections:
            device.copy(buffer.table[slot, column_of[PROJECTION]], projection.project(piece))
        for field in self._fields.measured:
            assert field.measure is not None
            device.copy(buffer.table[slot, column_of[field]], field.measure(piece.detach()))
        buffer.labels.append(label)
