"""A monitor's background threads as a whole: waiting for them, and ending them at exit."""

from __future__ import annotations

import atexit
import functools
import math
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any

from shardscope.capture.context import Closing
from shardscope.capture.session import Session
from shardscope.core.messages import Messages, count_of
from shardscope.core.report import Alert
from shardscope.exchange.gatherer import Gatherer
from shardscope.postmortem import sigterm, verdict
from shardscope.postmortem.last_steps import LastSteps
from shardscope.postmortem.recorder import Postmortem, Sources
from shardscope.runtime.handover import Handover
from shardscope.runtime.publisher import Publisher
from shardscope.runtime.worker import Worker
from shardscope.sinks.base import End

_EXIT_WAIT = 9.0
"""A process that is exiting or failing waits so many seconds for other ranks, or for a sink."""
_LAST_WAIT = 0.5  # Seconds that a thread gets to finish once it has been told to give up.


class Threads:
    """One monitor's threads. They refer to its session weakly, so that it can be collected."""

    def __init__(
        self,
        session: Session,
        gatherer: Gatherer,
        publisher: Publisher | None,
        postmortem: Postmortem,
        messages: Messages,
        timeout: float,
    ) -> None:
        self._session = weakref.ref(session)
        self.gatherer = gatherer
        self._sinks = sinks = None if publisher is None else publisher.sinks
        self._merging: list[Worker[Any]] = [gatherer.worker]
        if publisher is not None:
            self._merging.append(publisher.worker)
        self._sink_workers = [] if sinks is None else sinks.workers
        self._writing = [] if sinks is None else sinks.workers_that_cannot_hang
        self._workers = [*self._merging, *self._sink_workers]
        """The workers in the order in which a step passes them. Each closes the next one."""
        self._helpers: list[Worker[Any]] = []
        self._postmortem = postmortem
        self._messages = messages
        self._timeout = timeout
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)
        # A child that multiprocessing has forked never runs atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)
        # If the monitor was dropped and its threads have ended, exit has nothing left to do.
        self._running = {*self._workers, postmortem.worker}
        for worker in list(self._running):
            worker.when_finished(functools.partial(self._forget_if_collected, worker))
        gatherer.worker.when_finished(postmortem.after_gathering)
        postmortem.start(
            Sources(self._last_steps, self.wait_until_merged, self._flush_writer, self._expect_end)
        )

    def add_helper(self, worker: Worker[Any]) -> None:
        """Take on a thread that no step passes through. It ends with the gatherer."""
        self._helpers.append(worker)
        self.gatherer.worker.when_finished(worker.close)

    @property
    def _is_forked(self) -> bool:
        """Whether this process is a child of the one that the threads are in."""
        return os.getpid() != self._pid

    def flush(self) -> None:
        if self._is_forked:
            return
        self.wait_until_merged(self._timeout)
        self._ask_sinks_to_flush(is_failing=False)
        self._wait(self._sink_workers, self._timeout)

    def wait_until_merged(self, timeout: float) -> None:
        """Wait for the gatherer and the publisher, but for no sink."""
        self._wait(self._merging, timeout)

    def new_alerts(self, due_steps: int | None) -> list[Alert]:
        """The alerts that are due after so many measured steps, or with None all of them."""
        if self._is_forked:
            return []
        feed = self.gatherer.alerts
        return feed.take_all() if due_steps is None else feed.take(due_steps)

    def close(
        self, ending: str = verdict.CLOSED, *, is_failing: bool, is_exiting: bool = False
    ) -> None:
        if self._is_forked:
            return
        if is_failing:
            self._ask_sinks_to_flush(is_failing=True)
        session = self._session()
        if session is not None:
            session.close(Closing(ending, is_failing))
        self.gatherer.close()
        if self._is_own_thread():  # A thread cannot wait for itself. The exit handler will.
            return
        self._forget()
        timeout = min(self._timeout, _EXIT_WAIT) if is_failing or is_exiting else self._timeout
        start = time.monotonic()
        try:
            self._join(timeout, start + timeout if is_failing else math.inf)
        finally:
            self._postmortem.worker.close()
            deadline = max(start + sigterm.MAX_DELAY, time.monotonic() + _LAST_WAIT)
            self._postmortem.worker.join(sigterm.MAX_DELAY, deadline)
            self._postmortem.release_signal()
            for helper in self._helpers:
                helper.join(_LAST_WAIT)

    def _last_steps(self) -> LastSteps | None:
        session = self._session()
        return None if session is None else session.context.extension(Handover).last_steps()

    def _flush_writer(self, timeout: float, is_failing: bool) -> None:
        """Wait for the log, the webhook and the writer, but not for on_report or a logger."""
        self._ask_sinks_to_flush(is_failing=is_failing)
        self._wait(self._writing, timeout)

    def _expect_end(self, end: End) -> None:
        if self._sinks is not None:
            self._sinks.expect_end(end)

    def _ask_sinks_to_flush(self, *, is_failing: bool) -> None:
        if self._sinks is not None:
            self._sinks.ask_to_flush(is_failing)

    def _wait(self, workers: Sequence[Worker[Any]], timeout: float) -> None:
        if not (self._is_forked or any(worker.is_current_thread for worker in self._workers)):
            for worker in workers:
                worker.flush(timeout)

    def _join(self, timeout: float, deadline: float) -> None:
        has_ended = False
        try:
            has_ended = self.gatherer.worker.join(timeout, deadline)
        finally:  # Even on an interrupt: a collective in flight would abort the interpreter.
            if not has_ended:
                self.gatherer.abandon()
                self.gatherer.worker.join(_LAST_WAIT)
        deadline = max(deadline, time.monotonic() + _LAST_WAIT)
        for worker in self._workers[1:]:
            worker.close()
            if not worker.join(max(timeout, worker.patience), deadline):
                steps = 1 + worker.abandon()
                self._messages.warn(
                    f"gave up waiting for {worker.name}, with {count_of(steps, 'step')} left to do"
                )

    def _is_own_thread(self) -> bool:
        workers = (*self._workers, *self._helpers, self._postmortem.worker)
        return any(worker.is_current_thread for worker in workers)

    def _close_at_exit(self) -> None:
        # An uncaught exception leaves this trace. sys.exit() leaves none, so no exit waits long.
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        ending = verdict.EXITED if error is None else verdict.raised(error)
        self.close(ending, is_failing=error is not None, is_exiting=True)
        self._messages.log_unraised()

    def _forget_if_collected(self, finished: Worker[Any]) -> None:
        self._running.discard(finished)
        if not self._running and self._session() is None:
            self._messages.log_unraised()
            self._forget()

    def _forget(self) -> None:
        atexit.unregister(self._close_at_exit)
        self._finalizer.cancel()
