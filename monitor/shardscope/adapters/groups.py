"""Read ranks off torch's process groups and device meshes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist

from shardscope.adapters import private

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Axes = dict[str, tuple[int, ...]]
"""The global ranks along each known axis through this rank, in order."""

_MESH_NAMES = {
    "tp": ("tp", "mp", "sp", "tensor", "model", "tensor_parallel", "model_parallel"),
    "cp": ("cp", "context", "context_parallel"),
    "dp": ("dp", "ddp", "fsdp", "hsdp", "efsdp", "ep", "data", "batch", "replicate", "shard"),
    "pp": ("pp", "pipe", "pipeline", "pipeline_parallel"),
}


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def axis_named(name: str) -> str | None:
    """The axis that a mesh dimension's name usually stands for."""
    name = name.lower()
    if name.startswith(("dp_", "data_")):
        return "dp"
    for axis, names in _MESH_NAMES.items():
        if name in names:
            return axis
    return None


def ranks_along(mesh: DeviceMesh, dims: Collection[int]) -> tuple[int, ...]:
    """The ranks that differ from this one only in these dimensions of the mesh."""
    here = mesh.get_coordinate()
    if here is None:
        raise ValueError(f"rank {world()[0]} is not in {mesh}; only its members call watch")
    index = tuple(slice(None) if dim in dims else position for dim, position in enumerate(here))
    return tuple(mesh.mesh[index].flatten().tolist())


def mesh_axes(mesh: DeviceMesh, axis_of_dim: Sequence[str | None]) -> Axes:
    """The ranks along each axis, given the axis of each of the mesh's dimensions."""
    dims_of_axis: dict[str, list[int]] = {}
    for dim, axis in enumerate(axis_of_dim):
        if axis is not None:
            dims_of_axis.setdefault(axis, []).append(dim)
    return {axis: ranks_along(mesh, dims) for axis, dims in dims_of_axis.items()}


class CollectiveCounter:
    """Counts the collectives that the run itself starts among data-parallel replicas."""

    def __init__(self, data_ranks: Sequence[int], known: Sequence[dist.ProcessGroup]) -> None:
        """The ``known`` groups are counted, or else all that have exactly the ``data_ranks``.

        Any other may belong to a thread, such as a checkpoint's, that keeps no step with training.
        """
        known = [group for group in known if group.size() > 1]
        self._groups: list[weakref.ref[dist.ProcessGroup]] = []
        self._start = 0
        for group in private.joined_groups() if len(data_ranks) > 1 else ():
            with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
                if group in known or (not known and set(ranks_of(group)) == set(data_ranks)):
                    self._start += private.collectives_started(group)
                    self._groups.append(weakref.ref(group))

    def count(self) -> int:
        """The number of collectives since the counter was made."""
        total = 0
        for reference in self._groups:
            group = reference()
            if group is not None:
                total += private.collectives_started(group)
        return total - self._start


class ModelCollectives:
    """Counts the collectives that may be the model's arithmetic, and not DDP's or FSDP's."""

    def __init__(self, data_groups: Sequence[dist.ProcessGroup]) -> None:
        self._groups: list[tuple[tuple[int, ...], weakref.ref[dist.ProcessGroup]]] = []
        for group in private.joined_groups() if world()[1] > 1 else ():
            with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
                ranks = ranks_of(group)
                if len(ranks) > 1 and group not in data_groups:
                    private.collectives_started(group)
                    self._groups.append((ranks, weakref.ref(group)))

    def by_group(self) -> dict[tuple[int, ...], int]:
        """The number of collectives so far, keyed by each group's ranks."""
        counts: dict[tuple[int, ...], int] = {}
        for ranks, reference in self._groups:
            group = reference()
            if group is not None:
                counts[ranks] = counts.get(ranks, 0) + private.collectives_started(group)
        return counts
