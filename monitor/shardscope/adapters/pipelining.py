"""``torch.distributed.pipelining``: its stages give the pipeline's group and order."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

from shardscope.adapters.base import Adapter, Removable
from shardscope.capture.model import Chunk
from shardscope.group import Axes, ranks_of, world
from shardscope_hooks.attachments import MethodWrapper
from shardscope_hooks.probes import Context

_PACKAGE = "torch.distributed.pipelining"
_SHAPE_INFERENCE = ("_forward_metadata_inference", "_shape_inference")  # Newer and older torch.


class PipeliningAdapter(Adapter):
    def __init__(self, model: object) -> None:
        self._given = list(model) if isinstance(model, (list, tuple)) else [model]
        self._divided_by: int | None = None
        self._expected: int | None = None

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        self._stages: dict[Chunk, Any] = {}
        given, self._given = self._given, []
        if _PACKAGE not in sys.modules:
            return
        # A module does not know its stage, so unless the user has passed that, it is searched for.
        base = sys.modules[f"{_PACKAGE}.stage"]._PipelineStageBase
        stages = [item for item in given if isinstance(item, base)]
        stages = stages or [item for item in gc.get_objects() if issubclass(type(item), base)]
        for chunk in chunks:
            own = {id(module) for module in (chunk.root, *chunk.wrappers)}
            for stage in stages:
                if id(getattr(stage, "submod", None)) in own:
                    self._stages[chunk] = stage

    def axes(self) -> Axes:
        for stage in self._stages.values():
            return {"pp": ranks_of(stage.group) if stage.group else tuple(range(world()[1]))}
        return {}

    def stage(self, chunk: Chunk) -> int | None:
        return self._stages[chunk].stage_index if chunk in self._stages else None

    def attach(self, contexts: Sequence[Context]) -> list[Removable]:
        handles: list[Removable] = []
        for chunk, stage in self._stages.items():
            context = contexts[chunk.index]
            # Zero-bubble schedules go through part of the graph twice, with the same gradients.
            context.gradients.repeats_are_replays = True
            for name in _SHAPE_INFERENCE:
                if hasattr(stage, name):
                    handles.append(MethodWrapper(stage, name, functools.partial(_paused, context)))
            if hasattr(stage, "scale_grads"):
                handles.append(MethodWrapper(stage, "scale_grads", self._scale_grads))
        return handles

    def late_factor(self, final: bool) -> float | None:
        if final or not self._stages:
            return self._divided_by
        return self._expected or next(iter(self._stages.values())).chunks

    def end_step(self) -> None:
        self._divided_by = None

    def _scale_grads(self, method: Callable[[int], None], grad_scale_factor: int) -> None:
        """The schedule divides weight gradients, but not activation gradients, by this."""
        self._divided_by = self._expected = grad_scale_factor
        method(grad_scale_factor)


def _paused(context: Context, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context.paused = True
    try:
        return method(*args, **kwargs)
    finally:
        context.paused = False
