"""Weight shards: ``--tensor-parallel-num-weight-shards``, which Megatron's source calls GTP.

The ranks of a *shard group* train on different data, like any data-parallel ranks. Each holds some
rows of every linear layer's and embedding's weight, and they gather the rest for each pass. So
activations are as under data parallelism, and only weights and what derives from them differ.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from shardscope.core.placement import Copies


def is_weight_shard(parameter: object) -> bool:
    return getattr(parameter, "is_gtp_weight_remat", False) is True


def without_padding(parameter: Any, values: torch.Tensor, start: int = 0) -> torch.Tensor:
    """Cut off the rows of zeros that Megatron appends to a weight before it splits that.

    ``values`` has the parameter's shape, or is the part of the flattened one from ``start`` on.
    """
    if not parameter.pad_length:
        return values
    rows, group = len(parameter), parameter.group
    real_rows = rows * (group.size() - group.rank()) - parameter.pad_length
    if values.dim() > 1:
        return values[: max(real_rows, 0)]
    return values[: max(real_rows * math.prod(parameter.shape[1:]) - start, 0)]


def weight_without_padding(parameter: Any) -> torch.Tensor:
    return without_padding(parameter, parameter)


@dataclass(frozen=True)
class ShardGroups:
    """The two factors of this rank's data-parallel group, for dense weights or for experts."""

    rank: int
    shard_ranks: tuple[int, ...]
    """The ranks among which each weight is split."""
    replica_ranks: tuple[int, ...]
    """The ranks that hold the same shard. Megatron calls only these data-parallel."""

    def all_ranks(self) -> tuple[int, ...]:
        offsets = [peer - self.rank for peer in self.shard_ranks]
        return tuple(sorted(rank + offset for rank in self.replica_ranks for offset in offsets))

    def copies(self, parameter: object, unsharded: Copies) -> Copies:
        """This rank's copy of a weight, given what that would be if no weight were split.

        Replicas get consecutive numbers, since they are what a distributed optimizer slices among.
        """
        shards, replicas = len(self.shard_ranks), len(self.replica_ranks)
        # The tensor-parallel ranks of an expert may hold further copies.
        further = unsharded.number // (shards * replicas)
        replica = self.replica_ranks.index(self.rank)
        if is_weight_shard(parameter):
            number = further * replicas + replica
            piece = unsharded.piece + self.rank - min(self.shard_ranks)
            return Copies(number, unsharded.total // shards, piece, is_spare=number > 0)
        number = (further * shards + self.shard_ranks.index(self.rank)) * replicas + replica
        return unsharded._replace(number=number)
