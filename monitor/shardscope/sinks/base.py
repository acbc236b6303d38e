"""The one interface of a sink, for the library's own and for ``on_report`` alike."""

from __future__ import annotations

from typing import NamedTuple

from shardscope.core.report import Report


class End(NamedTuple):
    """How a monitor has closed."""

    last_step: int
    """The last step that the job has finished, measured or not."""
    is_failing: bool


class Sink:
    name = "a sink"
    """The sink's name in messages."""
    holds_reports = False
    """True if the sink passes reports on later than it gets them, and so needs :meth:`wait`."""
    runs_user_code = False
    """A job that is stopping does not wait for such a sink to write its last step."""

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
