"""``torch.distributed.pipelining``: its stages give the pipeline's group and order."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from shardscope.adapters.base import Adapter, LoopListener, all_nodes
from shardscope.adapters.descriptions import ModelDescription, RankDescription
from shardscope.adapters.groups import ranks_of, world
from shardscope.adapters.model import Chunk
from shardscope.core.grid import RankView
from shardscope_hooks.attachments import MethodWrapper, Removable

_STAGE_MODULE = "torch.distributed.pipelining.stage"
_SHAPE_INFERENCE = (
    "_forward_metadata_inference",
    "_backward_metadata_inference",  # It runs the loss, which may call modules.
    "_shape_inference",  # Older torch.
)


class PipeliningAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._stages: dict[Chunk, Any] = {}
        if _STAGE_MODULE not in sys.modules or not dist.is_initialized():
            return  # There can be no stages.
        base = sys.modules[_STAGE_MODULE]._PipelineStageBase
        stages = [item for item in given if isinstance(item, base)]
        has_own_pipeline = any(
            type(node.module).__module__.startswith("megatron.core.models")
            for node in all_nodes(chunks)
        )
        if not stages and not has_own_pipeline:
            stages = _instances_of(base)
        for chunk in chunks:
            modules = {id(module) for module in (chunk.root, *chunk.wrappers)}
            for stage in stages:
                if id(getattr(stage, "submod", None)) in modules:
                    self._stages[chunk] = stage

    def describe_model(self) -> ModelDescription:
        if not self._stages:
            return ModelDescription()
        return ModelDescription(
            is_pipeline=True,
            stages={chunk: stage.stage_index for chunk, stage in self._stages.items()},
            expected_multiplier=self._one_over_microbatches,
            splits_backward=True,  # In the zero-bubble schedules.
        )

    def describe_ranks(self) -> RankDescription:
        if not self._stages:
            return RankDescription()
        group = self._first_stage().group
        return RankDescription({"pp": ranks_of(group) if group else tuple(range(world()[1]))})

    def attach(self, listener: LoopListener, view: RankView) -> list[Removable]:
        def infer_shapes(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with listener.paused():
                return method(*args, **kwargs)

        def scale_grads(method: Callable[[int], None], grad_scale_factor: int) -> None:
            listener.gradients_multiplied(1 / grad_scale_factor)
            method(grad_scale_factor)

        wrappers = {**dict.fromkeys(_SHAPE_INFERENCE, infer_shapes), "scale_grads": scale_grads}
        handles: list[Removable] = []
        for stage in self._stages.values():
            for name, wrapper in wrappers.items():
                if hasattr(stage, name):
                    handles.append(MethodWrapper(stage, name, wrapper))  # type: ignore[arg-type,unused-ignore]
        return handles

    def _first_stage(self) -> Any:
        return next(iter(self._stages.values()))

    def _one_over_microbatches(self) -> float | None:
        microbatches = self._first_stage().chunks
        return 1 / microbatches if microbatches else None


def _instances_of(base: type) -> list[Any]:
    """A module has no reference to its stage, and torch keeps no list of stages. So if the user
    has passed only the modules, the garbage collector's records are the one way to them.
    """
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]
