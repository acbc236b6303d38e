"""The preallocated buffers that kernels write to, and their asynchronous copies on the host.

Every measurement takes a slot of its own, so no kernel reads what another wrote. There is one
buffer for each stream. It is written and copied on that stream only, so that no stream ever waits
for another.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardscope_hooks import columns, devices
from shardscope_hooks.devices import Block
from shardscope_hooks.kernels.base import Kernel, Workspace
from shardscope_hooks.pieces import Frame
from shardscope_hooks.tensors import IN_UNKNOWN_GRAPH, Unmeasurable

Label = tuple[int, int, int]
"""What a measurement is of: its row, its origin (the pass, or the batch of weights), and its time
(see :mod:`shardscope_hooks.clock`). A named tuple would take as long to make as a launch.
"""

Labels = npt.NDArray[np.int64]
"""``[measurement, item of its label]``"""

Identity = Hashable
"""A mark that tensors share only if they provably have the same values. None proves nothing."""

SLOTS = 2048
HISTOGRAMS = 256
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def as_array(labels: Sequence[Label] | Sequence[int]) -> Labels:
    return np.array(labels, np.int64).reshape(-1, 3)


class HostCopy:
    """A tensor's values on their way to the host. Neither making nor polling it synchronises.

    Once it is made, any thread may read it or let go of it, and none of that calls the device.
    """

    _block: Block | None = None

    def __init__(self, tensor: torch.Tensor, lines: list[int] | None = None) -> None:
        """``lines`` picks some along the first dim, on the host."""
        self._lines = lines
        tensor = tensor.detach() if tensor.requires_grad else tensor
        device = devices.of(tensor.device)
        if device.is_capturing():
            raise Unmeasurable(IN_UNKNOWN_GRAPH)
        self._pool = device.pinned
        if self._pool is None:
            self._values = tensor.to("cpu", copy=True)
        else:
            self._block, self._values = self._pool.download(tensor)

    def is_ready(self) -> bool:
        return self._block is None or self._block.is_done()

    def numpy(self) -> npt.NDArray[np.float64]:
        """Return the values. Call this only once the copy is ready."""
        values = self._values.to(torch.float64, copy=self._block is not None).numpy()
        return values if self._lines is None else values[self._lines]

    def array(self) -> npt.NDArray[Any]:
        """Return a copy in the tensor's own dtype, or in float32 where numpy lacks that."""
        values = self._values.resolve_conj().resolve_neg()
        if values.is_floating_point() and values.dtype not in _NUMPY_FLOATS:
            values = values.float()
        return values.numpy().copy()

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def item(self) -> float:
        return float(self.numpy().item())

    def __del__(self) -> None:
        if self._block is not None and self._pool is not None:
            self._pool.release(self._block)


@dataclass(frozen=True)
class HostBuffer:
    """What some slots and histograms of a device held."""

    slots: HostCopy
    labels: Labels
    frames: Sequence[Frame]
    histograms: HostCopy | None
    histogram_labels: Labels

    @property
    def nbytes(self) -> int:
        """An estimate of the host memory that the buffer takes."""
        return 200 * len(self.labels) + 8 * columns.HISTOGRAM_WIDTH * len(self.histogram_labels)

    def is_ready(self) -> bool:
        return self.slots.is_ready()  # They are copied last.


class DeviceBuffer(Workspace):
    """Slots for one kernel on one stream."""

    def __init__(self, kernel: Kernel, slot_width: int) -> None:
        device = kernel.device
        histograms = HISTOGRAMS if kernel.features.histograms else 0
        super().__init__(
            device.zeros(SLOTS, slot_width),
            device.zeros(histograms, columns.HISTOGRAM_WIDTH),
            device.zeros(kernel.scratch_size(for_batches=True)),
            device.stream_id(),
        )
        self.kernel = kernel
        self.where = device.where
        self.is_on_host = device.pinned is None and self.table.is_cpu
        self.used = 0
        self.labels: list[int] = []
        """The used slots' labels, flat: thousands of tuples would keep the garbage collector busy.
        """
        self.frames: list[Frame] = []
        self._repeats: list[int] = []
        """A slot and a further label, flat, for each tensor that had the same values as that."""
        self.histogram_labels: list[Label] = []
        self.stream = device.current_stream()

    def move_to_current_stream(self) -> None:
        """Reassign a buffer that is unused, and whose zeros the device has finished writing."""
        self.stream_id = self.kernel.device.stream_id()
        self.stream = self.kernel.device.current_stream()

    def finish_slot(self, label: Label, frame: Frame) -> None:
        self.frames.append(frame)
        self.labels += label
        self.used += 1

    def repeat_slot(self, label: Label) -> None:
        """Give the latest slot a further label."""
        self._repeats += (self.used - 1, *label)

    def is_full(self) -> bool:
        return self.used == SLOTS or len(self.histogram_labels) == HISTOGRAMS

    def peek(self) -> HostBuffer | None:
        """Copy the used slots of a buffer that is on the host. Any thread may call this."""
        frames, labels = self.frames, self.labels
        repeats, used = list(self._repeats), list(labels)
        if len(frames) < len(used) // 3:  # They are being sent on.
            return None
        copied = self._start_copy(used, frames, repeats)
        is_intact = self.labels is labels  # Otherwise they have been sent on, and written over.
        return HostBuffer(*copied, None, as_array([])) if is_intact and used else None

    def to_host(self) -> HostBuffer:
        """Start copying the used slots to the host, and make all slots free again."""
        histograms = None
        with self.kernel.device.on_stream(self.stream):
            if self.histogram_labels:
                histograms = HostCopy(self.bins[: len(self.histogram_labels)])
            copied = self._start_copy(self.labels, self.frames, self._repeats)
        contents = HostBuffer(*copied, histograms, as_array(self.histogram_labels))
        self.used = 0
        self.labels, self.frames, self._repeats = [], [], []
        self.histogram_labels = []
        return contents

    def _start_copy(
        self, labels: list[int], frames: list[Frame], repeats: list[int]
    ) -> tuple[HostCopy, Labels, list[Frame]]:
        """Copy the slots that have these labels, with a line for each label."""
        count = len(labels) // 3
        if not repeats:
            return HostCopy(self.table[:count]), as_array(labels), frames[:count]
        further = np.array(repeats, np.int64).reshape(-1, 4)
        lines = [*range(count), *repeats[::4]]
        all_labels = np.vstack([as_array(labels), further[:, 1:]])
        return HostCopy(self.table[:count], lines), all_labels, [frames[line] for line in lines]
