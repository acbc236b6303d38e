"""The hooks on modules, and the extension that attaches them.

Nothing that a hook is called with makes it raise. A fused operation may call the hooks of the
modules that it replaces, with None for inputs and outputs, or with no arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardscope.adapters.model import Chunk, Node
from shardscope.adapters.torch.adapter import is_redirected
from shardscope.capture.activations.probes import Probe, RootProbe
from shardscope.capture.activations.sites import Site, Sites
from shardscope.capture.context import Context, Extension
from shardscope.capture.modes.base import Arguments
from shardscope.capture.modes.compiled import CompiledProbe, CompiledRoot
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Step, withhold_kinds
from shardscope.core import kinds
from shardscope_hooks import private
from shardscope_hooks.attachments import (
    Hook,
    MethodHook,
    Removable,
    attach_after,
    attach_before,
    attach_to_forward,
)
from shardscope_hooks.hookless import wrap_after, wrap_before
from shardscope_hooks.lineage import Role
from shardscope_hooks.outputs import Found, first_input, output_tensors

_EARLIER_FORWARD = "some of the step's forward passes ran before the previous step had ended"


class ModuleHooks(Extension):
    """Hooks the inputs and outputs of the watched modules, and the root of each chunk."""

    hooks_modules = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.sites = Sites(context)
        self._probes: list[Probe] = []

    def new_probe(self, chunk: Chunk, site: Site) -> Probe:
        self._probes.append(Probe(self.sites, chunk, site))
        return self._probes[-1]

    def drop_unneeded_rows(self) -> None:
        for probe in self._probes:
            probe.drop_unneeded_rows()

    def follow_options(self) -> None:
        if not self.context.switch.has_captured_graph:  # A replay shows no tensor to find them by.
            for probe in self._probes:
                probe.find_rows_again()

    def attach(self) -> Iterator[Removable]:
        self._probes = [probe for probe in self._probes if probe.site.node is None]
        for chunk in self.context.frameworks.chunks:
            for site in self._sites_to_hook(chunk):
                yield self._attach_hook(site)
            self._link_sequentials(chunk)
            if not isinstance(chunk.root, torch.jit.ScriptModule):
                root = _RootHooks(self.context, chunk.index)
                node, leave = chunk.nodes[0], MethodHook(root.leave)
                yield attach_pre_hook(self.context, node, MethodHook(root.enter))
                yield attach_hook(self.context, node, leave, always_call=True)

    def pre_forward(self, step: Step, forward: ForwardPass, arguments: object) -> None:
        if self.sites.lineage is not None:
            self.sites.lineage.forget_graph()

    def pre_seal(self, step: Step) -> None:
        """Withhold the forward kinds if the step has trained on an earlier step's forward pass."""
        start, rows = step.intervals[0].first_origin, self.context.rows
        forward_kinds = set(kinds.OF_TOKENS).difference(kinds.BACKWARD)
        for interval in step.intervals:
            for backward in interval.backwards.values():
                if min(backward.reached_first, default=start) < start:
                    withhold_kinds(interval, rows, forward_kinds, _EARLIER_FORWARD, backward.origin)

    def post_step(self, step: Step) -> None:
        if self.sites.lineage is not None:
            self.sites.lineage.end_step()

    def _sites_to_hook(self, chunk: Chunk) -> Iterator[Site]:
        context, options = self.context, self.context.options
        names = context.names[chunk.index]
        logged = []
        for kind in kinds.FORWARD:
            if options.has_any_kind([kind, kinds.GRADIENT_OF[kind]]):
                logged.append(kind)
        traces_lineage = bool(logged) and self.sites.lineage is not None
        marks_passes = any(other.needs_module_passes for other in context.extensions.values())

        for node in chunk.nodes:
            if not node.can_be_hooked:
                continue
            name = context.name_of(node)
            is_selected = options.hooks_module(name)
            for kind in kinds.FORWARD:
                is_later_input = kind == kinds.INPUT and name in names.on_earlier_stages
                is_watched = is_selected and kind in logged and not is_later_input
                site = Site(kind, name, chunk.index, names.stage, node, is_watched)
                if (
                    is_watched
                    or (traces_lineage and self._is_edge_of_parallel_layer(site))
                    or (marks_passes and _can_mark_pass(site, node))
                ):
                    yield site

    def _link_sequentials(self, chunk: Chunk) -> None:
        """Tell the probe of each ``nn.Sequential`` which other probe has just read its output."""
        by_module: dict[nn.Module | None, Probe] = {}
        for probe in self._probes:
            site = probe.site
            if probe.chunk is chunk and site.kind == kinds.ACTIVATION and site.node is not None:
                by_module[site.node.module] = probe
        for module, probe in by_module.items():
            if type(module) is nn.Sequential:
                probe.last_child = by_module.get(private.last_child(module))

    def _is_edge_of_parallel_layer(self, site: Site) -> bool:
        return self.sites.describe(site).role is not Role.UNKNOWN

    def _attach_hook(self, site: Site) -> Removable:
        node, model = site.node, self.context.model
        assert node is not None
        if site.kind == kinds.ACTIVATION:
            hook = OutputHook(self, node, site)
            return attach_hook(self.context, node, hook, before=model.is_passive_hook)
        return attach_pre_hook(self.context, node, InputHook(self, node, site))


def attach_pre_hook(context: Context, node: Node, hook: Hook) -> Removable:
    """Call a hook before a module runs, in the way that its framework allows."""
    if node in context.model.without_hooks:
        return wrap_before(node.module, hook)
    if node in context.model.without_pre_hooks:
        return attach_to_forward(node.module, hook)
    return attach_before(node.module, hook)


def attach_hook(
    context: Context,
    node: Node,
    hook: Hook,
    *,
    before: Callable[[object], bool] | None = None,
    always_call: bool = False,
) -> Removable:
    """Call a hook after a module has run, in a way that does not change what it computes."""
    if node in context.model.without_hooks:
        return wrap_after(node.module, hook, always_call=always_call)
    return attach_after(node.module, hook, before=before, always_call=always_call)


def is_torch_leaf(module: nn.Module) -> bool:
    """Whether a module is one of torch's own and has no children, so that nothing runs in it."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return is_torchs and next(module.children(), None) is None


def _can_mark_pass(site: Site, node: Node) -> bool:
    """Whether a site's gradient tells if what ran inside its module was trained on.

    A loop may never call the root. Then only the gradients of modules' outputs tell the passes that
    were trained on from rollouts and dropped batches.
    """
    if site.kind != kinds.ACTIVATION or node.parent is None:
        return False
    return site.is_child_of_root or not is_torch_leaf(node.module)


class _SiteHook(Hook):
    def __init__(self, hooks: ModuleHooks, node: Node, site: Site) -> None:
        context = self._context = hooks.context
        self._probe = hooks.new_probe(node.chunk, site)
        self._compiled = CompiledProbe(self._probe)
        self._handle = context.switch.register(self._compiled, module_name=site.name)
        self._uses: dict[str, Probe] | None = None
        """A probe for each use, if an adapter says that the module's calls are not all alike."""
        if node in context.model.uses or node in context.model.partial_calls:
            self._uses = {"": self._probe}

    def _emit(self, found: Found, module: nn.Module, arguments: Arguments, output: object) -> None:
        """Emit a call's inputs, or with an ``output`` its outputs."""
        probe = self._probe_for(module, arguments, output)
        if probe is not None:
            of_output = None if output is None else arguments
            self._context.mode.tensors_passed(probe, found, module, of_output)

    def _probe_for(self, module: nn.Module, arguments: Arguments, output: object) -> Probe | None:
        if self._uses is None:
            return self._probe
        site, model = self._probe.site, self._context.model
        assert site.node is not None
        is_whole = model.partial_calls.get(site.node)
        if is_whole is not None and not is_whole(module, site.kind == kinds.INPUT, output):
            return None
        name_use = model.uses.get(site.node)
        use = "" if name_use is None else name_use(*arguments)
        if use not in self._uses:
            site = dataclasses.replace(site, name=f"{site.name}:{use}")
            hooks = self._context.extension(ModuleHooks)
            self._uses[use] = hooks.new_probe(self._probe.chunk, site)
        return self._uses[use]


class OutputHook(_SiteHook):
    """A module's forward hook."""

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, output: Any = None, *_: Any
    ) -> None:
        if torch.compiler.is_compiling():
            if self._compiled.should_trace(self._handle, module):
                self._compiled.trace(self._handle, output_tensors(output), module)
            return
        try:
            # Attention modules return their weights too, which are None.
            is_pair = type(output) is tuple and len(output) == 2 and output[1] is None
            tensor = output[0] if is_pair else output
            is_simple = self._uses is None and type(tensor) is torch.Tensor
            if is_simple and self._probe.try_usual_call(tensor):
                return
            if output is not None and not self._context.mode.is_idle():
                self._emit(output_tensors(output), module, (args or (), kwargs or {}), output)
        except Exception as error:
            self._context.fault(error)


class InputHook(_SiteHook):
    """A module's forward pre-hook."""

    def __call__(self, module: Any = None, args: Any = None, kwargs: Any = None, *_: Any) -> None:
        arguments = (args or (), kwargs or {})
        if torch.compiler.is_compiling():
            if self._compiled.should_trace(self._handle, module):
                self._compiled.trace(self._handle, first_input(*arguments), module)
        elif not self._context.mode.is_idle():
            try:
                self._emit(first_input(*arguments), module, arguments, None)
            except Exception as error:
                self._context.fault(error)


class _RootHooks:
    """The two hooks of a chunk's root."""

    def __init__(self, context: Context, chunk: int) -> None:
        self._context = context
        self._root = RootProbe(context, chunk)
        self._compiled = CompiledRoot(self._root)

    def enter(self, module: Any, args: Any, kwargs: Any, _: None) -> None:
        if torch.compiler.is_compiling():
            self._compiled.trace_entry(module.training)
        elif module is not None:
            try:
                state, redirected = CallState.now(module.training), is_redirected(module)
                self._context.mode.root_entered(self._root, state, redirected, (args, kwargs))
            except Exception as error:
                self._context.fault(error)

    def leave(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            self._compiled.trace_exit(output, module.training)
            return
        try:
            self._context.mode.root_returned(self._root, output_tensors(output))
        except Exception as error:
            self._context.fault(error)
