"""Let a rule, on its own thread, ask for what single ranks hold: rows, a position or inputs.

Sending all that at every step would not scale, so it is fetched only for an alert. It is the one
case in which a later stage asks an earlier one for something.
"""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardscope.core import records
from shardscope.core.messages import Messages
from shardscope.core.positions import Position
from shardscope.core.report import Alert
from shardscope.core.rows import RowIndex, RowKey
from shardscope.core.steps import LocalStep, MicrobatchSize, PendingStep, Question, RankRows, Topic
from shardscope.core.table import Table
from shardscope.exchange.algorithms import GroupTables
from shardscope.exchange.network import Network
from shardscope.exchange.rows import GroupRows
from shardscope.layout.relocation import Relocation

_Request = Sequence[int] | Question
"""The numbers of the rows that are wanted from every rank, or a question to one rank."""


class RuleRequests:
    """The requests of one step. They are served until either side closes it."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[_Request, Future[Any]] | None]
        self._requests = queue.SimpleQueue()
        self._closed: Future[Any] = Future()
        """A future that completes once the gatherer has stopped serving."""
        self.is_finished = False
        """Whether the rules are done with this step."""

    def fetch(self, numbers: Sequence[int]) -> RankRows | None:
        """Get some rows from every rank, on the rules' thread. None if the ranks have moved on."""
        rows: RankRows | None = self._wait_for(list(numbers))
        return rows

    def ask(self, question: Question) -> bytes | None:
        """Get one rank's answer likewise."""
        answer: bytes | None = self._wait_for(question)
        return answer

    def _wait_for(self, request: _Request) -> Any:
        reply: Future[Any] = Future()
        self._requests.put((request, reply))
        wait([reply, self._closed], return_when=FIRST_COMPLETED)
        return reply.result() if reply.done() else None

    def finish(self) -> None:
        """Tell the gatherer that the rules will make no more requests."""
        self.is_finished = True
        self._requests.put(None)

    def serve(self, gather: Callable[[_Request], object], timeout: float) -> None:
        """Serve on the gatherer's thread, until the rules are done or silent for ``timeout``."""
        try:
            while (request := self._requests.get(timeout=timeout)) is not None:
                wanted, reply = request
                reply.set_result(gather(wanted))
        except queue.Empty:
            pass
        finally:
            self._closed.set_result(None)


class _FromRules(NamedTuple):
    """What the logging rank sends while its rules look at a step. It has one of these fields. The
    alerts end the step, and without any they are sent as an empty message.
    """

    rows: list[RowKey] | None = None
    question: Question | None = None
    alerts: Sequence[Alert] = ()


@dataclass(frozen=True)
class RuleService:
    """One rank's part in the collectives that serve one step's requests."""

    network: Network
    group_rows: GroupRows
    relocation: Relocation | None
    messages: Messages
    pending: PendingStep
    step: LocalStep
    local: GroupTables

    # On the logging rank.

    def ask(self, index: RowIndex, request: _Request) -> RankRows | bytes | None:
        if isinstance(request, Question):
            message = _FromRules(question=request)
        else:
            message = _FromRules(rows=[index[number].key for number in request])
        self.network.broadcast_bytes(records.encode(message, _FromRules))
        return self._reply_to(message)

    def end_with(self, alerts: Sequence[Alert]) -> None:
        message = records.encode(_FromRules(alerts=alerts), _FromRules) if alerts else b""
        self.network.broadcast_bytes(message)

    # On the other ranks.

    def serve_until_alerts(self) -> Sequence[Alert]:
        while data := self.network.broadcast_bytes(b""):
            message = records.decode(data, _FromRules)
            if message.alerts:
                return message.alerts
            self._reply_to(message)
        return ()

    # On all ranks.

    def _reply_to(self, message: _FromRules) -> RankRows | bytes | None:
        if message.question is None:
            return self._send_rows(message.rows or [])
        answer = b""
        if message.question.rank == self.network.view.rank:
            with self.messages.guard("an alert's position or inputs could not be read"):
                answer = self._answer(message.question)
        return self.network.collect_bytes(answer)

    def _answer(self, question: Question) -> bytes:
        topic, _, microbatch, key, is_nonfinite = question
        keys = [spec.key for spec in self.step.rows.specs]
        row = keys.index(key) if key is not None and key in keys else None
        if row is not None and self.relocation is not None:
            row = self.relocation.given_number(row)
        if topic is Topic.INPUTS:
            return self.pending.inputs_of(microbatch, row, is_nonfinite)
        if row is None:
            return b""
        if topic is Topic.SIZES:
            return records.encode(self.pending.sizes_of(row), list[MicrobatchSize])
        position = self.pending.position_in(row, microbatch, is_nonfinite)
        return b"" if position is None else records.encode(position, Position)

    def _send_rows(self, keys: list[RowKey]) -> RankRows | None:
        local = self.local.scalars
        rows = Table.blank(local.fields, len(keys))
        pieces = np.zeros((len(keys), 1))
        for place, key in enumerate(keys):
            number = self.group_rows.index.find(key)
            if number is not None:
                rows.values[place] = local.values[number]
                pieces[place] = self.group_rows.piece_of(number)
        # The piece and the batch travel as two more columns.
        batch = np.full_like(pieces, self.step.batch)
        packed = self.network.gather(np.hstack([rows.values, pieces, batch]))
        if packed is None:
            return None
        table = Table(local.fields, packed[..., :-2])
        return RankRows(table, packed[..., -2].astype(np.int64), packed[:, :, 0, -1])
