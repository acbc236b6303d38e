"""Put a monitor's parts together, on all ranks at once, and take them apart again."""

from __future__ import annotations

import contextlib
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
from shardscope.capture.cadence import Cadence
from shardscope.capture.flow import Flow
from shardscope.capture.parameters import Parameters
from shardscope.capture.rowbook import RowBook
from shardscope.capture.scales import Scales
from shardscope.capture.stepper import Stepper
from shardscope.core.messages import Messages
from shardscope.exchange.network import Network, check_interface
from shardscope.exchange.rendezvous import Message, Rendezvous
from shardscope.exchange.worker import Worker
from shardscope.group import ProcessGroup, world
from shardscope.options import Options
from shardscope.publisher import Publisher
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
    worker: Worker
    publisher: Publisher | None

    def close(self, patience: float, *, failing: bool) -> None:
        capture, self.capture = self.capture, None
        if capture is not None:
            capture.stepper.finish_if_stepped()
            capture.stepper.examine_unfinished_step()
            capture.detach(quietly=failing)
            self.worker.close(patience, in_all=failing)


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
        self.messages = Messages(strict=bool(given["strict"]))
        self.messages.speaks_for_run = logs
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
        seat, position, repeated = handshake.accept(self.answer, self.stack, self.group)
        self.network = Network(self.meeting.store, seat, self.options.timeout)
        self.undo.callback(self.network.close)
        self.capture = Capture(self.options, self.stack, self.drivers, position, self.messages)
        self.undo.callback(self.capture.detach, quietly=True)
        self.capture.attach(repeated)
        return {}

    def start(self) -> Wiring:
        options, capture, publisher = self.options, self.capture, None
        if self.network.seat.logs:
            notes = [f"{capture.kernels.names} kernel", capture.scales.describe_reduction()]
            publisher = Publisher(options, self.plan, self.folder, self.messages, notes)
        worker = Worker(
            self.network,
            capture.book.changes,
            publisher,
            self.messages,
            cp=self.group.cp_degree,
            replicas=self.group.dp_degree if options.per_replica else 0,
            moments=options.moments,
            inquiries=len(self.meeting.members) > 1 and options.shared()["alerts"] != [],
        )
        capture.stepper.submit = worker.backlog.offer
        return Wiring(options, self.messages, self.meeting.members[0], capture, worker, publisher)
