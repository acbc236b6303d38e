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
from shardscope.capture.capture import Capture
from shardscope.capture.divisors import GradientScaling
from shardscope.capture.evidence_needs import EvidenceNeeds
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
from shardscope.runtime.publisher import Publisher, StartUpLine
from shardscope.runtime.threads import Threads
from shardscope.sinks.base import Sink
from shardscope.sinks.callback import CallbackSink
from shardscope.sinks.chain import SinkChain
from shardscope.sinks.log import LogSink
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
    capture: Capture
    threads: Threads
    publisher: Publisher | None
    """Only the logging rank has one."""
    messages: Messages
    logging_rank: int
    kinds: tuple[str, ...]


@dataclass(frozen=True)
class _Local:
    """What one rank can work out alone."""

    options: Options
    frameworks: Frameworks
    arrangement: Arrangement
    interface: Interface


def build(given: Mapping[str, Any]) -> Parts:
    """``given`` holds the arguments of ``watch``."""
    rank, size = world()
    # A bad group or timeout is reported by the first round, like any other option.
    members = given["group"].ranks if isinstance(given["group"], ProcessGroup) else range(size)
    timeout = given["timeout"] if options_.is_positive(given["timeout"]) else _DEFAULT_TIMEOUT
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
    options = options_.parse(given, logs=rendezvous.is_leader)
    frameworks = Frameworks(given["model"], given["optimizer"])
    options = options_.without_prefixes(options, frameworks.wrapper_prefixes())
    check_kinds(options.kinds, frameworks.optimizers)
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
    options, frameworks = local.options, local.frameworks
    grid, names, needs_evidence, is_open, logdir, watch_id = assignment
    view = grid.locate(rendezvous.rank)
    network = Network(rendezvous.store, view, options.timeout, local.interface)

    kernels = _prepared_kernels(options, frameworks, messages, has_peers=grid.size > 1)
    scaling = GradientScaling(options, frameworks.model, frameworks.optimizers, grid.data_size)

    publisher = sinks = layout = review = None
    if decision is not None:
        layout, review, folder = decision.layout, decision.review, decision.folder
        for warning in decision.warnings:
            messages.warn(warning)
        sinks = SinkChain(_sinks(options, folder, watch_id, messages), messages)
        watches_everything = options.include is None and not options.exclude.patterns
        experts = frameworks.model.expert_layout
        start_up_line = StartUpLine(
            folder.label, options.charts, kernels.names, scaling.assumes_mean, experts
        )
        facts = RunFacts(folder.location, options.start_step, decision.hosts, watches_everything)
        publisher = Publisher(
            Merger(options.kinds, options.stats, watches_everything=watches_everything),
            RowWarnings(options.asked_for_kinds, messages),
            RuleRunner(options.alerts, facts, messages),
            sinks,
            start_up_line,
            messages,
        )
    gatherer = Gatherer(
        network,
        AssumedLayout([own.stage for own in names], not needs_evidence, layout, review),
        publisher,
        messages,
        per_replica=options.per_replica,
        serves_rules=bool(options.built_in_rules),
        timeout=options.timeout,
    )
    undo.callback(gatherer.close)

    board = None
    if rendezvous.store is not None:
        board = NoteBoard(rendezvous.store, view.rank, rendezvous.members)
    notes_file = NotesFile(logdir, watch_id, view.rank, may_create=rendezvous.is_leader)
    raises_alerts = "nonfinite" in options.alerts
    postmortem = Postmortem(view, board, notes_file, messages, raises_alerts=raises_alerts)
    undo.callback(postmortem.worker.close)

    needs = EvidenceNeeds(grid, len(names), of_layout=needs_evidence, is_open=is_open)
    capture = Capture(
        options, frameworks, names, view, needs, kernels, scaling, gatherer, postmortem, messages
    )
    merging = None if publisher is None else publisher.worker
    threads = Threads(capture, gatherer, merging, sinks, postmortem, messages, options.timeout)
    undo.callback(threads.close, is_failing=True)
    capture.attach()
    return Parts(capture, threads, publisher, messages, grid.logging_rank, options.kinds)


def _prepared_kernels(
    options: Options, frameworks: Frameworks, messages: Messages, *, has_peers: bool
) -> Kernels:
    rules = set(options.built_in_rules)
    compares_ranks = has_peers and bool(rules & {"replica_drift", "identical_ranks"})
    features = Features(
        moments=options.moments,
        histograms=bool(options.histograms.patterns),
        checksums="not_learning" in rules or compares_ranks,
        counts="nan_count" in options.stats or "inf_count" in options.stats,
    )
    places = {own.device for own in frameworks.parameters()} or {torch.device("cpu")}
    accelerator = devices.current_accelerator()
    if accelerator is not None and not any(own.type == accelerator.type for own in places):
        places.add(accelerator)  # The weights are offloaded, or have yet to be moved.
    kernels = Kernels(features, messages.warn)
    kernels.prepare(places)
    return kernels


def _sinks(options: Options, folder: Folder, watch_id: str, messages: Messages) -> list[Sink]:
    """Every report goes through these, in order."""
    intervals = Intervals(options.interval(1), options.interval(options.store_every))
    storage = StorageOptions(options.charts, options.moments, options.store_every, intervals)
    sinks = [LogSink(), TensorBoardSink(folder, watch_id, storage, messages)]
    if options.on_report is not None:
        sinks.append(CallbackSink(options.on_report))
    return sinks
