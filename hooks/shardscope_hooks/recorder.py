"""The one way from a tensor, through a kernel, into a buffer."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch

from shardscope_hooks import columns, private, tensors
from shardscope_hooks.buffers import DeviceBuffer, HostBuffer, Label
from shardscope_hooks.fields import PROJECTION, FieldSet
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.projection import project

_BUFFER_SLOTS = 2048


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
        self._buffers: dict[Hashable, DeviceBuffer] = {}
        self.filled: list[HostBuffer] = []
        """What buffers held when they ran out of slots, until it is taken."""
        self._lock = threading.RLock()  # Each device's backward pass has a thread of its own.

    def record(self, measurement: Measurement) -> None:
        """Measure a tensor now, before anything can overwrite or free it.

        Raises:
            Unmeasurable: The tensor has no statistics that can be trusted.
        """
        with self._lock, private.outside_dispatch_modes():
            values = self._stored_values(measurement)
            if values is not None:
                self._record_pieces(measurement, values, checksum=False)

    def record_all(
        self, measurements: Iterable[Measurement], *, checksum: bool
    ) -> list[tuple[Label, Exception]]:
        """Measure tensors that stay alive, in as few launches as possible. Returns the failures."""
        failures: list[tuple[Label, Exception]] = []
        alike: dict[tuple[torch.device, torch.dtype], list[Measurement]] = {}
        with self._lock, private.outside_dispatch_modes():
            for measurement in measurements:
                try:
                    values = self._stored_values(measurement)
                    if values is measurement.tensor and values.is_contiguous():
                        alike.setdefault((values.device, values.dtype), []).append(measurement)
                    elif values is not None:  # Possibly a copy, which should not be kept for long.
                        self._record_pieces(measurement, values, checksum)
                except Exception as error:
                    failures.append((measurement.label, error))
            for waiting in alike.values():
                while waiting:
                    buffer = self._buffer_for(waiting[0].tensor)
                    room = buffer.capacity - len(buffer.labels)
                    batch, waiting = waiting[:room], waiting[room:]
                    try:
                        self._record_batch(batch, buffer, checksum)
                    except Exception as error:
                        failures += [(measurement.label, error) for measurement in batch]
        return failures

    def stop_taking_projections(self) -> None:
        """From now on they are zero, since nothing writes them in a new buffer."""
        with self._lock:
            if self._takes_projections:
                self._takes_projections = False
                self.filled = self.take_all()
                self._buffers.clear()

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
            if buffer.labels and not buffer.slots.is_cpu:
                with self._lock, private.outside_dispatch_modes():
                    self.filled.append(buffer.to_host())

    def peek(self) -> list[HostBuffer]:
        """What has not been taken, and is on the host or on its way. It takes no lock."""
        buffers = [buffer for buffer in list(self._buffers.values()) if buffer.slots.is_cpu]
        in_use = [buffer.peek() for buffer in buffers]
        return [*self.filled, *filter(None, in_use)]

    def _buffer_for(self, tensor: torch.Tensor) -> DeviceBuffer:
        """The buffer of the tensor's device and current stream, with at least one free slot."""
        key: Hashable = tensor.device
        if tensor.is_cuda:
            key = torch.cuda.current_stream(tensor.device)
        buffer = self._buffers.get(key)
        if buffer is None:
            buffer = DeviceBuffer(_BUFFER_SLOTS, self._fields.slot_width, tensor.device)
            self._buffers[key] = buffer
        elif len(buffer.labels) == buffer.capacity:
            self.filled.append(buffer.to_host())
        return buffer

    def _stored_values(self, measurement: Measurement) -> torch.Tensor | None:
        """The values that a tensor stores, if any. The zeros that it omits are recorded here."""
        tensors.require_readable_now(measurement.tensor)
        values, zeros = tensors.stored_values(measurement.tensor)
        if zeros:
            buffer = self._buffer_for(values)
            slot = buffer.slots[len(buffer.labels)].zero_()
            slot[columns.COUNT].fill_(zeros)
            slot[columns.ZEROS].fill_(zeros)
            buffer.labels.append(measurement.label)
            if measurement.histogram_divisor is not None:
                buffer.histogram(measurement.label)[columns.ZERO_BIN].add_(zeros)
        return values if values.numel() else None

    def _record_pieces(
        self, measurement: Measurement, values: torch.Tensor, checksum: bool
    ) -> None:
        pieces = (values,) if values.is_contiguous() else tensors.dense_pieces(values)
        for piece in pieces:
            buffer = self._buffer_for(piece)
            self._kernels[piece.device].measure(piece, buffer.slots, len(buffer.labels), checksum)
            self._finish_slot(measurement, piece, buffer)

    def _record_batch(self, batch: list[Measurement], buffer: DeviceBuffer, checksum: bool) -> None:
        contents = [measurement.tensor for measurement in batch]
        kernel = self._kernels[contents[0].device]
        kernel.measure_many(contents, buffer.slots, len(buffer.labels), checksum)
        for measurement in batch:
            self._finish_slot(measurement, measurement.tensor, buffer)

    def _finish_slot(
        self, measurement: Measurement, piece: torch.Tensor, buffer: DeviceBuffer
    ) -> None:
        """Add the optional fields to the slot that a kernel has just filled, and label it."""
        slot = len(buffer.labels)
        if self._fields.has_moments:
            self._kernels[piece.device].add_moments(piece, buffer.slots, slot)
        if self._takes_projections:
            buffer.slots[slot, self._fields.slot[PROJECTION]].copy_(project(piece))
        for field in self._fields.measured:
            assert field.measure is not None
            buffer.slots[slot, self._fields.slot[field]].copy_(field.measure(piece.detach()))
        if measurement.histogram_divisor is not None:
            bins = buffer.histogram(measurement.label)
            self._kernels[piece.device].add_histogram(piece, bins, measurement.histogram_divisor)
        buffer.labels.append(measurement.label)
