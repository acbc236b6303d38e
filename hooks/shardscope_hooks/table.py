"""The preallocated table that kernels write to, and its asynchronous copies on the host.

Every measurement takes a slot of its own, so no kernel reads what another wrote, and a tensor
that several rows share is measured once. There is one page of slots for each stream. A page is
written and copied on its own stream only, so that no stream ever waits for another.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardscope_hooks import columns

Twin = tuple[tuple[int, int], int, int]
"""Two rows that seemed to be given the same tensor, and the slot that each measured it into."""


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

    def ready(self) -> bool:
        return self._arrived is None or bool(self._arrived)

    def numpy(self) -> npt.NDArray[np.float64]:
        """The values, once :meth:`ready`."""
        return self._values.double().numpy()


@dataclass(frozen=True)
class Sheet:
    """The contents of a page. Entry ``i`` says that ``slots[i]`` belongs to ``rows[i]``."""

    values: HostCopy
    rows: list[int]
    slots: list[int]
    times: list[int]
    histograms: dict[int, HostCopy]
    twins: list[Twin]

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        return 200 * len(self.rows) + 8 * columns.HISTOGRAM_WIDTH * len(self.histograms)

    def ready(self) -> bool:
        return self.values.ready()  # It is copied last.


class Page:
    """Slots on one device, for one stream."""

    def __init__(self, capacity: int, width: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.values = torch.empty((capacity, width), dtype=torch.float64, device=device)
        self.capacity = capacity
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.generation = 0
        """Slot numbers mean nothing once this has changed."""
        self._clear()

    def enter(self, row: int, slot: int, time: int) -> None:
        self.rows.append(row)
        self.slots.append(slot)
        self.times.append(time)

    def histogram(self, row: int) -> torch.Tensor:
        if row not in self._histograms:
            with torch.inference_mode(False):
                self._histograms[row] = self.values.new_zeros(columns.HISTOGRAM_WIDTH)
        return self._histograms[row]

    def seal(self) -> Sheet:
        """Start copying the used slots to the host, and make all slots free again."""
        on_stream: Any = contextlib.nullcontext()
        if self._stream is not None:
            on_stream = torch.cuda.stream(self._stream)
        with on_stream:
            histograms = {row: HostCopy(bins) for row, bins in self._histograms.items()}
            values = HostCopy(self.values[: self.used])
        sheet = Sheet(values, self.rows, self.slots, self.times, histograms, self.twins)
        self._clear()
        return sheet

    def _clear(self) -> None:
        self.generation += 1
        self.used = 0
        self.rows: list[int] = []
        self.slots: list[int] = []
        self.times: list[int] = []
        self.twins: list[Twin] = []
        self._histograms: dict[int, torch.Tensor] = {}


class Table:
    """All pages of one rank. Their contents go to ``sink`` when they are full or flushed."""

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity = capacity
        self._width = width
        self._pages: dict[Hashable, Page] = {}
        self.sink: Callable[[Sheet], None] = lambda sheet: None

    def page_for(self, tensor: torch.Tensor) -> Page:
        """The page of the tensor's device and current stream, with at least one free slot."""
        key: Hashable = tensor.device
        if tensor.is_cuda:
            key = torch.cuda.current_stream(tensor.device)
        page = self._pages.get(key)
        if page is None:
            page = self._pages[key] = Page(self._capacity, self._width, tensor.device)
        elif len(page.rows) >= page.capacity:
            self.sink(page.seal())
        return page

    def flush(self) -> None:
        for page in self._pages.values():
            if page.rows:
                self.sink(page.seal())

    def release(self) -> None:
        self.sink = lambda sheet: None
        self._pages.clear()
