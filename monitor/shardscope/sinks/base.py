"""The interface of a sink, and the two plain ones: the log and ``on_report``."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import NamedTuple

from shardscope.core.messages import logger
from shardscope.core.report import Report


class End(NamedTuple):
    """How a monitor has closed."""

    last_step: int
    """The last step that the job has finished, measured or not."""
    due_steps: int
    """How many of its steps were to be logged."""
    is_failing: bool


class RunIdentity(NamedTuple):
    """How a post or a logger names a run, and finds its folder."""

    logdir: str
    """The folder's absolute path, or its URL."""
    name: str
    """The folder as the user gave it."""
    watch_id: str


class Sink:
    name = "a sink"
    """The sink's name in messages."""
    holds_reports = False
    """Whether the sink passes reports on later than it gets them, and so needs :meth:`wait`."""
    may_hang = False
    """A job that is stopping does not wait for such a sink to write its last step."""
    patience = 0.0
    """The seconds that the sink may need to close, which even an exit without ``close`` grants."""
    is_branch = False
    """Whether the later sinks get each report at the same time as this one, and not after it."""

    def wants(self, report: Report) -> bool:
        """Whether a report is worth waking the sink for. Only a branch may say no."""
        return True

    def write(self, report: Report) -> None:
        """Take the next report. An exception from here is logged, and costs nothing else."""
        raise NotImplementedError

    def wait(self) -> None:
        """Do any work that is due. This is called about once a second while no report comes."""

    def flush(self, is_failing: bool) -> None:
        """Pass on whatever is being held back. ``is_failing`` says that the job is stopping."""

    def expect_end(self, end: End) -> None:
        """Learn how the job ends, on the closing thread. Do not block. Reports may follow."""

    def close(self) -> None:
        """Finish, after the last report."""


class LogSink(Sink):
    """Alerts, as messages of the logger ``shardscope``."""

    name = "the log"

    def write(self, report: Report) -> None:
        for alert in report.alerts:
            level = logging.INFO if alert.handled else logging.WARNING
            logger.log(level, "shardscope: %s", alert)


class CallbackSink(Sink):
    """The user's ``on_report``."""

    name = "on_report"
    may_hang = True

    def __init__(self, callback: Callable[[Report], object]) -> None:
        self._callback = callback

    def write(self, report: Report) -> None:
        self._callback(report)
