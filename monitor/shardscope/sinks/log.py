"""Alerts, as messages of the logger ``shardscope``."""

from __future__ import annotations

import logging

from shardscope.core.messages import logger
from shardscope.core.report import Report
from shardscope.sinks.base import Sink


class LogSink(Sink):
    name = "the log"

    def write(self, report: Report) -> None:
        for alert in report.alerts:
            level = logging.INFO if alert.handled else logging.WARNING
            logger.log(level, "shardscope: %s", alert)
