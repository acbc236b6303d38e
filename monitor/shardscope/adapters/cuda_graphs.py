"""Notice CUDA graphs being built, captured and replayed, by torch or by anything on top of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

from shardscope_hooks.attachments import FunctionWrapper, Removable, set_aside

_TORCH_BUILDER = "make_graphed_callables"
_TRANSFORMER_ENGINE = "transformer_engine.pytorch.graph"
_MEGATRON = "megatron.core.transformer.cuda_graphs"


class GraphListener(Protocol):
    """None of its methods raises."""

    def building(self) -> AbstractContextManager[None]:
        """Within this, modules are run on made-up inputs, to warm them up and to capture them."""

    def capture_begins(self, graph: object, pool: Hashable) -> None:
        """Called before the stream is capturing."""

    def capture_ends(self, graph: object) -> None: ...

    def replay(self, graph: object, launch: Callable[[], None]) -> None:
        """It calls ``launch`` once, and lets through only what that raises."""


class GraphWatcher:
    def __init__(self, listener: GraphListener) -> None:
        self._listener = listener

    def attach(self) -> Iterator[Removable]:
        for graph_class in _graph_classes():
            yield FunctionWrapper(graph_class, "capture_begin", self._capture_begin)
            yield FunctionWrapper(graph_class, "capture_end", self._capture_end)
            yield FunctionWrapper(graph_class, "replay", self._replay)
        for module in _importers_of_torch_builder():
            yield FunctionWrapper(module, _TORCH_BUILDER, self._make_graphed)
        engine = sys.modules.get(_TRANSFORMER_ENGINE)
        if hasattr(engine, "_make_graphed_callables"):  # Its public function looks this one up.
            yield FunctionWrapper(engine, "_make_graphed_callables", self._make_graphed)
        runner = getattr(sys.modules.get(_MEGATRON), "_CudaGraphRunner", None)
        if hasattr(runner, "create_fwd_graph"):
            yield FunctionWrapper(runner, "create_fwd_graph", self._build)

    def _capture_begin(
        self, begin: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._listener.capture_begins(graph, args[0] if args else kwargs.get("pool"))
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            self._listener.capture_ends(graph)
            raise

    def _capture_end(self, end: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            self._listener.capture_ends(graph)

    def _replay(self, replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> None:
        self._listener.replay(graph, lambda: replay(graph, *args, **kwargs))

    def _build(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._listener.building():
            return build(*args, **kwargs)

    def _make_graphed(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It refuses a module that has hooks. Put back, they see the graph's inputs and outputs."""
        given = args[0] if args else kwargs.get("callables")
        callables = given if isinstance(given, (tuple, list)) else [given]
        with set_aside([own for own in callables if isinstance(own, nn.Module)]):
            return self._build(build, *args, **kwargs)


def _graph_classes() -> set[object]:
    """Not a stub, as code that runs a CUDA program on another device may put in their place."""
    accelerator = getattr(torch, "accelerator", None)  # Older versions have neither name.
    candidates = (torch.cuda.CUDAGraph, getattr(accelerator, "Graph", None))
    methods = ("capture_begin", "capture_end", "replay")
    return {own for own in candidates if all(hasattr(own, name) for name in methods)}


def _importers_of_torch_builder() -> list[object]:
    """The Python modules that have the function under its own name, as after a ``from`` import."""
    importers: list[object] = []
    for module in list(sys.modules.values()):
        function = getattr(module, "__dict__", {}).get(_TORCH_BUILDER)
        if getattr(function, "__module__", None) == "torch.cuda.graphs":
            importers.append(module)
    return importers
