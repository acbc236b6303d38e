"""Attach the probes of attention and of routers, for the kinds that are asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardscope.adapters.base import all_nodes
from shardscope.adapters.descriptions import AttentionModule, Router
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Node
from shardscope.capture.attention import AttentionProbe, FollowedModule, may_attend
from shardscope.capture.attention_by_hand import AttentionByHand
from shardscope.capture.attention_hooks import EntryHook, ExitHook, ModuleEdges
from shardscope.capture.derived import DerivedSite
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.routing import RouterHook, RoutingProbe
from shardscope.capture.routing_by_hand import RoutingByHand
from shardscope.capture.sites import Site
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.stages import ChunkNames
from shardscope.options import Options
from shardscope_hooks.attachments import Removable, attach_after, attach_before, attach_to_forward
from shardscope_hooks.attention import operators


class DerivedProbes:
    def __init__(
        self,
        context: ProbeContext,
        options: Options,
        frameworks: Frameworks,
        names: Sequence[ChunkNames],
        view: RankView,
    ) -> None:
        self._context = context
        self._options = options
        self._frameworks = frameworks
        self._names = names
        self._whole_copy = view.whole_copy()
        self._attention = None
        if not {*kinds.ATTENTION}.isdisjoint(options.kinds):
            self._attention = AttentionProbe(context, options, view.grid.cp)
        self._routers: dict[Node, Router] = {}
        if not {*kinds.ROUTING}.isdisjoint(options.kinds):
            for node, router in frameworks.model.routers.items():
                if options.watches(self._name_of(node)):
                    self._routers[node] = router
        # A router of the user's own shows itself only later. The default kinds hook outputs anyway.
        asks_for_routing = kinds.EXPERT_LOAD in options.asked_for_kinds
        self._needs_passes = bool(self._attention or self._routers or asks_for_routing)
        sites = [self._site(node) for node in all_nodes(frameworks.chunks)]
        self.attention_by_hand = AttentionByHand(self._attention, sites)
        self.routing_by_hand = RoutingByHand(
            context,
            options,
            sites,
            self._whole_copy,
            found_routers={self._name_of(node) for node in self._routers},
        )

    def attach(self) -> Iterator[Removable]:
        for node, router in self._routers.items():
            yield self._attach_to_router(node, router)
        if self._attention is None:
            return
        operators.add_listener(self._attention)
        yield from self._frameworks.attach_to_attention(self._attention)
        for node in all_nodes(self._frameworks.chunks):
            if node.can_be_hooked and may_attend(node.module):
                yield from self._follow(node, self._attention)

    def needs_passes_of(self, site: Site) -> bool:
        """Whether an output has to be hooked even if it is not watched.

        A loop may never call the root. Then only the gradients of modules' outputs tell the
        passes that were trained on from rollouts and dropped batches.
        """
        assert site.node is not None
        if not self._needs_passes or site.kind != kinds.ACTIVATION or site.node.parent is None:
            return False
        return site.is_child_of_root or may_attend(site.node.module)

    def end_step(self) -> None:
        if self._attention is not None:
            self._attention.forget_calls()

    def close(self, *, is_collected: bool) -> None:
        if self._attention is not None:
            operators.remove_listener(self._attention, may_be_in_kernel=is_collected)

    def _attach_to_router(self, node: Node, router: Router) -> Removable:
        probe = RoutingProbe(self._site(node), router.experts, router.sharding, self._whole_copy)
        bias_name = None
        if router.bias is not None:
            owner, attribute = router.bias
            bias_name = self._names[node.chunk.index].global_name(owner.path_to(attribute))
        # First, since a hook for expert parallelism may renumber the experts.
        hook = RouterHook(probe, router, bias_name)
        return attach_after(node.module, hook, before=lambda other: True)

    def _follow(self, node: Node, probe: AttentionProbe) -> Iterator[Removable]:
        model = self._frameworks.model
        module = FollowedModule(self._site(node), model.attention.get(node, AttentionModule()))
        edges = ModuleEdges(probe, module)
        attach = attach_to_forward if node in model.without_pre_hooks else attach_before
        yield attach(node.module, EntryHook(edges))
        # A loop may call a root's children itself, and catch what they raise. Numbered blocks
        # go without the flag, with which they would no longer share a compiled graph.
        is_outermost = module.is_root or ("." not in node.name and not node.name.isdigit())
        yield attach_after(node.module, ExitHook(edges), always_call=is_outermost)

    def _site(self, node: Node) -> DerivedSite:
        stage = self._names[node.chunk.index].stage
        return DerivedSite(self._context, self._name_of(node), node.chunk, stage, node)

    def _name_of(self, node: Node) -> str:
        return self._names[node.chunk.index].global_name(node.name)
