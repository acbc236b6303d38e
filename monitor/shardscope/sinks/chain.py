"""Pass each report through the sinks in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardscope.core.messages import Messages, count_of
from shardscope.core.report import Report, contents_of
from shardscope.runtime.worker import Worker
from shardscope.sinks.base import End, Sink


class Flush(NamedTuple):
    """A request to flush, which follows the reports through the chain."""

    is_failing: bool


class SinkChain:
    """The first sink on a thread of its own, followed by the branches and by a chain of the rest.

    So a report is on disk before ``on_report`` sees it, and a sink that stalls in a branch or at
    the end loses only its own reports.
    """

    def __init__(self, sinks: Sequence[Sink], messages: Messages) -> None:
        self._sink, *rest = sinks
        self._next: list[SinkChain] = []
        while rest and rest[0].is_branch:
            self._next.append(SinkChain([rest.pop(0)], messages))
        if rest:
            self._next.append(SinkChain(rest, messages))
        self._messages = messages
        idle = self._wait if self._sink.holds_reports else None
        self._worker: Worker[Report | Flush]
        self._worker = Worker(self._sink.name, self._handle, self._finish, idle)
        self._worker.patience = self._sink.patience

    @property
    def workers(self) -> list[Worker[Report | Flush]]:
        """All workers, each before those that it passes reports to."""
        return [self._worker, *(worker for chain in self._next for worker in chain.workers)]

    @property
    def workers_that_cannot_hang(self) -> list[Worker[Report | Flush]]:
        """The workers that are neither of a sink that may hang, nor behind one."""
        if self._sink.may_hang:
            return []
        later = [worker for chain in self._next for worker in chain.workers_that_cannot_hang]
        return [self._worker, *later]

    def offer(self, report: Report) -> None:
        if not self._sink.wants(report):
            return
        nbytes = contents_of(report).nbytes
        if not self._worker.offer(report, nbytes, is_urgent=bool(report.alerts)):
            self._warn_of_drops("has begun to miss steps")

    def ask_to_flush(self, is_failing: bool) -> None:
        self._worker.offer_always(Flush(is_failing))

    def expect_end(self, end: End) -> None:
        self._sink.expect_end(end)
        for chain in self._next:
            chain.expect_end(end)

    def close(self) -> None:
        self._worker.close()

    def _handle(self, item: Report | Flush) -> None:
        if isinstance(item, Report):
            self._write(item)
            return
        with self._messages.guard(f"{self._sink.name} raised"):
            self._sink.flush(item.is_failing)
        for chain in self._next:
            chain.ask_to_flush(item.is_failing)

    def _wait(self) -> None:
        with self._messages.guard(f"{self._sink.name} raised"):
            self._sink.wait()

    def _write(self, report: Report) -> None:
        with self._messages.guard(f"{self._sink.name} raised"):
            self._sink.write(report)
        for chain in self._next:
            chain.offer(report)

    def _finish(self) -> None:
        with self._messages.guard(f"closing {self._sink.name} raised"):
            self._sink.close()
        self._warn_of_drops(f"has missed {count_of(self._worker.dropped, 'step')} in all")
        for chain in self._next:
            chain.close()

    def _warn_of_drops(self, outcome: str) -> None:
        if self._worker.dropped:
            self._messages.warn(
                f"{self._sink.name} is slower than training, and {outcome}; a higher every= gives"
                " it more time"
            )
