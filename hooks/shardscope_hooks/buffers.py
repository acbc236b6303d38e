"""The preallocated buffers that kernels write to, and their asynchronous copies on the host.

Every measurement takes a slot of its own, so no kernel reads what another wrote. There is one
buffer for each stream. It is written and copied on that stream only, so that no stream ever waits
for another.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from shardscope_hooks import columns


class Label(NamedTuple):
    """What a measurement is of."""

    row: int
    origin: int
    """The pass, or the batch of weights, that it belongs to."""
    time: int = 0
    """See :mod:`shardscope_hooks.clock`."""


class HostCopy:
    """A tensor's values on their way to the host. Neither making nor polling it synchronises."""

    def __init__(self, tensor: torch.Tensor) -> None:
        tensor = tensor.detach()
        self._values = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        # The end of the copy is marked in pinned memory and not by an event, because querying an
        # event from the background thread would invalidate a CUDA graph being captured.
        self._arrived: torch.Tensor | None = None
        if tensor.is_cuda:
            self._arrived = torch.zeros(1, device="cpu", pin_memory=True)
            self._arrived.copy_(torch.ones(1, device=tensor.device), non_blocking=True)

    def is_ready(self) -> bool:
        return self._arrived is None or bool(self._arrived)

    def numpy(self) -> npt.NDArray[np.float64]:
        """The values, once it is ready."""
        return self._values.double().numpy()

    def item(self) -> float:
        return float(self.numpy().item())


@dataclass(frozen=True)
class HostBuffer:
    """What a device buffer held."""

    slots: HostCopy
    labels: list[Label]
    """For each slot."""
    histograms: dict[Label, HostCopy]

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        return 200 * len(self.labels) + 8 * columns.HISTOGRAM_WIDTH * len(self.histograms)

    def is_ready(self) -> bool:
        return self.slots.is_ready()  # They are copied last.


class DeviceBuffer:
    """Slots on one device, for one stream. ``len(labels)`` of them are in use."""

    def __init__(self, capacity: int, width: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.slots = torch.zeros((capacity, width), dtype=torch.float64, device=device)
        self.capacity = capacity
        self.labels: list[Label] = []
        self._histograms: dict[Label, torch.Tensor] = {}
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def histogram(self, label: Label) -> torch.Tensor:
        """The bins of a row and origin, whatever the time."""
        key = Label(label.row, label.origin)
        if key not in self._histograms:
            with torch.inference_mode(False):
                self._histograms[key] = self.slots.new_zeros(columns.HISTOGRAM_WIDTH)
        return self._histograms[key]

    def peek(self) -> HostBuffer | None:
        """For a buffer on the CPU, a copy of its used slots. Any thread may call this."""
        labels = self.labels
        used = list(labels)
        slots = HostCopy(self.slots[: len(used)])
        is_intact = self.labels is labels  # Otherwise they have been sent on, and written over.
        return HostBuffer(slots, used, {}) if is_intact and used else None

    def to_host(self) -> HostBuffer:
        """Start copying the used slots to the host, and make all slots free again."""
        on_stream: Any = contextlib.nullcontext()
        if self._stream is not None:
            on_stream = torch.cuda.stream(self._stream)
        with on_stream:
            histograms = {label: HostCopy(bins) for label, bins in self._histograms.items()}
            slots = HostCopy(self.slots[: len(self.labels)])
        contents = HostBuffer(slots, self.labels, histograms)
        self.labels = []
        self._histograms = {}
        return contents
