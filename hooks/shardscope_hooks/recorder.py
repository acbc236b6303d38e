"""The one way from a tensor to the table. It never raises into the model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch

from shardscope_hooks import columns as c
from shardscope_hooks import private, tensors
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.table import Page, Sheet, Table
from shardscope_hooks.tensors import Unmeasurable

_PAGE_SLOTS = 2048


class Rows(Protocol):
    """What the recorder needs to know about rows, which to it are only numbers."""

    binned: set[int]
    """The rows that get a histogram."""

    def local(self, row: int, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor subclass. May raise :class:`Unmeasurable`."""

    def declare_compiled(self, row: int, layout: str) -> None:
        """Compiled code has passed on only this rank's part of such a tensor, and this text."""

    def histogram_divisor(self, row: int) -> float | torch.Tensor:
        """What to divide the row's values by before they are binned."""

    def miss(self, row: int, reason: str) -> None:
        """The row lacks a tensor in this step, so it has no value."""

    def fault(self, error: Exception) -> None:
        """The monitor's own code has failed. Call it while handling the exception."""


class _Measured(NamedTuple):
    """The latest tensor, without keeping it alive."""

    tensor: weakref.ref[torch.Tensor]
    version: int
    row: int
    page: Page
    generation: int
    slot: int

    def is_same(self, tensor: torch.Tensor, version: int | None, page: Page) -> bool:
        unchanged = self.tensor() is tensor and self.version == version
        return unchanged and self.page is page and self.generation == page.generation


class Recorder:
    """Measures tensors into a table."""

    def __init__(self, rows: Rows, kernels: Kernels, *, moments: bool) -> None:
        self.rows = rows
        self.active = False
        """Whether this step is measured. Hooks look at nothing else when it is not."""
        self.same_tensor: dict[tuple[int, int], bool] = {}
        """Pairs of rows whose tensors, when they seemed the same, proved to be so or not."""
        self._kernels = kernels
        self._moments = moments
        self._table = Table(_PAGE_SLOTS, c.SLOT_WIDTH + c.MOMENT_WIDTH * moments)
        self._latest: _Measured | None = None
        self._lock = threading.RLock()  # Each device's backward pass has a thread of its own.

    def send_to(self, sink: Callable[[Sheet], None]) -> None:
        """Where the table's contents go from now on."""
        self._table.sink = sink

    def record(self, row: int, tensor: torch.Tensor, time: int) -> None:
        """Measure a tensor now, before anything can overwrite or free it."""
        try:
            with self._lock, private.outside_dispatch_modes():
                values = self._readable(row, tensor)
                if values is not None:
                    self._record(row, values, time)
        except Exception as error:
            self._failed(row, error)

    def record_all(
        self,
        items: Iterable[tuple[int, torch.Tensor]],
        sink: Callable[[Sheet], None],
        *,
        checksum: bool = False,
    ) -> None:
        """Measure tensors that stay alive, in as few launches as possible, into ``sink``."""
        with self._lock, private.outside_dispatch_modes():
            self._table.flush()
            usual, self._table.sink = self._table.sink, sink
            try:
                self._record_all(items, checksum)
                self._table.flush()
            finally:
                self._table.sink = usual

    def flush(self) -> None:
        """Send everything recorded so far to the sink."""
        with self._lock, private.outside_dispatch_modes():
            self._table.flush()
            self._kernels.prepare()

    def close(self) -> None:
        self.active = False
        self._latest = None
        self._table.release()
        self._kernels.close()

    def _readable(self, row: int, tensor: torch.Tensor) -> torch.Tensor | None:
        """The stored values, or None if there are none. Implied zeros are entered here."""
        if private.in_functional_transform():
            raise Unmeasurable("it was computed under vmap or another torch.func transform")
        if type(tensor) not in tensors.PLAIN_TYPES:
            tensor = tensors.plain(self.rows.local(row, tensor))
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unmeasurable("it was computed while a CUDA graph was being captured")
        values, zeros = tensors.stored_values(tensor)
        if zeros:
            page = self._table.page_for(values)
            slot = page.values[page.used].zero_()
            slot[c.COUNT].fill_(zeros)
            slot[c.ZEROS].fill_(zeros)
            page.enter(row, page.used, 0)
            page.used += 1
            if row in self.rows.binned:
                page.histogram(row)[c.ZERO_BIN].add_(zeros)
        return values if values.numel() else None

    def _record(self, row: int, tensor: torch.Tensor, time: int) -> None:
        if not tensor.is_contiguous():
            self._record_pieces(row, tensor, time, checksum=False)
            return
        page, version, latest = self._table.page_for(tensor), private.version(tensor), self._latest
        if latest is not None and latest.is_same(tensor, version, page):
            # A write through .data or by a collective leaves the version as it was. So two rows
            # share a slot only once measuring both has shown that they agree.
            pair = (latest.row, row)
            same = self.same_tensor.get(pair)
            if same:
                page.enter(row, latest.slot, time)
                self._add_histogram(row, tensor, page)
                self._latest = latest._replace(row=row)
                return
            if same is None:
                page.twins.append((pair, latest.slot, page.used))
        slot = page.used
        self._kernels[tensor.device].measure(tensor, page.values, slot, False)
        self._finish(row, tensor, page, time)
        if version is not None:
            self._latest = _Measured(weakref.ref(tensor), version, row, page, page.generation, slot)

    def _record_pieces(self, row: int, tensor: torch.Tensor, time: int, checksum: bool) -> None:
        for piece in tensors.dense_pieces(tensor):
            page = self._table.page_for(piece)
            self._kernels[piece.device].measure(piece, page.values, page.used, checksum)
            self._finish(row, piece, page, time)

    def _record_all(self, items: Iterable[tuple[int, torch.Tensor]], checksum: bool) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[tuple[int, torch.Tensor]]] = {}
        for row, tensor in items:
            try:
                values = self._readable(row, tensor)
                if values is tensor and values.is_contiguous():
                    alike.setdefault((values.device, values.dtype), []).append((row, values))
                elif values is not None:  # Possibly a copy, which should not be kept for long.
                    self._record_pieces(row, values, 0, checksum)
            except Exception as error:
                self._failed(row, error)
        for (device, _), waiting in alike.items():
            while waiting:
                page = self._table.page_for(waiting[0][1])
                room = page.capacity - len(page.rows)
                batch, waiting = waiting[:room], waiting[room:]
                try:
                    contents = [tensor for _, tensor in batch]
                    self._kernels[device].measure_many(contents, page.values, page.used, checksum)
                    for row, tensor in batch:
                        self._finish(row, tensor, page, 0)
                except Exception as error:
                    for row, _ in batch:
                        self._failed(row, error)

    def _finish(self, row: int, tensor: torch.Tensor, page: Page, time: int) -> None:
        """Claim the slot that a kernel has just filled, and add the optional extras."""
        if self._moments:
            self._kernels[tensor.device].add_moments(tensor, page.values, page.used)
        page.enter(row, page.used, time)
        page.used += 1
        self._add_histogram(row, tensor, page)

    def _add_histogram(self, row: int, tensor: torch.Tensor, page: Page) -> None:
        if row in self.rows.binned:
            divisor = self.rows.histogram_divisor(row)
            self._kernels[tensor.device].add_histogram(tensor, page.histogram(row), divisor)

    def _failed(self, row: int, error: Exception) -> None:
        if isinstance(error, Unmeasurable):
            self.rows.miss(row, str(error))
        else:
            self.rows.miss(row, f"measuring it raised {type(error).__name__}")
            self.rows.fault(error)
