"""The slots that the launches in a CUDA graph write to.

A captured launch has a fixed slot, and runs again at each replay. The slots are copied to the host
right after a replay, and labelled with the pass that it belonged to. All memory is allocated before
a capture begins, and so outside the graph's pool.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, final

import torch

from shardscope_hooks import columns, pieces, private, tensors
from shardscope_hooks.buffers import HostBuffer, HostCopy, Label, as_array
from shardscope_hooks.fields import FieldSet
from shardscope_hooks.kernels.base import Histogram, Kernel, Workspace
from shardscope_hooks.pieces import Frame
from shardscope_hooks.recorder import Measurement
from shardscope_hooks.tensors import Unmeasurable

SLOTS = 1 << 17
HISTOGRAMS = 1 << 12
"""The least room that one graph has for slots and for histograms."""
_SMALL_COPY = 256
"""Copies that take more slots than this leave half of the room to the measurements."""
_STREAMS = 8
_NO_ROOM = "its CUDA graph has too many tensors, histograms or streams; narrow include="


class GraphMemory:
    """The memory from which one monitor's graphs on one device take their parts, in turn."""

    def __init__(self, kernel: Kernel, fields: FieldSet, kinds: Sequence[str]) -> None:
        """Each of the ``kinds`` can be switched on and off between replays."""
        self.kernel = kernel
        self.fields = fields
        self.kinds = kinds
        self.free_slots = self.free_bins = torch.empty(0, device="cpu")
        self._free_scratch: list[torch.Tensor] = []
        self._scratch: weakref.WeakValueDictionary[Hashable, torch.Tensor]
        self._scratch = weakref.WeakValueDictionary()

    def begin_capture(self, pool: Hashable) -> GraphBuffer:
        """Reserve memory just before a capture. ``pool`` is None unless graphs share theirs."""
        device, needs_wait = self.kernel.device, False
        histograms = HISTOGRAMS if self.kernel.features.histograms else 0
        if len(self.free_slots) < SLOTS or len(self.free_bins) < histograms:
            self.free_slots = device.zeros(2 * SLOTS, self.fields.slot_width)
            self.free_bins = device.zeros(2 * histograms, columns.HISTOGRAM_WIDTH)
            needs_wait = True
        while len(self._free_scratch) < _STREAMS:
            self._free_scratch.append(device.zeros(self.kernel.scratch_size(for_batches=False)))
            needs_wait = True
        if needs_wait:  # The graph may be replayed on any stream.
            device.synchronize()
        return GraphBuffer(self, object() if pool is None else pool)

    def scratch(self, pool: Hashable, stream_id: int) -> torch.Tensor:
        """Get a stream's scratch memory. Graphs of one pool never run at once, so they share it."""
        scratch = self._scratch.get((pool, stream_id))
        if scratch is None:
            if not self._free_scratch:
                raise Unmeasurable(_NO_ROOM)
            scratch = self._scratch[pool, stream_id] = self._free_scratch.pop()
        return scratch


@final
class Captured(NamedTuple):
    """Stands for a tensor that each replay of a graph computes and measures anew."""

    slots: range = range(0)
    histograms: range = range(0)
    buffer: GraphBuffer | None = None
    problem: str | None = None
    """Why the tensor is not measured, if it is not."""

    def label(self, label: Label) -> None:
        """Say what the latest replay's measurement is of. Without that, it is thrown away."""
        if self.buffer is None:
            raise Unmeasurable(self.problem)
        for slot in self.slots:
            self.buffer.labels.append((slot, label))
        for histogram in self.histograms:
            self.buffer.histogram_labels[histogram] = label


class GraphBuffer:
    """One graph's slots, which have to live as long as the graph that writes to them."""

    def __init__(self, memory: GraphMemory, pool: Hashable) -> None:
        self._memory = memory
        self._kernel = memory.kernel
        self._pool = pool
        self._switches = dict(zip(memory.kinds, memory.free_slots[0], strict=False))
        self._switched_on: set[str] = set()
        self._used_kinds: set[str] = set()
        self._table = memory.free_slots[1:]
        self._bins = memory.free_bins
        self._workspaces: dict[int, Workspace] = {}
        self._slot_count = self._histogram_count = 0
        self._frames: dict[int, Frame] = {}
        self.labels: list[tuple[int, Label]] = []
        """The labels of the latest replay, each with its slot. Some may share one."""
        self.histogram_labels: dict[int, Label] = {}

    # During the capture.

    def measure(self, kind: str, measurement: Measurement) -> Captured:
        """Capture the launches for a measurement, whose label is given at each replay."""
        _, tensor, divisor, _, stack = measurement
        self._require_capturable(tensor)
        first_slot, first_histogram = self._slot_count, self._histogram_count
        with private.outside_dispatch_modes():
            values, _ = tensors.stored_values(tensor)
            for piece, frame in pieces.cut(values, measurement.whole_frame(), stack):
                self._frames[self._slot_count] = frame
                self._launch(kind, piece, divisor)
        self._used_kinds.add(kind)
        slots = range(first_slot, self._slot_count)
        return Captured(slots, range(first_histogram, self._histogram_count), self)

    def switches(self, kinds: Sequence[str]) -> list[torch.Tensor]:
        """The words on the device that say whether a replay measures each of these kinds."""
        return [self._switches[kind] for kind in kinds]

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """Capture a copy of a small tensor, to a place where it outlasts a replay."""
        self._require_on_device(tensor)
        count = math.ceil(tensor.nbytes / self._table[0].nbytes)
        if count > _SMALL_COPY and self._slot_count + count > SLOTS // 2:
            raise Unmeasurable("it is too large to be copied out of a CUDA graph")
        first = self._take_slots(count)
        with private.outside_dispatch_modes():
            place = self._table[first : first + count].view(-1).view(tensor.dtype)
            place = place[: tensor.numel()].view(tensor.shape)
            self._kernel.device.copy(place, tensor.detach())
        return place

    def end_capture(self) -> None:
        self._memory.free_slots = self._table[self._slot_count :]
        self._memory.free_bins = self._bins[self._histogram_count :]

    def _require_on_device(self, tensor: torch.Tensor) -> None:
        device = self._kernel.device
        if tensor.device != device.where or not device.is_capturing():
            raise Unmeasurable("it was computed beside a CUDA graph, and a replay does not do that")

    def _require_capturable(self, tensor: torch.Tensor) -> None:
        self._require_on_device(tensor)
        tensors.require_floating_point(tensor)
        if private.in_functional_transform() or tensor.layout is not torch.strided:
            raise Unmeasurable("it is sparse or under a torch.func transform, in a CUDA graph")
        if tensor.dtype not in self._kernel.fused_dtypes:
            raise Unmeasurable(f"{tensors.dtype_name(tensor)} is not measured in a CUDA graph")

    def _take_slots(self, count: int) -> int:
        """Reserve consecutive slots, and return the first."""
        if self._slot_count + count > len(self._table):
            raise Unmeasurable(_NO_ROOM)
        self._slot_count += count
        return self._slot_count - count

    def _launch(self, kind: str, piece: torch.Tensor, divisor: float | torch.Tensor | None) -> None:
        device, fields = self._kernel.device, self._memory.fields
        stream_id = device.stream_id()
        if stream_id not in self._workspaces:
            scratch = self._memory.scratch(self._pool, stream_id)
            self._workspaces[stream_id] = Workspace(self._table, self._bins, scratch, stream_id)
        histogram = None
        if divisor is not None:
            if self._histogram_count == len(self._bins):
                raise Unmeasurable(_NO_ROOM)
            histogram = Histogram(self._histogram_count, divisor)
            self._histogram_count += 1
        slot, out = self._take_slots(1), self._workspaces[stream_id]
        self._kernel.measure_if(self._switches[kind], piece, out, slot, histogram)
        for field in fields.measured:
            assert field.measure is not None
            device.copy(self._table[slot, fields.slot[field]], field.measure(piece.detach()))

    # Around a replay, on its stream.

    def switch_on(self, kinds: Collection[str]) -> None:
        """Have the next replay measure these kinds. Other kinds' launches return at once."""
        wanted = self._used_kinds.intersection(kinds)
        if wanted != self._switched_on and not self._kernel.device.is_capturing():
            with private.outside_dispatch_modes():
                for kind in wanted ^ self._switched_on:
                    self._kernel.device.fill(self._switches[kind], float(kind in wanted))
            self._switched_on = wanted

    def to_host(self) -> HostBuffer | None:
        """Start copying the slots that have been labelled since the last time."""
        labels, self.labels = self.labels, []
        histogram_labels, self.histogram_labels = self.histogram_labels, {}
        if not labels:
            return None
        histograms = None
        with private.outside_dispatch_modes():
            if histogram_labels:
                histograms = HostCopy(self._bins[: self._histogram_count], list(histogram_labels))
            slots = HostCopy(self._table[: self._slot_count], [slot for slot, _ in labels])
        return HostBuffer(
            slots,
            as_array([label for _, label in labels]),
            [self._frames[slot] for slot, _ in labels],
            histograms,
            as_array(list(histogram_labels.values())),
        )
