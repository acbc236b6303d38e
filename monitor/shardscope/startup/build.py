"""Build every part of a monitor, on all ranks at once. If that raises, it does on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardscope import options as options_
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import world
from shardscope.adapters.optimizers import check_kinds
from shardscope.alerts.context import RunFacts
from shardscope.alerts.rules import RuleRunner
from shardscope.capture.configuration import Configuration, Peers
from shardscope.capture.context import Context
from shardscope.capture.layout_state import LayoutState
from shardscope.capture.session import Session, extension_kinds
from shardscope.capture.weights.scaling import assumes_mean
from shardscope.core import kinds, records
from shardscope.core.messages import Messages
from shardscope.exchange.gatherer import AssumedLayout, Gatherer
from shardscope.exchange.interfaces import Interface
from shardscope.exchange.keys import Keys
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
from shardscope.runtime.requests import RequestReader
from shardscope.runtime.threads import Threads
from shardscope.sinks.base import CallbackSink, LogSink, RunIdentity, Sink
from shardscope.sinks.chain import SinkChain
from shardscope.sinks.loggers import LoggerOptions, LoggerSink
from shardscope.sinks.notify import NotifySink, Webhook
from shardscope.sinks.tensorboard import StorageOptions, TensorBoardSink
from shardscope.startup import handshake
from shardscope.startup.arrangement import Arrangement, arrange
from shardscope.startup.rendezvous import Rendezvous
from shardscope.storage.progress import Intervals
from shardscope.storage.trainer_logs import TrainerLogs
from shardscope_hooks import devices
from shardscope_hooks.kernels.base import Features
from shardscope_hooks.kernels.choice import Kernels

_DEFAULT_TIMEOUT = 1800.0
_MAX_TRAINER_LOGS = 100_000  # That wait for a writer which has stalled.


@dataclass(frozen=True)
class Parts:
    context: Context
    threads: Threads
    publisher: Publisher | None
    trainer_logs: TrainerLogs | None
    """Only the logging rank has these two."""


class _Outlets(NamedTuple):
    """What the sinks share with other parts."""

    run: RunIdentity
    webhook: Webhook | None
    trainer_logs: TrainerLogs
    messages: Messages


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
    grid, names, needs_evidence, is_open, logdir, run_name, watch_id, has_rules = assignment
    view = grid.locate(rendezvous.rank)
    network = Network(rendezvous.store, view, options.timeout, local.interface)
    kernels = _prepared_kernels(options, frameworks, messages, has_peers=grid.size > 1)

    run = RunIdentity(logdir, run_name, watch_id)
    webhook = None if options.notify is None else Webhook(options.notify, run, messages)
    publisher = run_layout = review = trainer_logs = None
    if decision is not None:
        run_layout, review = decision.layout, decision.review
        for warning in decision.warnings:
            messages.warn(warning)
        trainer_logs = TrainerLogs(maxlen=_MAX_TRAINER_LOGS)
        sinks = _sinks(options, decision, _Outlets(run, webhook, trainer_logs, messages))
        publisher = _publisher(local, decision, watch_id, kernels, sinks, messages)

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
    postmortem = Postmortem(view, board, notes_file, webhook, messages, raises_alerts=raises_alerts)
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
    peers = Peers(_share_names(decision, rendezvous), gatherer.settings.request)
    session = Session(context, peers, Handover(context, gatherer, postmortem))
    threads = Threads(session, gatherer, publisher, postmortem, messages, options.timeout)
    undo.callback(threads.close, is_failing=True)
    if decision is not None:
        configuration = context.extension(Configuration)
        reader = RequestReader(decision.folder, watch_id, configuration, messages)
        threads.add_helper(reader.worker)
    session.attach()
    return Parts(context, threads, publisher, trainer_logs)


def _share_names(
    decision: handshake.Decision | None, rendezvous: Rendezvous
) -> Callable[[], list[str]]:
    """Return a function that gives all ranks' names, which ``configure`` checks patterns against.

    Only the logging rank has them. Another rank reads them from the store if it ever needs them.
    """
    keys = None if rendezvous.store is None else Keys(rendezvous.store, None)
    if decision is None:
        assert keys is not None
        return lambda: records.decode(keys.get_large("names"), list[str])
    if keys is not None:
        keys.set_large("names", records.encode(decision.names, list[str]))
    return decision.names.copy


def _publisher(
    local: _Local,
    decision: handshake.Decision,
    watch_id: str,
    kernels: Kernels,
    sinks: list[Sink],
    messages: Messages,
) -> Publisher:
    options, model, folder = local.options, local.frameworks.model, decision.folder
    prefix = watch_id if options.keep_inputs else None
    facts = RunFacts(folder.location, options.start_step, decision.hosts, inputs_prefix=prefix)
    start_up_line = StartUpLine(
        folder.label,
        options.charts,
        kernels.names,
        assumes_mean(options, model),
        model.expert_layout,
    )
    return Publisher(
        Merger(options.stats),
        RowWarnings(messages),
        RuleRunner(options.alerts, facts, messages),
        SinkChain(sinks, messages),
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


def _sinks(options: Options, decision: handshake.Decision, outlets: _Outlets) -> list[Sink]:
    """Make the sinks that every report goes through, in order."""
    run, webhook, trainer_logs, messages = outlets
    sinks: list[Sink] = [LogSink()]
    if webhook is not None:
        sinks.append(NotifySink(webhook))
    intervals = Intervals(options.interval(1), options.interval(options.store_every))
    storage = StorageOptions(
        options.charts, options.moments, options.store_every, intervals, trainer_logs
    )
    sinks.append(TensorBoardSink(decision.folder, run.watch_id, storage, messages))
    for logger, trainer_run in decision.trainer_runs.items():
        settings = LoggerOptions(options.charts, options.stats, options.store_every, trainer_run)
        sinks.append(LoggerSink(logger, run, settings, messages))
    if options.on_report is not None:
        sinks.append(CallbackSink(options.on_report))
    return sinks
