"""DTensor: its meshes give the arrangement, and its placements decide the merge.

Only local tensors are ever touched, since an operation on a DTensor may start a collective.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardscope import private
from shardscope.adapters.base import Adapter, Passage, Removable
from shardscope.adapters.fsdp import Fsdp2Adapter
from shardscope.capture.model import Chunk, Node
from shardscope.core import kinds
from shardscope.core.placement import Placement, PlacementHint, ShardingInfo, Source
from shardscope.group import Axes, axis_named, mesh_axes
from shardscope_hooks.attachments import Hook, attach_after
from shardscope_hooks.outputs import output_tensors
from shardscope_hooks.probes import Context, Role

_LETTERS = {"R": Placement.REPLICATED, "P": Placement.PARTIAL, "S": Placement.SHARDED}


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


class DTensorAdapter(Adapter):
    def __init__(self, fsdp: Fsdp2Adapter) -> None:
        self._fsdp = fsdp
        self._spreads: dict[tuple[Any, ...], ShardingInfo] = {}
        self._peeks: dict[Node, _Peek] = {}

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks

    def axes(self) -> Axes:
        held = ((w, self._fsdp.parameter(w), w.parameter) for c in self.chunks for w in c.weights)
        tensors: list[Any] = [sharded if sharded is not None else own for _, sharded, own in held]
        meshes = list(dict.fromkeys(t.device_mesh for t in tensors if is_dtensor(t)))
        data = {*self._fsdp.axes().get("dp", ())}
        axes: Axes = {}
        for mesh in sorted(meshes, key=lambda mesh: -mesh.size()):
            root = _root_of(mesh)
            if named := [axis_named(name) for name in root.mesh_dim_names or ()]:
                # A name says more than a role, unless FSDP shards over what it calls tp.
                found = mesh_axes(root, named)
                if len(data & {*found.get("tp", ())}) < 2:
                    axes = {axis: ranks for axis, ranks in found.items() if axis != "dp"} | axes
            # What FSDP does not shard over, and no name claims for another axis, is tp.
            names = mesh.mesh_dim_names or [""] * mesh.ndim
            roles = [
                "tp" if axis_named(name) in (None, "tp") and not {*line} <= data else None
                for name, line in zip(names, _lines(mesh), strict=True)
            ]
            axes = mesh_axes(mesh, roles) | axes
        return axes

    def attach(self, contexts: Sequence[Context]) -> list[Removable]:
        """A parallel style's own hook may turn the output into a plain tensor; look before it."""
        if self.position.tp == 1 or "torch.distributed.tensor" not in sys.modules:
            return []
        nodes = (node for chunk in self.chunks for node in chunk.nodes)
        self._peeks = {node: _Peek() for node in nodes if _has_style(node.module)}
        return [attach_after(n.module, peek, prepend=True) for n, peek in self._peeks.items()]

    def role(self, passage: Passage) -> Role | None:
        weight: Any = private.own_weight(passage.node.module)
        if passage.node not in self._peeks or not is_dtensor(weight):
            return None
        split = self._tp_dimension(weight)
        if not isinstance(passage.node.module, nn.Linear) or split is None:
            return None
        if passage.kind in (kinds.INPUT, kinds.INPUT_GRAD):
            return (
                Role.ROW_INPUT
                if split == 1 and not _is_whole(passage.tensor, weight.shape[1])
                else None
            )
        sharded = split == 0 and not _is_whole(passage.tensor, weight.shape[0])
        return Role.COLUMN_OUTPUT if sharded else Role.WHOLE

    def flow_spread(self, passage: Passage) -> ShardingInfo | None:
        tensor = passage.tensor
        if tensor is None or is_dtensor(tensor):
            return None
        if self.role(passage) in (Role.COLUMN_OUTPUT, Role.ROW_INPUT):
            return ShardingInfo(PlacementHint(Placement.SHARDED, Source.DTENSOR))
        peek = self._peeks.get(passage.node)
        shape = peek and peek.shapes.get(passage.suffix)
        if shape is None or passage.kind in (kinds.INPUT, kinds.INPUT_GRAD):
            return None
        placement = Placement.REPLICATED if tensor.shape == shape else Placement.SHARDED
        return ShardingInfo(PlacementHint(placement, Source.DTENSOR))

    def local(self, tensor: torch.Tensor, kind: str) -> tuple[torch.Tensor, ShardingInfo] | None:
        if not is_dtensor(tensor):
            return None
        dtensor: Any = tensor
        key = (dtensor.device_mesh, dtensor.placements, kind in kinds.FLOWING)
        if key not in self._spreads:
            self._spreads[key] = self._spread(*key)
        return dtensor._local_tensor, self._spreads[key]

    def compiled_spread(self, layout: str, kind: str) -> ShardingInfo | None:
        dims = [(int(dim[:-1]), dim[-1]) for dim in layout.split(",") if dim[:-1] != "1"]
        if not dims:
            return ShardingInfo()
        if len(dims) == 1 and dims[0][0] == self.position.tp:
            return ShardingInfo(PlacementHint(_LETTERS[dims[0][1]], Source.DTENSOR))
        return ShardingInfo(
            withheld_because=f"in compiled code, its mesh ({layout}) is not the tp group alone"
        )

    def _spread(self, mesh: Any, placements: Sequence[Any], flowing: bool) -> ShardingInfo:
        position = self.position
        unknown = ShardingInfo(
            withheld_because=f"its placements {placements} on {mesh} are not understood"
        )
        on_tp, tp_size, sharded_dims = set(), 1, []
        for placement, line in zip(placements, _lines(mesh), strict=True):
            word = _word_for(placement)
            if len(line) > 1 and {*line} <= {*position.tp_ranks}:
                on_tp.add(word)
                tp_size *= len(line)
            elif len(line) > 1:
                if flowing or word is None or not {*line} <= {*position.data_ranks}:
                    return unknown
                if word is Placement.PARTIAL:
                    return ShardingInfo(
                        withheld_because="it is a partial sum over data-parallel ranks"
                    )
            over_data = word is Placement.SHARDED and {*line} <= {*position.data_ranks}
            sharded_dims.append("dp" if over_data else None)
        if len(on_tp) > 1 or None in on_tp or tp_size not in (1, position.tp):
            return unknown
        claim = next((PlacementHint(word, Source.DTENSOR) for word in on_tp if word), None)
        if flowing:
            return ShardingInfo(claim)
        copies = position.copies_of_shard(mesh_axes(mesh, sharded_dims).get("dp", [position.rank]))
        return unknown if copies is None else ShardingInfo(claim, copies)

    def _tp_dimension(self, weight: Any) -> int | None:
        """The dimension of the tensor that is split among the tensor-parallel ranks."""
        for placement, line in zip(weight.placements, _lines(weight.device_mesh), strict=True):
            if {*line} == {*self.position.tp_ranks}:
                return getattr(placement, "dim", None)
        return None


class _Peek(Hook):
    """Notes the global shapes of a module's DTensor outputs."""

    __slots__ = ("shapes",)

    def __init__(self) -> None:
        self.shapes: dict[str, torch.Size] = {}

    def __call__(self, *call: Any) -> None:
        if not torch.compiler.is_compiling():
            found = output_tensors(call[2])
            self.shapes = {suffix: tensor.shape for suffix, tensor in found if is_dtensor(tensor)}


def _word_for(placement: Any) -> Placement | None:
    if placement.is_replicate():
        return Placement.REPLICATED
    if placement.is_partial():
        return Placement.PARTIAL
    strided = type(placement).__name__ == "_StridedShard"  # FSDP's shard of a shard.
    return Placement.SHARDED if placement.is_shard() or strided else None


def _lines(mesh: Any) -> list[tuple[int, ...]]:
    """For each dimension of the mesh, the ranks along it through this one."""
    picks = ([("dp" if d == dim else None) for d in range(mesh.ndim)] for dim in range(mesh.ndim))
    return [mesh_axes(mesh, pick)["dp"] for pick in picks]


def _root_of(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)


def _has_style(module: nn.Module) -> bool:
    origins = (getattr(hook, "__module__", None) or "" for hook in private.forward_hooks(module))
    return any(origin.startswith("torch.distributed.tensor") for origin in origins)


def _is_whole(tensor: torch.Tensor | None, features: int) -> bool:
    """Whether a linear layer's input or output has all of its features on this rank."""
    if tensor is None:
        return False
    local: Any = tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
    return bool(math.prod(local.shape[-1:]) == features)
