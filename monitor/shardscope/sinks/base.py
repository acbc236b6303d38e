"""The one interface of a sink, for the library's own and for ``on_report`` alike."""

from __future__ import annotations

from typing import NamedTuple

from shardscope.core.report import Report


class End(NamedTuple):
    """How a monitor has closed."""

    last_step: int
    """That the job has finished, measured or not."""
    is_failing: bool


class Sink:
    name = "a sink"
    """What messages call it."""
    holds_reports = False
    """Whether it passes reports on later than it gets them, and so needs :meth:`wait`."""
    runs_user_code = False
    """A job that is stopping does not wait for such a sink to write its last step."""

    def write(self, report: Report) -> None:
        """Called with every report, in order. What it raises is logged, and costs nothing else."""
        raise NotImplementedError

    def wait(self) -> None:
        """Called about once a second while no report comes."""

    def flush(self, is_failing: bool) -> None:
        """Pass on whatever is being held back. ``is_failing`` says that the job is stopping."""

    def expect_end(self, end: End) -> None:
        """Called on whichever thread closes the monitor. It must not block. Reports may follow."""

    def close(self) -> None:
        """Called once, after the last report."""
