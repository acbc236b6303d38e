"""Build every part of a monitor, on all ranks at once. If that raises, it does on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardscope import handshake
from shardscope import options as options_
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import world
from shardscope.adapters.optimizers import check_kinds
from shardscope.alerts.rules import RuleRunner
from shardscope.arrangement import arrange
from shardscope.background import Worker
from shardscope.capture.capture import Capture
from shardscope.capture.divisors import GradientScaling
from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.messages import Messages
from shardscope.exchange.gatherer import Gatherer
from shardscope.exchange.network import Network, check_interface
from shardscope.exchange.rendezvous import Message, Rendezvous
from shardscope.group import ProcessGroup
from shardscope.merge.merger import Merger
from shardscope.merge.warnings import RowWarnings
from shardscope.options import Options
from shardscope.publisher import Publisher, StartUpLine
from shardscope.sinks.base import Sink
from shardscope.sinks.callback import CallbackSink
from shardscope.sinks.chain import SinkChain
from shardscope.sinks.log import LogSink
from shardscope.sinks.tensorboard import TensorBoardSink
from shardscope.storage.files import Folder
from shardscope.threads import Threads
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


@dataclass(frozen=True)
class _Local:
    """What one rank can work out alone."""

    options: Options
    frameworks: Frameworks
    group: ProcessGroup


def build(given: Mapping[str, Any]) -> Parts:
    """``given`` holds the arguments of ``watch``."""
    rank, size = world()
    # A bad group or timeout is reported by the first round, like any other option.
    members = given["group"].ranks if isinstance(given["group"], ProcessGroup) else range(size)
    timeout = given["timeout"] if options_.is_positive(given["timeout"]) else _DEFAULT_TIMEOUT
    rendezvous = Rendezvous(rank, members, timeout)
    messages = Messages(strict=bool(given["strict"]), is_logging_rank=rendezvous.is_leader)
    local: _Local
    decision: tuple[handshake.Decision, Folder] | None = None
    parts: Parts

    def propose() -> Message:
        nonlocal local
        local = _read_arguments(given, rendezvous)
        return handshake.propose(local.options, local.frameworks, local.group)

    def decide(proposals: dict[int, Message]) -> dict[int, Message]:
        nonlocal decision
        agreed = handshake.decide(
            proposals,
            local.options,
            local.group,
            is_known_pipeline=local.frameworks.model.is_pipeline,
            is_group_given=given["group"] is not None,
        )
        decision = agreed, Folder.for_writing(local.options.logdir)
        return agreed.answers

    def connect() -> Message:
        nonlocal parts
        parts = _build_parts(local, answer, decision, rendezvous, messages, undo)
        return {}

    with contextlib.ExitStack() as undo:
        answer = rendezvous.negotiate(propose, decide)
        # A second round, so that no rank trains on while another has failed to connect.
        rendezvous.negotiate(connect, lambda ranks: {rank: {} for rank in ranks})
        undo.pop_all()
    return parts


def _read_arguments(given: Mapping[str, Any], rendezvous: Rendezvous) -> _Local:
    options = options_.parse(given, logs=rendezvous.is_leader)
    frameworks = Frameworks(given["model"], given["optimizer"])
    check_kinds(options.kinds, frameworks.optimizers)
    group = arrange(frameworks, given["group"])
    if len(rendezvous.members) > 1:
        check_interface()
    return _Local(options, frameworks, group)


def _build_parts(
    local: _Local,
    answer: Message,
    decision: tuple[handshake.Decision, Folder] | None,
    rendezvous: Rendezvous,
    messages: Messages,
    undo: contextlib.ExitStack,
) -> Parts:
    options, frameworks = local.options, local.frameworks
    grid, names = handshake.read_answer(answer, local.group)
    view = grid.locate(rendezvous.rank)
    network = Network(rendezvous.store, view, options.timeout)

    has_histograms = bool(options.histograms.patterns)
    kernels = Kernels(moments=options.moments, histograms=has_histograms, warn=messages.warn)
    kernels.prepare({own.device for own in frameworks.parameters()} or {torch.device("cpu")})
    scaling = GradientScaling(options, frameworks.model, frameworks.optimizers, grid.data_size)

    publisher = None
    later_workers: list[Worker[Any]] = []
    if decision is not None:
        agreed, folder = decision
        for warning in agreed.warnings:
            messages.warn(warning)
        sinks = SinkChain(_sinks(options, folder, grid, messages), messages)
        watches_outputs = any(kind in kinds.OUTPUTS for kind in options.kinds)
        notes = [f"{kernels.names} kernel", scaling.describe_assumption()]
        publisher = Publisher(
            Merger(grid, options.kinds, options.stats),
            RowWarnings(agreed.modules if watches_outputs else {}, messages),
            RuleRunner(options.alerts, messages),
            sinks,
            StartUpLine(folder.label, options.charts, notes),
            messages,
        )
        later_workers = [publisher.worker, *sinks.workers]
    gatherer = Gatherer(
        network,
        publisher,
        messages,
        per_replica=options.per_replica,
        serves_rules=bool(options.built_in_rules),
        timeout=options.timeout,
    )
    undo.callback(gatherer.close)

    capture = Capture(options, frameworks, names, view, kernels, scaling, gatherer, messages)
    threads = Threads(capture, gatherer, later_workers, messages, options.timeout)
    undo.callback(threads.close, is_failing=True)
    capture.attach()
    return Parts(capture, threads, publisher, messages, grid.logging_rank)


def _sinks(options: Options, folder: Folder, grid: RankGrid, messages: Messages) -> list[Sink]:
    """Every report goes through these, in order."""
    writer = TensorBoardSink(
        folder,
        grid,
        messages,
        charts=options.charts,
        moments=options.moments,
        per_replica=options.per_replica,
    )
    sinks = [LogSink(), writer]
    if options.on_report is not None:
        sinks.append(CallbackSink(options.on_report))
    return sinks
