"""Build every part of a monitor, on all ranks at once. If that raises, it does on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardscope import options as options_
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import world
from shardscope.adapters.optimizers import check_kinds
from shardscope.alerts.context import RunFacts
from shardscope.alerts.rules import RuleRunner
from shardscope.capture.context import Context
from shardscope.capture.layout_state import LayoutState
from shardscope.capture.session import Session, extension_kinds
from shardscope.capture.weights.scaling import assumes_mean
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.exchange.gatherer import AssumedLayout, Gatherer
from shardscope.exchange.interfaces import Interface
from shardscope.exchange.network import Network, checked_interface
from shardscope.group import ProcessGroup
from shardscope.merge.merger import Merger
from shardscope.merge.warnings import RowWarnings
from shardscope.options import Options
from shardscope.postmortem.board import NoteBoard
from shardscope.postmortem.notes_file import NotesFile
from shardscope.postmortem.recorder import Postmortem
from shardscope.runtime.handover import Handover
from shardscope.runtime.publisher import Publisher, StartUpLine
from shardscope.runtime.threads import Threads
from shardscope.sinks.base import CallbackSink, LogSink, Sink
from shardscope.sinks.chain import SinkChain
from shardscope.sinks.tensorboard import StorageOptions, TensorBoardSink
from shardscope.startup import handshake
from shardscope.startup.arrangement import Arrangement, arrange
from shardscope.startup.rendezvous import Rendezvous
from shardscope.storage.files import Folder
from shardscope.storage.progress import Intervals
from shardscope_hooks import devices
from shardscope_hooks.kernels.base import Features
from shardscope_hooks.kernels.choice import Kernels

_DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Parts:
    context: Context
    threads: Threads
    publisher: Publisher | None
    """The publisher, which only the logging rank has."""


@dataclass(frozen=True)
class _Local:
    """What one rank can work out alone."""

    options: Options
    frameworks: Frameworks
    arrangement: Arrangement
    interface: Interface


def build(given: Mapping[str, Any]) -> Parts:
    """Build a monitor from the arguments of ``watch``."""
    rank, size = world()
    # A bad group or timeout is reported by the first round, like any other option.
    members = given["group"].ranks if isinstance(given["group"], ProcessGroup) else range(size)
    timeout = given["timeout"] if options_.is_timeout(given["timeout"]) else _DEFAULT_TIMEOUT
    rendezvous = Rendezvous(rank, members, timeout)
    messages = Messages(strict=bool(given["strict"]), is_logging_rank=rendezvous.is_leader)
    local: _Local
    decision: handshake.Decision | None = None
    parts: Parts

    def propose() -> handshake.Proposal:
        nonlocal local
        local = _read_arguments(given, rendezvous)
        return handshake.propose(local.options, local.frameworks, local.arrangement)

    def decide(proposals: dict[int, handshake.Proposal]) -> dict[int, handshake.Assignment]:
        nonlocal decision
        decision = handshake.decide(
            proposals,
            local.options,
            local.arrangement,
            local.frameworks.model,
        )
        return decision.assignments

    def connect() -> None:
        nonlocal parts
        parts = _build_parts(local, assignment, decision, rendezvous, messages, undo)

    with contextlib.ExitStack() as undo:
        assignment = rendezvous.negotiate(propose, decide, handshake.Proposal, handshake.Assignment)
        # A second round, so that no rank trains on while another has failed to connect.
        rendezvous.confirm(connect)
        rendezvous.finish()
        undo.pop_all()
    return parts


def _read_arguments(given: Mapping[str, Any], rendezvous: Rendezvous) -> _Local:
    options = options_.parse(
        given, {*kinds.BUILT_IN, *extension_kinds()}, logs=rendezvous.is_leader
    )
    frameworks = Frameworks(given["model"], given["optimizer"])
    options = options_.without_prefixes(options, frameworks.wrapper_prefixes())
    check_kinds(options.kinds, options.state_kinds, frameworks.optimizers)
    arrangement = arrange(frameworks, given["group"])
    interface = checked_interface() if len(rendezvous.members) > 1 else Interface("not needed")
    return _Local(options, frameworks, arrangement, interface)


def _build_parts(
    local: _Local,
    assignment: handshake.Assignment,
    decision: handshake.Decision | None,
    rendezvous: Rendezvous,
    messages: Messages,
    undo: contextlib.ExitStack,
) -> Parts:
    """Build the stages from the last to the first. Only the logging rank has a ``decision``."""
    options, frameworks = local.options, local.frameworks
    grid, names, needs_evidence, is_open, logdir, watch_id, has_rules = assignment
    view = grid.locate(rendezvous.rank)
    network = Network(rendezvous.store, view, options.timeout, local.interface)
    kernels = _prepared_kernels(options, frameworks, messages, has_peers=grid.size > 1)

    publisher = run_layout = review = None
    if decision is not None:
        run_layout, review = decision.layout, decision.review
        for warning in decision.warnings:
            messages.warn(warning)
        publisher = _publisher(local, decision, kernels, watch_id, messages)

    gatherer = Gatherer(
        network,
        AssumedLayout([chunk.stage for chunk in names], not needs_evidence, run_layout, review),
        publisher,
        messages,
        per_replica=options.per_replica,
        serves_rules=has_rules,
        timeout=options.timeout,
    )
    undo.callback(gatherer.close)

    board = None
    if rendezvous.store is not None:
        board = NoteBoard(rendezvous.store, view.rank, rendezvous.members)
    notes_file = NotesFile(logdir, watch_id, view.rank, may_create=rendezvous.is_leader)
    raises_alerts = "nonfinite" in options.built_in_rules
    postmortem = Postmortem(view, board, notes_file, messages, raises_alerts=raises_alerts)
    undo.callback(postmortem.worker.close)

    layout = LayoutState(
        grid,
        len(names),
        is_given=local.arrangement.is_given,
        needs_evidence=needs_evidence,
        is_open=is_open,
    )
    context = Context(
        options, frameworks, names, view, layout, kernels, gatherer.latest_feedback, messages
    )
    session = Session(context, Handover(context, gatherer, postmortem))
    threads = Threads(session, gatherer, publisher, postmortem, messages, options.timeout)
    undo.callback(threads.close, is_failing=True)
    session.attach()
    return Parts(context, threads, publisher)


def _publisher(
    local: _Local, decision: handshake.Decision, kernels: Kernels, watch_id: str, messages: Messages
) -> Publisher:
    options, model, folder = local.options, local.frameworks.model, decision.folder
    watches_everything = options.include is None and not options.exclude.patterns
    facts = RunFacts(folder.location, options.start_step, decision.hosts, watches_everything)
    start_up_line = StartUpLine(
        folder.label,
        options.charts,
        kernels.names,
        assumes_mean(options, model),
        model.expert_layout,
    )
    return Publisher(
        Merger(options.kinds, options.stats, watches_everything=watches_everything),
        RowWarnings(options.asked_for_kinds, messages),
        RuleRunner(options.alerts, facts, messages),
        SinkChain(_sinks(options, folder, watch_id, messages), messages),
        start_up_line,
        messages,
    )


def _prepared_kernels(
    options: Options, frameworks: Frameworks, messages: Messages, *, has_peers: bool
) -> Kernels:
    compares_ranks = has_peers and "replica_checksums" in options.evidence
    features = Features(
        moments=options.moments,
        histograms=bool(options.histograms.patterns),
        checksums="checksums" in options.evidence or compares_ranks,
        counts="nan_count" in options.stats or "inf_count" in options.stats,
        attention=options.has_any_kind(kinds.ATTENTION),
    )
    places = {weight.device for weight in frameworks.parameters()} or {torch.device("cpu")}
    accelerator = devices.current_accelerator()
    if accelerator is not None and not any(place.type == accelerator.type for place in places):
        places.add(accelerator)  # The weights are offloaded, or have yet to be moved.
    kernels = Kernels(features, messages.warn)
    kernels.prepare(places)
    return kernels


def _sinks(options: Options, folder: Folder, watch_id: str, messages: Messages) -> list[Sink]:
    """Make the sinks that every report goes through, in order."""
    intervals = Intervals(options.interval(1), options.interval(options.store_every))
    storage = StorageOptions(options.charts, options.moments, options.store_every, intervals)
    sinks = [LogSink(), TensorBoardSink(folder, watch_id, storage, messages)]
    if options.on_report is not None:
        sinks.append(CallbackSink(options.on_report))
    return sinks
