"""What the monitor says, through ``logging``, and once each."""

from __future__ import annotations

import logging
import sys
from collections.abc import Hashable, Iterable

logger = logging.getLogger("shardscope")


class Messages:
    """One monitor's voice on one rank."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self.speaks_for_run = True
        """Whether this is the logging rank, which alone says what all ranks would."""
        self._said: set[Hashable] = set()
        self._unraised: BaseException | None = None

    def inform(self, text: str) -> None:
        """Say something that is no fault, even if the program has not set up logging."""
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if logger.hasHandlers():
            logger.info("shardscope: %s", text)
        elif logger.isEnabledFor(logging.INFO):  # The handler of last resort drops this level.
            record = logging.makeLogRecord({"msg": f"shardscope: {text}"})
            logging.StreamHandler(sys.stderr).handle(record)

    def warn(self, text: str, key: Hashable = None) -> None:
        """Warn, unless the same text or ``key`` has been warned of before."""
        if self._is_new(key or text):
            logger.warning("shardscope: %s", text)

    def warn_for_run(self, text: str, key: Hashable = None) -> None:
        if self.speaks_for_run:
            self.warn(text, key)

    def fault(self, what: str, error: BaseException) -> None:
        """Log a failure with its traceback. In strict mode, keep it for :meth:`raise_fault`."""
        if self.strict:
            self._unraised = self._unraised or error
        elif self._is_new((what, type(error).__name__)):
            logger.error("shardscope: %s; training goes on", what, exc_info=error)

    def raise_fault(self) -> None:
        """Raise, on the caller's thread, the first fault that strict mode has kept."""
        error, self._unraised = self._unraised, None
        if error is not None:
            raise error

    def log_unraised(self) -> None:
        """At exit there is nobody left to raise it to."""
        if self._unraised is not None:
            logger.error("shardscope: the monitor failed", exc_info=self._unraised)

    def _is_new(self, key: Hashable) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3``, or ``ranks 0-3, 8``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    if len(parts) > 12:
        parts[12:] = [f"... ({len(ordered)} in all)"]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
