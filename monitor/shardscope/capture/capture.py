"""Everything on the training thread's side, put together and attached to the user's objects."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from shardscope.adapters.clipping import ClippingWatcher
from shardscope.adapters.cuda_graphs import GraphWatcher
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import CollectiveCounter, ModelCollectives
from shardscope.adapters.model import Chunk, Node
from shardscope.adapters.optimizers import ManualUpdate, OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import DTensorPlacements
from shardscope.capture.by_hand import ByHand
from shardscope.capture.call_places import CallPlaces
from shardscope.capture.clipping_recorder import ClippingRecorder
from shardscope.capture.counter import StepCounter
from shardscope.capture.derived_probes import DerivedProbes
from shardscope.capture.divisors import GradientScaling
from shardscope.capture.edge_probes import ChunkEdgeProbe
from shardscope.capture.evidence import EvidenceNotes
from shardscope.capture.evidence_needs import EvidenceNeeds
from shardscope.capture.first_step import FirstStep
from shardscope.capture.gradient_balance import GradientBalance
from shardscope.capture.graph_updates import UpdateRouter
from shardscope.capture.graphs import GraphFollower
from shardscope.capture.ledger import GradientLedger
from shardscope.capture.loop import LoopTracker
from shardscope.capture.meter import Meter
from shardscope.capture.missing_steps import MissingStepWarning
from shardscope.capture.module_hooks import InputHook, ModuleHook, OutputHook
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.root_probes import Root, RootEntryProbe, RootExitProbe
from shardscope.capture.rows import OwnRows
from shardscope.capture.rule_evidence import RuleEvidence
from shardscope.capture.scalers import ScalerSearch, follow_skipped_steps
from shardscope.capture.sites import Site, SiteRows
from shardscope.capture.tracker import StepReceiver, StepTracker
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.capture.weight_gradients import GradientMeter
from shardscope.capture.weights import WeightMeter
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.messages import Messages
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope.core.stages import ChunkNames
from shardscope.options import Options
from shardscope.postmortem import verdict
from shardscope.postmortem.last_steps import Gathering, LastSteps, LastStepsReader
from shardscope_hooks.attachments import Removable, attach_after, attach_before, attach_to_forward
from shardscope_hooks.fields import scalar_fields
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.lineage import Lineage, Role
from shardscope_hooks.recorder import Recorder


class Downstream(StepReceiver, Gathering, Protocol):
    """The gatherer. None of its methods blocks."""

    def close(self) -> None: ...


class LifeListener(Protocol):
    """Is told of the steps' ends, and of the monitor's. None of its methods blocks."""

    def after_step(self) -> None: ...

    def on_close(self, ending: str, steps: LastSteps) -> None: ...

    def after_close(self) -> None: ...


class Capture:
    """The hooks keep it alive, and it does not keep the model alive. So when the user lets go of
    the model and of the monitor, it is collected, and closes.
    """

    _is_closed = True  # Until it is complete.

    def __init__(
        self,
        options: Options,
        frameworks: Frameworks,
        names: Sequence[ChunkNames],
        view: RankView,
        needs: EvidenceNeeds,
        kernels: Kernels,
        scaling: GradientScaling,
        downstream: Downstream,
        listener: LifeListener,
        messages: Messages,
    ) -> None:
        self._options = options
        self._frameworks = frameworks
        self._names = names
        self._view = view
        self._needs = needs
        self._kernels = kernels
        self._scaling = scaling
        self._downstream = downstream
        self._listener = listener
        self._messages = messages
        self._pid = os.getpid()
        self._handles: list[Removable] = []
        self._hooks: list[ModuleHook] = []

        model = frameworks.model
        self._optimizers: list[OptimizerAdapter] = frameworks.optimizers or [
            ManualUpdate(frameworks.parameters)
        ]
        new_origin = itertools.count().__next__
        fields = scalar_fields(moments=options.moments)
        rows = OwnRows(options, view, names[-1].stage)
        self._recorder = Recorder(kernels, fields, takes_projections=needs.is_comparing)
        dtensors = DTensorPlacements(view, scaling.note_global_batch)
        meter = Meter(self._recorder, rows, dtensors, messages)
        self._watched = WatchedWeights(options, frameworks, names, view, rows)
        weights = WeightMeter(
            options, self._watched, meter, new_origin, takes_checksums=kernels.features.checksums
        )
        evidence_kinds = needs.kinds_needed_for(options.kinds)
        self._gradients = GradientMeter(
            options,
            self._watched,
            self._optimizers,
            meter,
            scaling,
            GradientBalance(self._watched, scaling, view.grid.tp, messages),
            new_origin,
            hides_gradients=model.hides_gradients,
            is_ever_measured=any(
                kinds.WEIGHT_GRAD in {own, *evidence_kinds[own]} for own in options.kinds
            ),
        )
        evidence = _evidence_notes(frameworks, view, needs, rows)
        rule_evidence = RuleEvidence(
            options,
            self._watched,
            self._gradients.balance,
            rows,
            scaling,
            messages,
            can_balance=not model.alters_gradients,
        )
        ledger = GradientLedger(self._optimizers, is_visible=not model.hides_gradients)
        collectives = CollectiveCounter(view.data_ranks, model.data_groups)
        self.counter = StepCounter(
            options,
            evidence_kinds,
            collectives.count,
            lambda: downstream.feedback.calibration,
            messages,
        )
        self.steps = StepTracker(
            self._optimizers,
            self.counter,
            ledger,
            meter,
            self._watched,
            weights,
            self._gradients,
            scaling,
            evidence,
            rule_evidence,
            downstream,
            messages,
            fields=fields,
            stages=[own.stage for own in names],
            new_origin=new_origin,
            on_seal=self._after_step,
        )
        self._loop = LoopTracker(
            self.steps,
            self.counter,
            ledger,
            scaling,
            model,
            self._optimizers,
            messages,
            new_origin,
            on_backward=self._at_backward,
        )
        self._clipping = ClippingWatcher(
            ClippingRecorder(self.steps, self._gradients, scaling, messages)
        )
        self.updates = UpdateRouter(
            self.steps, self._optimizers, self._watched, self._gradients, meter, scaling, messages
        )
        self._scalers = ScalerSearch()
        self._warning = MissingStepWarning(frameworks, self.counter, messages)

        lineage = places = None
        if needs.may_have_tp:
            is_shard = ShardingInfo.of(Placement.SHARDED, Source.STRUCTURE)
            lineage = Lineage(functools.partial(rows.revise, sharding=is_shard))
            places = CallPlaces()
        site_rows = SiteRows(options, frameworks, view, rows, needs)
        self._context = ProbeContext(
            self.steps,
            self._loop,
            meter,
            site_rows,
            evidence,
            messages,
            lineage,
            places,
            may_have_stages=view.grid.pp > 1 or needs.is_open,
            device=next((own.device for own in frameworks.parameters()), torch.device("cpu")),
        )
        self._graphs = GraphFollower(
            self._context, self.updates, self._optimizers, scaling, kernels, fields
        )
        self._graph_watcher = GraphWatcher(self._graphs)
        module_names: set[str] = set()
        for chunk, own in zip(frameworks.chunks, names, strict=True):
            module_names.update(own.global_name(node.name) for node in chunk.nodes)
        self.by_hand = ByHand(self._context, frameworks.chunks[-1], names[-1].stage, module_names)
        self.derived = DerivedProbes(self._context, options, frameworks, names, view)
        self.last_steps = LastStepsReader(
            self.steps,
            self.counter,
            self._recorder,
            rows,
            scaling,
            downstream,
            fields=fields,
            chunks=len(names),
            known_grid=None if needs.is_open else view.grid,
        )
        self._is_closed = False

    def attach(self) -> None:
        """If this raises, :meth:`close` removes what it has attached so far."""
        for handle in self._attach_all():
            self._handles.append(handle)

    def step_by_hand(self) -> None:
        if self._frameworks.optimizers:
            self._messages.warn_for_run(
                "monitor.step() is ignored: the optimizer given to watch() ends each step"
            )
        else:
            self.updates.update_now(self._optimizers[0])

    def close(self, ending: str, *, warns_of_no_step: bool, is_collected: bool = False) -> None:
        """Hand over what is finished, and remove every hook. It does not wait for the threads.

        ``ending`` says how the rank is stopping, as a ``RankNote`` does.
        """
        if self._is_closed or os.getpid() != self._pid:  # A forked child has none of them.
            return
        self._is_closed = True
        try:
            self.steps.close()
            if not is_collected:
                self.steps.take_stranded_gradients()
                self._graphs.switch_off()
            with contextlib.suppress(Exception):  # The device may be what has failed.
                self._recorder.send_to_host()
            self._listener.on_close(ending, self.last_steps.read())
        except Exception as error:
            self._messages.fault("the last step could not be finished", error)
        finally:
            self.steps.drop_open_step()
            while self._handles:
                self._handles.pop().remove()
            self.derived.close(is_collected=is_collected)
            self._kernels.close()
            self._downstream.close()
            self._listener.after_close()
        if warns_of_no_step:
            self._warning.on_close()

    def __del__(self) -> None:
        self.close(verdict.CLOSED, warns_of_no_step=False, is_collected=True)

    def _at_backward(self) -> None:
        self._context.evidence.note_backward()
        if self._scalers.is_searching and self._scalers.in_backward is not None:
            self._scalers.is_searching = False
            self._scaling.scaler = self._scalers.in_backward
            self._handles += self._attach_to_scaler()

    def _after_step(self, first_open_origin: int, was_measured: bool) -> None:
        needs = self._needs
        if needs.is_comparing or needs.is_open or self._context.evidence.of_layout is not None:
            self._take_less_evidence(was_measured)
        self._gradients.strays.end_step()
        self.derived.end_step()
        self._loop.forget_before(first_open_origin)
        if self._context.lineage is not None:
            self._context.lineage.end_step()
        if not self._is_closed:
            self._kernels.prepare()  # For a device that the step has met for the first time.
            self._listener.after_step()

    def _take_less_evidence(self, was_measured: bool) -> None:
        needs, context = self._needs, self._context
        if was_measured:
            needs.note_measured_step()
        place = self._downstream.feedback.place
        if place is not None:
            context.evidence.of_layout = None
            needs.note_grid(place.view.grid)
            self._scaling.replicas = place.averaged_replicas
            context.may_have_stages = place.view.grid.pp > 1
        self.counter.evidence_kinds = needs.kinds_needed_for(self._options.kinds)
        if not needs.may_have_tp:
            context.lineage = context.places = None
        if not needs.is_comparing:
            context.evidence.marks_collectives = False
            self._recorder.stop_taking_projections()
            probes = [probe for hook in self._hooks for probe in hook.probes.values()]
            for probe in (*probes, *self.by_hand.probes):
                probe.drop_unneeded_rows()

    def _attach_all(self) -> Iterator[Removable]:
        yield from self._frameworks.attach(self._loop, self._view)
        yield from self.derived.attach()  # Before the roots' hooks, which have to enclose these.
        for chunk, names in zip(self._frameworks.chunks, self._names, strict=True):
            yield from self._attach_probes(chunk, names)
            if not isinstance(chunk.root, torch.jit.ScriptModule):
                root = Root(self._context, chunk.index, self._warning, self._view.grid.size > 1)
                yield attach_before(chunk.root, RootEntryProbe(root))
                yield attach_after(chunk.root, RootExitProbe(root), always_call=True)
            if self._needs.of_layout and not isinstance(chunk.outermost, torch.jit.ScriptModule):
                yield attach_before(chunk.outermost, ChunkEdgeProbe(self._context, chunk.index))
                yield attach_after(chunk.outermost, ChunkEdgeProbe(self._context, chunk.index))
        for optimizer in self._optimizers:
            yield from optimizer.attach(self.updates)
            if self._frameworks.model.hides_gradients:
                cleared = functools.partial(self._loop.gradients_cleared, optimizer)
                yield from optimizer.attach_to_zero_grad(cleared)
        if not self._frameworks.model.hides_gradients:
            yield self._gradients.strays
            self._gradients.strays.watch_first_step(self._watched.parameters())
        yield from self._graph_watcher.attach()
        yield from self._attach_to_scaler()
        if self._options.grad_scale is None:
            yield from self._scalers.attach()
        if kinds.WEIGHT_GRAD in self._options.kinds:
            yield from self._clipping.attach()

    def _attach_to_scaler(self) -> Iterator[Removable]:
        yield from self._scaling.attach()
        if self._scaling.scaler is not None and self._frameworks.optimizers:
            yield follow_skipped_steps(self._scaling.scaler, self.updates, self._optimizers)

    def _attach_probes(self, chunk: Chunk, names: ChunkNames) -> Iterator[Removable]:
        options = self._options
        included = None if options.include is None else options.include.modules()
        wanted = [
            kind for kind in kinds.FORWARD if {kind, kinds.GRADIENT_OF[kind]} & {*options.kinds}
        ]
        for node in chunk.nodes:
            if not node.can_be_hooked:
                continue
            name = names.global_name(node.name)
            is_selected = (included is None or name in included) and name not in options.exclude
            for kind in kinds.FORWARD:
                is_later_input = kind == kinds.INPUT and name in names.on_earlier_stages
                is_watched = is_selected and kind in wanted and not is_later_input
                site = Site(kind, name, chunk.index, names.stage, node, is_watched)
                guides_lineage = bool(wanted) and self._guides_lineage(site)
                if is_watched or guides_lineage or self.derived.needs_passes_of(site):
                    yield self._attach_hook(node, site)

    def _attach_hook(self, node: Node, site: Site) -> Removable:
        model = self._frameworks.model
        hook_class = InputHook if site.kind == kinds.INPUT else OutputHook
        hook = hook_class(
            self._context, node.chunk, site, model.uses.get(node), model.partial_calls.get(node)
        )
        self._hooks.append(hook)
        if site.kind == kinds.ACTIVATION:
            return attach_after(node.module, hook, before=model.is_passive_hook)
        if node in model.without_pre_hooks:
            return attach_to_forward(node.module, hook)
        return attach_before(node.module, hook)

    def _guides_lineage(self, site: Site) -> bool:
        """Whether it is the edge of a tensor-parallel layer."""
        if self._context.lineage is None:
            return False
        return self._context.site_rows.describe(site).role is not Role.UNKNOWN


def _evidence_notes(
    frameworks: Frameworks, view: RankView, needs: EvidenceNeeds, rows: OwnRows
) -> EvidenceNotes:
    collectives = ModelCollectives(frameworks.model.data_groups)
    first_step = FirstStep(frameworks, view, collectives) if needs.of_layout else None
    peers = set(view.tp_ranks) - {view.rank}
    return EvidenceNotes(first_step, rows, collectives, peers or (None if needs.is_open else ()))
