"""The one way from a tensor, through a kernel, into a buffer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardscope_hooks import buffers, columns, pieces, private, projection, tensors
from shardscope_hooks.buffers import DeviceBuffer, HostBuffer, Identity, Label
from shardscope_hooks.fields import PROJECTION, FieldSet
from shardscope_hooks.kernels.base import Histogram, Kernel, Launch
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.kernels.portable import NativeKernel, TorchKernel
from shardscope_hooks.pieces import UNPLACED, Frame, Stack

_SHARED_SHORTCUTS = 256
_SPARE_BUFFERS = 4
"""Buffers made ahead for a GPU's streams: Inductor's warm-up must allocate nothing that lasts."""


class Measurement(NamedTuple):
    label: Label
    tensor: torch.Tensor
    """A plain tensor, not a subclass."""
    histogram_divisor: float | torch.Tensor | None = None
    """What the values are divided by before they are binned, or None for no histogram."""
    frame: Frame | None = None
    """Where the tensor lies in the row's, if it is only a part of that."""
    stack: Stack | None = None

    def whole_frame(self) -> Frame:
        if self.tensor.layout is not torch.strided:
            return UNPLACED
        return self.frame or pieces.frame_of(self.tensor.shape)


@dataclass(frozen=True, slots=True)
class _Shortcut:
    """How to measure any tensor that is like one which has been measured."""

    is_alike: Callable[[torch.Tensor], bool]
    launch: Launch
    buffer: DeviceBuffer
    frame: Frame


class Recorder:
    """Launches a kernel for each tensor, and owns the buffers that the kernels write to."""

    def __init__(self, kernels: Kernels, fields: FieldSet, *, takes_projections: bool) -> None:
        self._kernels = kernels
        self._fields = fields
        self._takes_projections = takes_projections
        self._needs_only_a_launch = not (takes_projections or fields.measured)
        self._buffers: dict[tuple[Kernel, int], DeviceBuffer] = {}
        """One buffer for each kernel and stream."""
        self._shortcuts: dict[int, _Shortcut] = {}
        """The shortcut for each row's latest tensor."""
        self._shared_shortcuts: dict[Hashable, _Shortcut] = {}
        self._spares: dict[Kernel, list[DeviceBuffer]] = {}
        self._latest: tuple[DeviceBuffer, Label, Identity] | None = None
        """The latest measurement, if it took one slot, which is then the last of that buffer."""
        self.filled: list[HostBuffer] = []
        """What buffers held when they ran out of slots, until it is taken."""
        self.difficult_rows: set[int] = set()
        """The rows of which ``NativeKernel`` has left something unknown. Any thread may add."""
        self._lock = threading.RLock()  # Each device's backward pass has a thread of its own.
        for kernel in kernels.chosen.values():
            if kernel.device.pinned is not None:
                self._allocate_ahead(kernel)

    def try_launch(self, label: Label, tensor: torch.Tensor, identity: Identity = None) -> bool:
        """Measure a plain tensor that is like the last of its row. This is the hot path.

        Returns False, having done nothing, if the tensor needs :meth:`record`.
        """
        shortcut = self._shortcuts.get(label[0])
        if shortcut is None or not shortcut.is_alike(tensor):
            return False
        buffer = shortcut.buffer
        if not buffer.is_on_host and not buffer.kernel.device.launches_at_once(buffer.stream_id):
            return False
        address = tensor.data_ptr()
        # Freed memory has the address 0, plus the offset.
        if address <= 4 * tensor.storage_offset():
            return False
        with self._lock:
            slot = buffer.used
            if slot == buffers.SLOTS:
                return False
            shortcut.launch(address, buffer, slot)
            buffer.frames.append(shortcut.frame)
            buffer.labels += label
            buffer.used = slot + 1
            self._latest = buffer, label, identity
        return True

    def try_repeat(self, label: Label, identity: Identity) -> bool:
        """Give a label the latest measurement, if ``identity`` is its identity or its label."""
        with self._lock:
            if self._latest is None or label[0] in self.difficult_rows:
                return False
            buffer, *marks = self._latest
            if not buffer.used or identity not in marks:
                return False
            buffer.repeat_slot(label)
            self._latest = buffer, label, identity
        return True

    def record(self, measurement: Measurement, identity: Identity = None) -> None:
        """Measure a tensor now, before anything can overwrite or free it.

        Raises:
            Unmeasurable: The tensor has no statistics that can be trusted.
        """
        with self._lock, private.outside_dispatch_modes():
            self._latest = None
            written = self._record_one(measurement, checksum=False)
            if len(written) == 1:
                self._latest = written[0], measurement.label, identity

    def prepare_shortcut(self, row: int, tensor: torch.Tensor) -> None:
        """Let :meth:`try_launch` take a row's next tensors, if they are like this recorded one."""
        if not (self._needs_only_a_launch and tensors.is_dense(tensor)):
            return
        with self._lock, private.outside_dispatch_modes():
            buffer = self._buffer_for(tensor)
        # Rows share them, which keeps them few, and in the processor's cache.
        key = (buffer, tensor.dtype, tensor.shape, tensor.requires_grad)
        shortcut = self._shared_shortcuts.get(key)
        if shortcut is None or not shortcut.is_alike(tensor):
            launch = buffer.kernel.prepared(tensor)
            if launch is None:
                return
            if len(self._shared_shortcuts) == _SHARED_SHORTCUTS:
                self._shared_shortcuts.clear()
            shortcut = _Shortcut(private.likeness_test(tensor), launch, buffer, Frame(tensor.shape))
            self._shared_shortcuts[key] = shortcut
        self._shortcuts[row] = shortcut

    def record_all(
        self, measurements: Iterable[Measurement], *, checksum: bool
    ) -> list[tuple[Label, Exception]]:
        """Measure tensors that stay alive, in as few launches as possible. Returns the failures."""
        failures: list[tuple[Label, Exception]] = []
        alike: dict[tuple[torch.device, torch.dtype], list[Measurement]] = {}
        with self._lock, private.outside_dispatch_modes():
            self._latest = None
            for measurement in measurements:
                label, tensor, divisor, _, stack = measurement
                try:
                    is_usual = divisor is None and label[0] not in self.difficult_rows
                    if is_usual and tensors.is_dense(tensor):
                        waiting = alike.setdefault((tensor.device, tensor.dtype), [])
                        if stack is None:
                            waiting.append(measurement)
                        else:
                            cuts = stack.cut(tensor, measurement.whole_frame())
                            waiting += [Measurement(label, cut, None, frame) for cut, frame in cuts]
                    else:
                        self._record_one(measurement, checksum)
                except Exception as error:
                    failures.append((label, error))
            for waiting in alike.values():
                try:
                    while waiting:
                        del waiting[: self._record_batch(waiting, checksum)]
                except Exception as error:
                    failures += [(piece.label, error) for piece in waiting]
        return failures

    def stop_taking_projections(self) -> None:
        """Leave the projection field at zero from here on."""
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
            self.filled += [buffer.to_host() for buffer in self._buffers.values() if buffer.used]
            return self.take_filled()

    def send_to_host(self) -> None:
        """Start copying what is still on a device, where :meth:`peek` cannot see it."""
        for buffer in list(self._buffers.values()):
            if buffer.used and not buffer.is_on_host:
                with self._lock, private.outside_dispatch_modes():
                    self.filled.append(buffer.to_host())

    def peek(self) -> list[HostBuffer]:
        """List the buffers that are on the host or on their way, without taking them or a lock."""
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
        return buffer

    def _record_one(self, measurement: Measurement, checksum: bool) -> list[DeviceBuffer]:
        """Measure one tensor, and list the buffer of each slot that it has taken."""
        label, tensor, divisor, _, stack = measurement
        tensors.require_readable_now(tensor)
        values, omitted_zeros = tensors.stored_values(tensor)
        written = [self._record_zeros(measurement, omitted_zeros)] if omitted_zeros else []
        for piece, frame in pieces.cut(values, measurement.whole_frame(), stack):
            buffer = self._buffer_for(piece)
            kernel, histogram = buffer.kernel, None
            if divisor is not None:
                histogram = Histogram(len(buffer.histogram_labels), divisor)
            if label[0] in self.difficult_rows and isinstance(kernel, NativeKernel):
                kernel = TorchKernel(kernel.device, kernel.features)
            kernel.measure(piece, buffer, buffer.used, checksum, histogram)
            self._finish_slot(label, piece, frame, buffer)
            if histogram is not None:
                buffer.histogram_labels.append(label)
            written.append(buffer)
        return written

    def _record_zeros(self, measurement: Measurement, count: int) -> DeviceBuffer:
        """Record the zeros that a sparse tensor does not store."""
        buffer = self._buffer_for(measurement.tensor)
        device, slot = buffer.kernel.device, buffer.table[buffer.used]
        device.fill(slot, 0.0)
        device.fill(slot[columns.COUNT], count)
        device.fill(slot[columns.ZEROS], count)
        buffer.finish_slot(measurement.label, UNPLACED)
        if measurement.histogram_divisor is not None:
            bins = buffer.bins[len(buffer.histogram_labels)]
            device.fill(bins, 0.0)
            device.fill(bins[columns.ZERO_BIN], count)
            buffer.histogram_labels.append(measurement.label)
        return buffer

    def _record_batch(self, waiting: list[Measurement], checksum: bool) -> int:
        """Record as many alike dense tensors as there is room for, and return how many."""
        tensors.require_readable_now(waiting[0].tensor)
        tensors.require_floating_point(waiting[0].tensor)
        buffer = self._buffer_for(waiting[0].tensor)
        batch = waiting[: buffers.SLOTS - buffer.used]
        contents = [piece.tensor for piece in batch]
        buffer.kernel.measure_many(contents, buffer, buffer.used, checksum)
        for piece in batch:
            self._finish_slot(piece.label, piece.tensor, piece.whole_frame(), buffer)
        return len(batch)

    def _finish_slot(
        self, label: Label, piece: torch.Tensor, frame: Frame, buffer: DeviceBuffer
    ) -> None:
        """Add the fields that torch computes to the slot that a kernel has filled, and label it."""
        device, slot, column_of = buffer.kernel.device, buffer.used, self._fields.slot
        if self._takes_projections:
            projected = projection.project(pieces.in_memory_order(piece))
            device.copy(buffer.table[slot, column_of[PROJECTION]], projected)
        for field in self._fields.measured:
            assert field.measure is not None
            device.copy(buffer.table[slot, column_of[field]], field.measure(piece.detach()))
        buffer.finish_slot(label, frame)
