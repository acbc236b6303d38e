"""The background thread: pairs each step with the other ranks', exchanges it, and hands it on."""

from __future__ import annotations

import collections
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from shardscope.core import table as arithmetic
from shardscope.core.messages import Messages, count_of
from shardscope.core.rows import Key, RowSpec
from shardscope.core.table import Floats, Table
from shardscope.exchange import algorithms
from shardscope.exchange.algorithms import Arrival
from shardscope.exchange.backlog import Backlog, Step
from shardscope.exchange.channel import Broken
from shardscope.exchange.network import Network, Notice
from shardscope.exchange.roster import Change, Roster

_PATIENCE = 0.25  # Seconds of waiting before a rank looks whether another has left.

Inquire = Callable[[Sequence[Key]], Floats]
"""Every rank's own rows, as ``[model index, data index, key]``. The piece that the rank holds
takes the place of the preference, and the number of its copies that of the imbalance."""


class Receiver(Protocol):
    """The logging rank's side."""

    def add_specs(self, news: Sequence[Sequence[RowSpec]]) -> None: ...

    def merge(self, step: Step, arrival: Arrival, inquire: Inquire) -> Callable[[], None]:
        """Do all that may need the other ranks, and return what remains to be done."""

    def close(self) -> None: ...


class _Abandoned(Exception):
    """This rank has stopped waiting for the others."""


class Worker:
    def __init__(
        self,
        network: Network,
        changes: collections.deque[Change],
        receiver: Receiver | None,
        messages: Messages,
        *,
        cp: int,
        replicas: int,
        moments: bool,
        inquiries: bool,
    ) -> None:
        self.backlog = Backlog()
        self._network = network
        self._changes = changes
        self._receiver = receiver
        self._messages = messages
        self._replicas = replicas
        self._width = arithmetic.width(moments)
        self._inquiries = inquiries
        self._roster = Roster(network, cp)
        self._local_rows = 0
        self._step = -1
        self._unpaired = 0
        self._abandon = threading.Event()
        network.model.while_waiting = network.data.while_waiting = self._keep_waiting
        self._thread = threading.Thread(target=self._run, name="shardscope", daemon=True)
        self._thread.start()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def flush(self, patience: float) -> None:
        """Wait for the finished steps, for at most so many seconds without progress."""
        step = None
        while step != self._step:
            step = self._step
            if self.backlog.wait_until_empty(patience):
                return

    def close(self, patience: float, *, in_all: bool) -> None:
        """Finish the waiting steps, for so many seconds without progress, or ``in_all``."""
        rank, last = self._network.seat.rank, self.backlog.last_offered
        when = f"after step {last}" if last >= 0 else "before any step"
        cause = f"rank {rank} closed its monitor {when}"
        self._network.post_notice(Notice(self.backlog.last_taken, cause, last))
        self.backlog.end()
        if self.is_current_thread:
            return
        try:
            deadline, step = time.monotonic() + patience, self._step
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._thread.join(0.05)
                if step != self._step and not in_all:
                    deadline, step = time.monotonic() + patience, self._step
        finally:
            self._abandon.set()
            self._thread.join(0.5)

    def _run(self) -> None:
        try:
            while (step := self.backlog.first()) is not None and not self._abandon.is_set():
                self._process(step)
                del step  # Or it would be kept until the next one comes.
                self.backlog.remove_first()
                self._report_drops(final=False)
        except _Abandoned:
            self._network.post_notice(Notice(-1, f"rank {self._network.seat.rank} is exiting"))
            self._messages.warn(f"gave up waiting for the other ranks to finish step {self._step}")
        except Broken as error:
            self._stop(error)
        except Exception as error:
            self._messages.fault("the exchange failed, and logging has stopped", error)
            rank = self._network.seat.rank
            self._network.post_notice(Notice(-1, f"the monitor failed on rank {rank}: {error!r}"))
        finally:
            self._report_drops(final=True)
            self._network.close()
            if self._receiver is not None:
                self._receiver.close()
            self.backlog.end(discard=True)

    def _process(self, step: Step) -> None:
        self._step = step.number
        while not step.ready():
            self._keep_waiting(0.0)
            time.sleep(0.001)
        if not self._pair(step):
            self._unpaired += 1
            return
        table = self._roster.arrange(self._own_table(step))
        if not len(table.rows):  # No rank has any rows yet.
            table = Table(arithmetic.blank(1, self._width), table.bins, table.binned)
        exchange = algorithms.choose(self._network, table, self._replicas)
        arrival = exchange(self._network, table, self._replicas)
        if self._receiver is None or arrival is None:
            while self._inquiries and (request := self._network.announce_bytes(b"")):
                self._answer(table, request)
            return

        def inquire(keys: Sequence[Key]) -> Floats:
            request = self._network.announce_bytes(json.dumps(keys).encode())
            answers = self._answer(table, request)
            assert answers is not None
            return answers

        publish = None
        try:
            publish = self._receiver.merge(step, arrival, inquire)
        except (Broken, _Abandoned):
            raise
        except Exception as error:
            self._messages.fault("a step could not be merged", error)
        if self._inquiries:
            self._network.announce_bytes(b"")
        try:
            if publish is not None:
                publish()
        except Exception as error:
            self._messages.fault("a step could not be written", error)

    def _pair(self, step: Step) -> bool:
        """Wait until all ranks are at this step; False if some rank has gone past it.

        Buffers of different sizes would abort the process, and different steps would pair up
        silently. So a header of fixed size goes first, with each value and its negative.
        """
        while True:
            mine = np.array([step.number, self._roster.digest, step.skips], np.int64)
            header = self._network.maximum(np.append([mine, -mine], len(self._changes)))
            highest, lowest = header[:3], -header[3:6]
            if highest[0] > step.number:
                return False
            if highest[0] == lowest[0]:
                break
        if highest[1] != lowest[1]:
            raise Broken("the ranks' lists of rows have come apart")
        if highest[2] != lowest[2]:
            ranks = self._network.maximum(
                np.array([self._network.seat.rank if step.skips == highest[2] else -1])
            )
            raise Broken(
                f"rank {ranks[0]} skipped a step that other ranks took, so their steps no longer"
                " belong together"
            )
        if header[6]:
            changes = [self._changes.popleft() for _ in range(len(self._changes))]
            self._local_rows = max([self._local_rows, *(row + 1 for row, _, _ in changes)])
            news = self._roster.agree(changes)
            if self._receiver is not None and news is not None:
                self._receiver.add_specs(news)
        return True

    def _own_table(self, step: Step) -> Table:
        try:
            return step.table(self._local_rows)
        except Exception as error:
            self._messages.fault("a step's measurements could not be read", error)
            return arithmetic.all_missed(self._local_rows, self._width)

    def _answer(self, table: Table, request: bytes) -> Floats | None:
        keys = [tuple(key) for key in json.loads(request)]
        answers = arithmetic.blank(len(keys), self._width)
        for answer, key in zip(answers, keys, strict=True):
            if (place := self._roster.position.get(key)) is not None:
                answer[:] = table.rows[place]
                total, piece = self._roster.copies[place, 1:3]
                answer[arithmetic.PREFERENCE], answer[arithmetic.IMBALANCE] = piece, total
        return self._network.collect(answers)

    def _keep_waiting(self, waited: float) -> None:
        if self._abandon.is_set():
            raise _Abandoned
        if waited > _PATIENCE and (notice := self._relevant_notice(waited)):
            raise Broken(notice.cause)

    def _relevant_notice(self, waited: float) -> Notice | None:
        notice = self._network.earliest_notice(waited)
        return notice if notice is not None and notice.last_step < self._step else None

    def _stop(self, error: Broken) -> None:
        self._network.look_again()
        notice = self._relevant_notice(0.0)
        if notice is not None and self.backlog.last_offered <= notice.last_dropped:
            self._unpaired += len(self.backlog)
            return
        cause = notice.cause if notice else str(error)
        if notice is None:
            self._network.post_notice(Notice(-1, cause))
        text = f"logging has stopped at step {self._step}: {cause}"
        if self._messages.strict:
            self._messages.fault(text, RuntimeError(text))
        else:
            self._messages.warn(text + "; training goes on")

    def _report_drops(self, final: bool) -> None:
        """Once when dropping starts, and once with the total."""
        dropped = self.backlog.dropped + self._unpaired
        if dropped:
            self._messages.warn_for_run(
                f"dropped {count_of(dropped, 'step')} {'in all' if final else 'so far'}, on all"
                " ranks alike: the writer, on_report or a rank is slower than training, or ranks"
                " measure different steps; a higher every= gives them more time",
                key=("dropped", final),
            )
