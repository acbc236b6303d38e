"""The user's ``on_report``."""

from __future__ import annotations

from collections.abc import Callable

from shardscope.core.report import Report
from shardscope.sinks.base import Sink


class CallbackSink(Sink):
    name = "on_report"
    runs_user_code = True

    def __init__(self, callback: Callable[[Report], object]) -> None:
        self._callback = callback

    def write(self, report: Report) -> None:
        self._callback(report)
