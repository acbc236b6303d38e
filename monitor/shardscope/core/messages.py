"""What the monitor says, through ``logging``, and once each."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence

logger = logging.getLogger("shardscope")

NEXT_LINE = "\n    "
"""A message's later lines are indented, so that none can be taken for a message of its own."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(ch if ch.isprintable() else ch.encode("unicode_escape").decode() for ch in text)


def printable_lines(text: str) -> str:
    """Like :func:`printable`, but keep the indented lines of :func:`in_lines`."""
    return NEXT_LINE.join(map(printable, text.split(NEXT_LINE)))


def in_lines(headline: str, *details: str) -> str:
    """Make a message of sentences, a line each. Empty ones are passed over.

    A chat's preview shows only the headline, so it says what happened and where, and no more.
    """
    sentences = [f"{printable(sentence)}." for sentence in (headline, *details) if sentence]
    return NEXT_LINE.join(sentences)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable_lines(record.getMessage()), ()
    return True


logger.addFilter(_make_printable)

OLD_TORCH = (
    "compiled modules have weight rows only: this torch is too old to keep the monitor's operators"
    " in a graph, which takes register_effect and traced gradient hooks. Upgrade to torch 2.13 or"
    " later, or run eagerly"
)
"""A warning of the training thread's, which explains modules that the logging rank finds silent."""

MAX_KEPT = 100
_MAX_KEPT_LENGTH = 1000


class Messages:
    """The messages of one monitor on one rank."""

    def __init__(self, *, strict: bool, is_logging_rank: bool = True) -> None:
        self.strict = strict
        self._is_logging_rank = is_logging_rank
        self._said: set[Hashable] = set()
        self._unraised: BaseException | None = None
        self.kept: list[str] = []
        """The first warnings and faults, which are stored with the run. It only grows."""
        self._start_up_notes: list[str] | None = []
        """What the start-up line has to say too, until it is said."""

    def add_to_start_up_line(self, note: str) -> None:
        """Have the logging rank say something in its start-up line, or by itself after that."""
        if self._is_logging_rank and self._is_new(note):
            notes = self._start_up_notes
            if notes is None:
                self.inform(note)
            else:
                notes.append(note)

    def take_start_up_notes(self) -> list[str]:
        notes, self._start_up_notes = self._start_up_notes, None
        return notes or []

    def inform(self, text: str) -> None:
        """Say something that is no fault, even if the program has not set up logging."""
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if logger.hasHandlers():
            logger.info("shardscope: %s", text)
        elif logger.isEnabledFor(logging.INFO):  # The handler of last resort drops this level.
            record = logging.makeLogRecord({"msg": printable_lines(f"shardscope: {text}")})
            logging.StreamHandler(sys.stderr).handle(record)

    def warn(self, text: str, key: Hashable = None) -> None:
        """Warn, unless the same text or ``key`` has been warned of before."""
        if self._is_new(key or text):
            logger.warning("shardscope: %s", text)
            self._keep(text)

    def warn_for_run(self, text: str, key: Hashable = None) -> None:
        """Warn of something that all ranks would, on the logging rank alone."""
        if self._is_logging_rank:
            self.warn(text, key)

    def has_said(self, key: Hashable) -> bool:
        return key in self._said

    def fault(self, what: str, error: BaseException) -> None:
        """Log a failure with its traceback. In strict mode, keep it for :meth:`raise_fault`."""
        if self.strict:
            self._unraised = self._unraised or error
        elif self._is_new((what, type(error).__name__)):
            logger.error("shardscope: %s; training goes on", what, exc_info=error)
            self._keep(f"{what} ({type(error).__name__}); its traceback is in the job's log")

    def keep_from_rank(self, rank: int, text: str) -> None:
        """Keep a warning that another rank has logged."""
        if text not in self.kept and self._is_new(("from another rank", text)):
            self._keep(f"on rank {rank}: {text}")

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Turn whatever the block raises into a :meth:`fault`."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.fault(what, error)

    def raise_fault(self) -> None:
        """Raise, on the caller's thread, the first fault that strict mode has kept."""
        error, self._unraised = self._unraised, None
        if error is not None:
            raise error

    def log_unraised(self) -> None:
        """Log the fault that strict mode has kept. At exit there is no caller to raise it in."""
        if self._unraised is not None:
            logger.error("shardscope: the monitor failed", exc_info=self._unraised)

    def _keep(self, text: str) -> None:
        if len(self.kept) < MAX_KEPT:
            self.kept.append(text[:_MAX_KEPT_LENGTH])

    def _is_new(self, key: Hashable) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks in a message: ``rank 3``, or ``ranks 0-3, 8``."""
    return name_numbers("rank", ranks)


def on_ranks(ranks: Sequence[int]) -> str:
    """Words for where an alert's cause lies, short enough for its headline."""
    if not ranks:  # Rules that lag far behind training cannot tell.
        return "on ranks that could no longer be asked"
    return "on " + name_numbers("rank", ranks, max_parts=3)


def name_numbers(noun: str, numbers: Iterable[int], max_parts: int = 12) -> str:
    """Name numbered things in a message, with runs as ranges: ``experts 0-3, 8``."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = []
    for run in runs:
        if len(run) > 2:
            parts.append(f"{run[0]}-{run[-1]}")
        else:
            parts.append(", ".join(map(str, run)))
    if len(parts) > max_parts:
        parts[max_parts:] = [f"... ({len(ordered)} in all)"]
    return (f"{noun} " if len(ordered) == 1 else f"{noun}s ") + ", ".join(parts)


def name_some(names: Sequence[str]) -> str:
    """Shorten a list of names: ``a, b and 3 more``."""
    text = ", ".join(names[:2])
    if len(names) > 2:
        text += f" and {len(names) - 2:,} more"
    return text


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
