"""``Monitor.observe``: tensors that no module returns, recorded like activations."""

from __future__ import annotations

import torch

from shardscope.adapters.base import all_nodes
from shardscope.capture.activations.hooks import ModuleHooks
from shardscope.capture.activations.probes import Probe
from shardscope.capture.activations.sites import Site
from shardscope.capture.context import Context, Extension
from shardscope.capture.modes.compiled import CompiledProbe
from shardscope.core import kinds
from shardscope.core.placement import Placement
from shardscope_hooks import compiled

PLACEMENT_TAGS = (None, *Placement)
"""Compiled code can pass on only a number, so it gives a placement by its index here."""


class ObservedTensors(Extension):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._chunk = context.frameworks.chunks[-1]
        self._root = self._chunk.nodes[0].reference
        self._module_names = set(map(context.name_of, all_nodes(context.frameworks.chunks)))
        self._probes: dict[str, Probe] = {}
        self._handle = context.switch.register(self)

    def observe(self, name: str, tensor: torch.Tensor, placement: Placement | None) -> None:
        if name in self._module_names:
            raise ValueError(f"observe({name!r}) has the name of a module; choose another")
        if torch.compiler.is_compiling():
            root = self._root()
            is_training = root is None or root.training
            if compiled.should_trace(self._handle, is_training, name=name):
                tag = PLACEMENT_TAGS.index(placement)
                compiled.trace_tensors(self._handle, [(name, tensor)], is_training, tag=tag)
        elif not self.context.mode.is_idle():
            probe = self._probe(name, placement)
            try:
                self.context.mode.tensors_passed(probe, [("", tensor)], self._chunk.root, None)
            except Exception as error:
                self.context.fault(error)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        probe = self._probe(call.name, PLACEMENT_TAGS[call.tag])
        CompiledProbe(probe).run_compiled(call._replace(name=""))

    def _probe(self, name: str, placement: Placement | None) -> Probe:
        if name not in self._probes:
            stage = self.context.names[-1].stage
            site = Site(kinds.ACTIVATION, name, self._chunk.index, stage, placement=placement)
            self._probes[name] = self.context.extension(ModuleHooks).new_probe(self._chunk, site)
        if placement is not self._probes[name].site.placement:
            raise ValueError(
                f"observe({name!r}) was given another placement before; use one name for each"
            )
        return self._probes[name]
