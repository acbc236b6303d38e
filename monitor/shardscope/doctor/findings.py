"""What a check finds, and how that is shown."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardscope.core.messages import logger

OK, NOTE, FAILED = "ok", "note", "FAILED"
REPORT = "report this, with the versions above"
"""The fix for what can only be a fault of the monitor's."""


class Finding(NamedTuple):
    status: str
    """A note is something that works, but could be quicker."""
    text: str
    fix: str = ""


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]
    fix: str
    """For when it raises."""

    def finding(self) -> Finding:
        try:
            return self.run()
        except Exception as error:
            return Finding(FAILED, in_one_line(error), self.fix)


def in_one_line(error: Exception) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


def lines_of(name: str, finding: Finding) -> list[str]:
    lines = [f"{finding.status:8}{name:13}{finding.text}"]
    if finding.fix:
        lines.append(f"{'':21}fix: {finding.fix}")
    return lines


@contextlib.contextmanager
def quiet_monitor() -> Iterator[None]:
    """A check reports what matters itself."""
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
