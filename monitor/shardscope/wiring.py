"""Put a monitor's parts together, on all ranks at once, and take them apart again."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardscope import handshake
from shardscope import options as options_
from shardscope.adapters.base import Position, Removable
from shardscope.adapters.drivers import check_kinds, drivers_for
from shardscope.adapters.optimizers import Driver
from shardscope.adapters.stack import Stack
from shardscope.alerts.rules import RuleRunner
from shardscope.background import Worker
from shardscope.capture.cadence import Cadence
from shardscope.capture.flow import Flow
from shardscope.capture.parameters import Parameters
from shardscope.capture.rowbook import RowBook
from shardscope.capture.scales import Scales
from shardscope.capture.stepper import Stepper
from shardscope.core import kinds
from shardscope.core.messages import Messages, name_ranks
from shardscope.exchange.gatherer import Gatherer
from shardscope.exchange.network import Network, check_interface
from shardscope.exchange.rendezvous import Message, Rendezvous
from shardscope.group import ProcessGroup, world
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
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.recorder import Recorder


class Capture:
    """Everything that refers to the user's model or optimizer."""

    def __init__(
        self,
        options: Options,
        stack: Stack,
        drivers: list[Driver],
        position: Position,
        messages: Messages,
    ) -> None:
        stack.settle(position)
        for driver in drivers:
            driver.position = position
        self._stack, self._drivers = stack, drivers
        self.has_optimizer = bool(drivers)
        self.kernels = Kernels(
            moments=options.moments,
            histograms=bool(options.histograms.patterns),
            warn=messages.warn,
        )
        weights = (weight.parameter for chunk in stack.chunks for weight in chunk.weights)
        self.kernels.prepare({w.device for w in weights if w is not None} or {torch.device("cpu")})
        self.book = book = RowBook(options, stack, position, messages)
        self.scales = scales = Scales(options, stack, drivers, len(position.data_ranks))
        book.gradient_divisor = scales.for_histogram
        self._recorder = recorder = Recorder(book, self.kernels, moments=options.moments)
        self._cadence = cadence = Cadence(stack.chunks, stack, messages)
        self.flow = Flow(stack.chunks, options, stack, position, book, recorder, cadence.on_pass)
        parameters = Parameters(stack.chunks, options, stack, position, book, recorder, scales)
        self.stepper = Stepper(
            options, drivers, self.flow, parameters, scales, cadence, recorder, messages
        )
        self._handles: list[Removable] = []

    def attach(self, repeated: set[tuple[int, str]]) -> None:
        for adapter in self._stack.adapters:
            self._handles += adapter.attach(self.flow.contexts)
        self.flow.attach(repeated, self._handles)
        self._handles += self.scales.attach()
        self._handles += self._cadence.attach(self._drivers)
        self._handles += self.stepper.attach()

    def detach(self, *, quietly: bool) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.flow.end_step()
        self._recorder.close()
        if not quietly:
            self._cadence.on_close()


@dataclass
class Wiring:
    options: Options
    messages: Messages
    logging_rank: int
    capture: Capture | None
    """None once closed."""
    gatherer: Gatherer
    workers: list[Worker[Any]]
    publisher: Publisher | None

    def close(self, patience: float, *, failing: bool) -> None:
        capture, self.capture = self.capture, None
        if capture is not None:
            capture.stepper.finish_if_stepped()
            capture.stepper.examine_unfinished_step()
            capture.detach(quietly=failing)
            self.gatherer.worker.close()
            deadline = time.monotonic() + patience if failing else float("inf")
            if any(worker.is_current_thread for worker in self.workers):
                return
            if not self.gatherer.worker.join(patience, deadline):
                self.gatherer.abandon()
                deadline = time.monotonic() + 1
            for worker in self.workers:
                worker.join(patience, deadline)


def connect(given: Mapping[str, Any]) -> Wiring:
    """``given`` holds the arguments of ``watch``. If this raises, it does so on every rank."""
    rank, size = world()
    group = given["group"]
    members = group.ranks if isinstance(group, ProcessGroup) else range(size)
    timeout = given["timeout"] if options_.is_positive(given["timeout"]) else 1800
    meeting = Rendezvous(rank, members, timeout)
    setup = _Setup(given, meeting)
    with setup.undo:
        setup.answer = meeting.negotiate(setup.propose, setup.decide)
        meeting.negotiate(setup.build, lambda ranks: {rank: {} for rank in ranks})
        setup.undo.pop_all()
    return setup.start()


@dataclass
class _Setup:
    """The state of ``connect`` between its two rounds."""

    given: Mapping[str, Any]
    meeting: Rendezvous
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    answer: Message = field(default_factory=dict)

    def propose(self) -> Message:
        given, logs = self.given, self.meeting.rank == self.meeting.members[0]
        self.messages = Messages(strict=bool(given["strict"]), is_logging_rank=logs)
        self.options = options_.parse(given, logs=logs)
        if not isinstance(given["group"], (ProcessGroup, type(None))):
            raise ValueError(
                f"group is a {type(given['group']).__module__}.{type(given['group']).__name__}, not"
                " a shardscope.ProcessGroup; use ProcessGroup.from_groups(tp=...) or .from_mesh()"
            )
        self.stack = Stack(given["model"])
        self.drivers = drivers_for(given["optimizer"])
        check_kinds(self.options.kinds, self.drivers)
        self.group = self.stack.arrangement(given["group"])
        if len(self.meeting.members) > 1:
            check_interface()
        return handshake.propose(self.options, self.stack, self.group)

    def decide(self, proposals: dict[int, Message]) -> dict[int, Message]:
        self.plan = handshake.decide(proposals, self.options)
        self.folder = Folder.for_writing(self.options.logdir)
        return self.plan.answers

    def build(self) -> Message:
        view, position, repeated = handshake.accept(self.answer, self.stack, self.group)
        self.network = Network(self.meeting.store, view, self.options.timeout)
        self.undo.callback(self.network.close)
        self.capture = Capture(self.options, self.stack, self.drivers, position, self.messages)
        self.undo.callback(self.capture.detach, quietly=True)
        self.capture.attach(repeated)
        return {}

    def start(self) -> Wiring:
        options, capture, messages, publisher = self.options, self.capture, self.messages, None
        workers: list[Worker[Any]] = []
        if self.meeting.is_leader:
            grid = self.plan.layout
            if self.plan.strangers:
                messages.warn(
                    f"{name_ranks(self.plan.strangers)} are taken for data-parallel replicas, but"
                    " have no weight in common. If they are pipeline stages, build the"
                    " PipelineStages before watch(), or pass"
                    " group=shardscope.ProcessGroup(pp_degree=...)"
                )
            notes = [f"{capture.kernels.names} kernel", capture.scales.describe_reduction()]
            sinks: list[Sink] = [
                LogSink(),
                TensorBoardSink(
                    self.folder,
                    grid,
                    messages,
                    charts=options.charts,
                    moments=options.moments,
                    per_replica=options.per_replica,
                ),
            ]
            if options.on_report is not None:
                sinks.append(CallbackSink(options.on_report))
            chain = SinkChain(sinks, messages)
            modules = self.plan.modules if {*options.kinds} & {*kinds.OUTPUTS} else []
            publisher = Publisher(
                Merger(grid, options.kinds, options.stats),
                RowWarnings(dict.fromkeys(modules, True), messages),
                RuleRunner(options.alerts, messages),
                chain,
                StartUpLine(self.folder.label, options.charts, notes),
                messages,
            )
            workers = [publisher.worker, *chain.workers]
        gatherer = Gatherer(
            self.network,
            publisher,
            messages,
            per_replica=options.per_replica,
            serves_rules=options.shared()["alerts"] != [],
            timeout=options.timeout,
        )
        capture.stepper.submit = lambda step: gatherer.offer(step, step.number, step.nbytes, True)
        workers.insert(0, gatherer.worker)
        rank = self.meeting.members[0]
        return Wiring(options, messages, rank, capture, gatherer, workers, publisher)
