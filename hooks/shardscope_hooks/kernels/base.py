"""The interface of a kernel, and the memory that it writes to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardscope_hooks.attention.fused import FusedCall
from shardscope_hooks.attention.logits import PerQuery
from shardscope_hooks.devices import Device

SAFE_MAGNITUDES = (1e-15, 1e15)
"""A block whose largest magnitude lies within these can be squared and summed in float32."""


@dataclass(frozen=True)
class Features:
    """What a monitor will ask of its kernels, beyond the columns that every slot has."""

    moments: bool = False
    histograms: bool = False
    checksums: bool = False
    counts: bool = False
    """Whether NaNs and infinities have to be counted, even where that takes further passes."""
    attention: bool = False


class Workspace:
    """The float64 memory that one stream's launches write to."""

    def __init__(
        self, table: torch.Tensor, bins: torch.Tensor, scratch: torch.Tensor, stream_id: int
    ) -> None:
        self.table = table
        """``[slot, column]``"""
        self.bins = bins
        """``[histogram, bin]``"""
        self.scratch = scratch
        """Working memory for the kernel, which is zero at first."""
        self.stream_id = stream_id
        # Asking a tensor for these at each launch would cost more than the launch.
        self.table_address = table.data_ptr()
        self.slot_bytes = table.stride(0) * table.element_size()
        self.scratch_address = scratch.data_ptr()


Launch = Callable[[int, Workspace, int], None]
"""A function of a tensor's address, the workspace and the slot. Its device has to be current."""


class Histogram(NamedTuple):
    """A request to count the finite elements of ``tensor / divisor``."""

    number: int
    """Which of the workspace's histograms is overwritten."""
    divisor: float | torch.Tensor
    """A number, or a 0-dim float64 tensor."""


class Kernel:
    """Measures on one device, without synchronising. Each tensor is a piece: see ``pieces.py``."""

    name: str
    fused_dtypes: Collection[torch.dtype] = ()
    """The dtypes that the kernel reads through their address, with no torch operation."""
    is_capturable = False
    """Whether the kernel has :meth:`measure_if`, for its fused dtypes."""
    fuses_attention = False
    """Whether the kernel has a :meth:`reduce_attention` that has not failed."""

    def __init__(self, device: Device, features: Features) -> None:
        self.device = device
        self.features = features

    def scratch_size(self, *, for_batches: bool) -> int:
        """The size of a workspace's scratch memory, in float64 words."""
        return 0

    def measure(
        self,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool = False,
        histogram: Histogram | None = None,
    ) -> None:
        """Write a slot's first ``SLOT_WIDTH`` columns, and its moments if they are a feature."""
        raise NotImplementedError

    def prepared(self, like: torch.Tensor) -> Launch | None:
        """Make the launch with the least host work, for contiguous tensors of one dtype and shape
        that need no checksum and no histogram. None if they have to take :meth:`measure`.
        """
        return None

    def measure_many(
        self, tensors: Sequence[torch.Tensor], out: Workspace, slot: int, checksum: bool
    ) -> None:
        """Measure contiguous tensors of one dtype into consecutive slots."""
        for offset, tensor in enumerate(tensors):
            self.measure(tensor, out, slot + offset, checksum)

    def measure_if(
        self,
        switch: torch.Tensor,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        histogram: Histogram | None,
    ) -> None:
        """Capture a launch that returns at once while ``switch`` is zero on the device."""
        raise NotImplementedError

    def reduce_attention(self, call: FusedCall, switches: Sequence[torch.Tensor] = ()) -> PerQuery:
        """Reduce an attention's logits in one launch, which returns at once while it has some
        ``switches`` and all are zero on the device.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Release whatever the kernel holds."""
