"""``torch.distributed.pipelining``, whose stages do things to a module that no hook shows.

A stage runs an extra pass to infer shapes, divides the weights' gradients (but not those of
activations) by the number of microbatches, and under a zero-bubble schedule visits a tensor twice
in one backward pass. The adapter *follows* a stage by wrapping the methods that do so.

Stages that are passed to ``watch`` also give the pipeline's group and order. A bare module has no
reference to its stage, so that stage is followed from the moment its schedule starts a step, and
the order is found as for a hand-written pipeline.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from shardscope import patches
from shardscope.adapters.base import Adapter, LoopListener, all_nodes, is_a
from shardscope.adapters.descriptions import ModelDescription, RankDescription
from shardscope.adapters.groups import ranks_of, world
from shardscope.adapters.model import Chunk
from shardscope.core.grid import RankView
from shardscope_hooks.attachments import MethodWrapper, Removable

_PACKAGE = "torch.distributed.pipelining"
_SHAPE_INFERENCE = (
    "_forward_metadata_inference",
    "_backward_metadata_inference",  # It runs the loss, which may call modules.
    "_shape_inference",  # Older torch.
)
_NEEDS_STAGES = (
    f"no step is logged: a {_PACKAGE} stage runs the model, and the modules given to watch() do"
    " not show where each is in the pipeline; pass watch() the schedule or its PipelineStages"
    " in their place"
)


def stages_of_schedule(model: Any) -> list[object] | None:
    """This rank's stages, or None if the object is not a pipeline schedule."""
    if not is_a(model, "_PipelineSchedule", package=_PACKAGE):
        return None
    return list(model._stages) if hasattr(model, "_stages") else [model._stage]


class PipeliningAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._chunks = chunks
        self._given_stages: dict[Chunk, Any] = {
            chunk: item
            for chunk, item in zip(chunks, given, strict=True)
            if is_a(item, "_PipelineStageBase", package=_PACKAGE)
        }
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()

    def describe_model(self) -> ModelDescription:
        stages = self._given_stages
        return ModelDescription(
            is_pipeline=bool(stages),
            stages={chunk: stage.stage_index for chunk, stage in stages.items()},
            expected_multiplier=self._one_over_microbatches,
            splits_backward=bool(stages),  # In the zero-bubble schedules.
        )

    def describe_ranks(self) -> RankDescription:
        if not self._given_stages:
            return RankDescription()
        group = next(iter(self._given_stages.values())).group
        return RankDescription({"pp": ranks_of(group) if group else tuple(range(world()[1]))})

    def attach(self, listener: LoopListener, view: RankView) -> list[Removable]:
        if not self._given_stages and not self._may_be_run_by_stages():
            return []
        follower = _StageFollower(self._chunks, self._followed, listener, view)
        for stage in self._given_stages.values():
            follower.follow(stage)
        if len(self._given_stages) < len(self._chunks):
            follower.look_out_for_stages()
        return [follower]

    def _may_be_run_by_stages(self) -> bool:
        if _PACKAGE not in sys.modules or not dist.is_initialized():
            return False
        # Megatron's models have a pipeline of their own.
        packages = (type(node.module).__module__ for node in all_nodes(self._chunks))
        return not any(package.startswith("megatron.core.models") for package in packages)

    def _one_over_microbatches(self) -> float | None:
        for stage in self._followed:
            if stage.chunks:  # torch's word for the number of microbatches.
                return 1 / int(stage.chunks)
        return None


class _StageFollower:
    """The wrappers on one rank's stages, and on the stage class if modules were passed bare."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        followed: weakref.WeakSet[Any],
        listener: LoopListener,
        view: RankView,
    ) -> None:
        self._chunks = chunks
        self._followed = followed
        self._listener = listener
        self._view = view
        self._unrelated: weakref.WeakSet[Any] = weakref.WeakSet()
        """Stages that run no watched module, such as those of a teacher model."""
        self._wrappers: list[Removable] = []

    def follow(self, stage: Any) -> None:
        self._followed.add(stage)
        for name in _SHAPE_INFERENCE:
            if hasattr(stage, name):
                self._wrappers.append(MethodWrapper(stage, name, self._infer_shapes))
        if hasattr(stage, "scale_grads"):
            self._wrappers.append(MethodWrapper(stage, "scale_grads", self._scale_grads))

    def look_out_for_stages(self) -> None:
        self._wrappers += patches.pipeline_stages(self._start_step, self._run_microbatch)

    def remove(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def _infer_shapes(self, infer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._listener.paused():
            return infer(*args, **kwargs)

    def _scale_grads(self, scale: Callable[[int], None], grad_scale_factor: int) -> None:
        self._listener.gradients_multiplied(1 / grad_scale_factor)
        scale(grad_scale_factor)

    def _start_step(self, clear: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        """Every schedule begins its step by clearing its stages, before they infer any shapes."""
        with self._listener.guard("a pipeline stage could not be followed"):
            if stage not in self._followed and self._runs_chunk_in_its_place(stage):
                self.follow(stage)
                self._listener.backward_is_split()
        return clear(stage, *args, **kwargs)

    def _run_microbatch(
        self, forward: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if stage not in self._followed and stage not in self._unrelated:
            with self._listener.guard("a pipeline stage could not be followed"):
                if self._runs_watched_module(stage):
                    self._listener.withhold_step(_NEEDS_STAGES)
                else:
                    self._unrelated.add(stage)
        return forward(stage, *args, **kwargs)

    def _runs_chunk_in_its_place(self, stage: Any) -> bool:
        for chunk in self._chunks:
            if any(stage.submod is module for module in (chunk.root, *chunk.wrappers)):
                return self._has_number_of(stage, chunk)
        return False

    def _has_number_of(self, stage: Any, chunk: Chunk) -> bool:
        """Whether the stage's place in the pipeline is the one that its chunk is logged under."""
        pp = self._view.grid.pp
        if pp == 1 and stage.group_size > 1:
            return True  # No pipeline is known yet. The first step's evidence will give its order.
        # Otherwise watch() has assumed an interleaved order. The whole order is compared, so that
        # under a V schedule all ranks decide alike, even one whose own numbers happen to fit.
        rank_of_stage = stage.stage_index_to_group_rank
        is_interleaved = all(rank == index % pp for index, rank in rank_of_stage.items())
        return is_interleaved and stage.stage_index == chunk.index * pp + self._view.pipeline_rank

    def _runs_watched_module(self, stage: Any) -> bool:
        watched = {id(node.module) for node in all_nodes(self._chunks)}
        return any(id(module) in watched for module in stage.submod.modules())
