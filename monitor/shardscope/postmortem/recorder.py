"""Keep a record of the step that a job stops in.

The first rank to stop asks the others for their notes, which a thread answers even on a rank that
is blocked. The logging rank collects them, stores them and logs the verdict. If it is dead,
another rank does. If the store is dead too, each rank stores its own note, for readers to merge.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardscope.core.grid import RankView
from shardscope.core.messages import Messages, logger
from shardscope.core.waiting import wait_until
from shardscope.postmortem import sigterm
from shardscope.postmortem.board import NoteBoard
from shardscope.postmortem.last_steps import LastSteps
from shardscope.postmortem.notes_file import NotesFile
from shardscope.postmortem.verdict import (
    CLOSED,
    EXITED,
    TERMINATED,
    RankNote,
    UnfinishedStep,
    conclude,
    is_crash,
)
from shardscope.runtime.worker import Worker
from shardscope.sinks.base import End
from shardscope.sinks.notify import Webhook

# All in seconds. Only a rank that is dead makes the others wait for long.
_SETTLE = 0.1  # A rank that is asked gets so long to reach where it blocks, or to fail too.
_COLLECTOR_WAIT = 0.5
_SILENCE = 1.0  # Collecting ends so long after the latest note.
_COLLECTING = 2.0  # And it never takes longer than this.

_ORDINARY = (CLOSED, EXITED)
"""The endings that need be no failure: a loop often leaves a microbatch over."""


class Sources(NamedTuple):
    """How the rest of the monitor is asked. Any thread may call these."""

    last_steps: Callable[[], LastSteps | None]
    """Reads this rank's steps, or gives None once the monitor has been collected."""
    merge_finished_steps: Callable[[float], None]
    """Waits until the finished steps are merged, for at most so many seconds without progress."""
    write_merged_steps: Callable[[float, bool], None]
    """Waits likewise until they are written. Its second argument is whether the job is failing."""
    expect_end: Callable[[End], None]
    """Tells the sinks of the last step, without blocking."""


class _Ending(NamedTuple):
    how: str
    wall_time: float
    steps: LastSteps | None
    """The steps as they were at the ending, unless they are still to be read."""


class Postmortem:
    """Leaves this rank's note when it stops or is asked, and may collect the others'.

    All of its work is done on its own thread, so that a rank can stop waiting for it.
    """

    def __init__(
        self,
        view: RankView,
        board: NoteBoard | None,
        file: NotesFile,
        webhook: Webhook | None,
        messages: Messages,
        *,
        raises_alerts: bool,
    ) -> None:
        """A job of one rank has no ``board``."""
        self._sources = Sources(
            lambda: None, lambda timeout: None, lambda *_: None, lambda end: None
        )
        self._rank = view.rank
        self._grid = view.grid
        self._is_logging_rank = view.rank == view.grid.logging_rank
        self._board = board
        self._file = file
        self._webhook = webhook
        self._messages = messages
        self._raises_alerts = raises_alerts
        self._users = {"the hooks", "the gatherer"}
        self._ending: _Ending | None = None
        self._has_ended = threading.Event()
        self._note: RankNote | None = None
        """The note that this rank has left."""
        self._steps_with_inputs: LastSteps | None = None
        """The steps that the note is about, if this rank has kept their inputs."""
        self.worker: Worker[Callable[[], object]] = Worker("the last step", self._run, self._finish)

    def start(self, sources: Sources) -> None:
        """Begin to listen, now that the parts which the postmortem asks exist."""
        self._sources = sources
        sigterm.subscribe(self._on_sigterm)
        if self._board is not None:
            self._board.listen(lambda: self._later(self._leave_note))

    def on_close(self, how: str, steps: LastSteps) -> None:
        """Note that the hooks are being removed, without blocking."""
        self._end(_Ending(how, time.time(), steps))
        is_failing = how not in _ORDINARY
        self._sources.expect_end(End(steps.number - 1, steps.due_steps, is_failing))
        if steps.has_begun or steps.intervals or how not in _ORDINARY:
            self._later(self._leave_note)

    def after_close(self) -> None:
        self._stop_once_unused("the hooks")

    def after_gathering(self) -> None:
        """Note that the gatherer has ended. Until then, a closed rank is asked about its steps."""
        self._stop_once_unused("the gatherer")

    def _stop_once_unused(self, user: str) -> None:
        self._users.discard(user)
        if not self._users:
            self.worker.close()

    def release_signal(self) -> None:
        """Give SIGTERM back. That leaves no trace only on the main thread."""
        sigterm.unsubscribe(self._on_sigterm)

    def _on_sigterm(self) -> threading.Event:
        is_done = threading.Event()
        if self._ending is None:
            self._end(_Ending(TERMINATED, time.time(), None))
            self._later(self._leave_note)
        # An upload takes longer than the note has waited for it.
        self._later(lambda: self._sources.write_merged_steps(sigterm.MAX_DELAY, True))
        if not self._later(is_done.set):
            self.worker.join(sigterm.MAX_DELAY, time.monotonic() + sigterm.MAX_DELAY)
            is_done.set()
        return is_done

    def _end(self, ending: _Ending) -> None:
        if self._ending is None:
            self._ending = ending
        self._has_ended.set()

    def _later(self, job: Callable[[], object]) -> bool:
        return self.worker.offer(job, 0)

    def _run(self, job: Callable[[], object]) -> None:
        with self._messages.guard("the unfinished step could not be recorded"):
            job()

    def _finish(self) -> None:
        if self._board is not None:
            self._run(functools.partial(self._leave_in_order, self._board))
            self._board.close(_SILENCE)
        self._board = self._ending = self._steps_with_inputs = None
        self.release_signal()

    def _leave_in_order(self, board: NoteBoard) -> None:
        """Leave a note at an ordinary end too, so that a rank that fails later need not wait."""
        if self._note is not None or self._ending is None:
            return
        note = self._take_note()
        if _has_lost_nan(note):  # Another rank has left before its last steps were gathered.
            self._leave_note()
        elif board.is_listening:
            with contextlib.suppress(RuntimeError):
                board.post(note)
            if self._is_logging_rank:
                board.release_all()

    # Leaving a note.

    def _leave_note(self) -> None:
        if self._note is not None:
            self._add_to_note()
            return
        if self._board is not None:
            with contextlib.suppress(RuntimeError):
                if not self._board.is_too_late():
                    self._leave_on_board(self._board)
                    return
        self._leave_in_folder(self._note or self._settled_note())

    def _add_to_note(self) -> None:
        """Leave a second note if the rank was asked early, and has run into a NaN since."""
        assert self._note is not None
        if self._ending is not None and not (self._note.ending or _has_lost_nan(self._note)):
            note = self._take_note()
            if any(not (found.has_arrived or found.is_gathered) for found in note.findings):
                self._leave_in_folder(note)

    def _leave_on_board(self, board: NoteBoard) -> None:
        board.ask_all()
        if not self._is_logging_rank:
            # The note comes only after this. A collector that hosts the store could otherwise have
            # all notes, and be gone, before this rank has seen that there is one.
            wait_until(board.has_collector, _COLLECTOR_WAIT)
        is_first_collector = board.become_collector()
        board.post(self._settled_note())
        if is_first_collector or self._is_logging_rank:
            self._wait_for_notes(board.count)
            board.stop_collecting()
            notes = board.read()
            verdict = conclude(notes, self._grid)
            if verdict is not None:
                self._store(lambda: self._file.write_notes(notes, self._grid))
            if verdict is not None and is_first_collector:
                self._announce(verdict, notes)
            self._store_inputs(notes)
        elif self._steps_with_inputs is not None:
            self._store_inputs(self._collected_notes(board))

    def _collected_notes(self, board: NoteBoard) -> Sequence[RankNote]:
        """Wait for the collector. If it has gone with the store, the notes are in the folder."""
        try:
            wait_until(board.is_too_late, _COLLECTING)
            return board.read()
        except RuntimeError:
            return self._file.read_notes()

    def _store_inputs(self, notes: Sequence[RankNote]) -> None:
        """Store the inputs of the verdict's microbatch, if this is the rank that has them."""
        steps, self._steps_with_inputs = self._steps_with_inputs, None
        verdict = None if steps is None else conclude(notes, self._grid)
        if steps is None or verdict is None or verdict.alert is None:
            return
        alert = verdict.alert
        if alert.inputs_file and self._grid.first_stage_of(alert.ranks[0]) == self._rank:
            data = steps.inputs_of(alert)
            self._store(lambda: self._file.write_inputs(data))

    def _leave_in_folder(self, note: RankNote) -> None:
        """Store the note in a file. Only the rank that the verdict rests on announces that."""
        self._note = note
        is_alone = self._grid.size == 1
        if not (note.has_begun or _has_lost_nan(note)):
            return
        if is_alone and conclude([note], self._grid) is None:
            return
        notes = [note]
        is_stored = self._store(lambda: self._file.write_notes(notes, self._grid))
        needs_verdict = _has_lost_nan(note) or self._steps_with_inputs is not None
        if is_stored and needs_verdict and not is_alone:
            self._wait_for_notes(lambda: len({other.rank for other in self._file.read_notes()}))
            notes = self._file.read_notes()
        verdict = conclude(notes, self._grid)
        if verdict is not None and (is_alone or self._is_speaker(verdict, notes)):
            self._announce(verdict, notes)
        self._store_inputs(notes)

    def _is_speaker(self, verdict: UnfinishedStep, notes: Sequence[RankNote]) -> bool:
        if verdict.alert is None:
            return False
        finders = []
        for note in notes:
            if any(finding.step == verdict.step for finding in note.findings):
                finders.append(note.rank)
        return self._rank == min(verdict.alert.ranks or finders)

    def _settled_note(self) -> RankNote:
        self._has_ended.wait(_SETTLE)
        self._sources.merge_finished_steps(_SETTLE)
        is_failing = self._ending is None or self._ending.how not in _ORDINARY
        self._sources.write_merged_steps(_SETTLE, is_failing)
        self._note = self._take_note()
        return self._note

    def _take_note(self) -> RankNote:
        steps = None
        if self._ending is None or self._ending.steps is None:
            steps = self._sources.last_steps()
        how, wall_time, final_steps = self._ending or _Ending("", time.time(), None)
        steps = final_steps or steps
        if steps is None:
            return RankNote(self._rank, how, wall_time, 0, False, False, ())
        if steps.place is not None:
            self._grid = steps.place.view.grid
        note = steps.note(self._rank, how, wall_time, finds_nonfinite=self._raises_alerts)
        if not steps.keeps_inputs:
            return note
        self._steps_with_inputs = steps if steps.view.pipeline_rank == 0 else None
        return dataclasses.replace(note, inputs_file=self._file.inputs_file)

    def _wait_for_notes(self, count_notes: Callable[[], int]) -> None:
        """Wait until every rank has left a note, or no more are coming."""
        count, counted_at = 0, time.monotonic()

        def is_over() -> bool:
            nonlocal count, counted_at
            before, count = count, count_notes()
            if count > before:
                counted_at = time.monotonic()
            return count >= self._grid.size or time.monotonic() - counted_at > _SILENCE

        wait_until(is_over, _COLLECTING)

    # The verdict.

    def _announce(self, verdict: UnfinishedStep, notes: Sequence[RankNote]) -> None:
        alert = verdict.alert
        if alert is not None:
            self._store(lambda: self._file.write_alert(alert))
            logger.warning("shardscope: %s", alert)
        elif any(note.ending not in ("", *_ORDINARY) for note in notes):
            self._messages.inform(verdict.message)
        # An interrupt or a preemption without a NaN is no news to anyone.
        is_news = alert is not None or any(is_crash(note.ending) for note in notes)
        if self._webhook is not None and is_news:
            self._webhook.post(str(alert or verdict.message), verdict.step, alert)

    def _store(self, write: Callable[[], None]) -> bool:
        """Write, and return whether that worked: a rank on another host may have no such folder."""
        try:
            write()
        except Exception as error:  # Remote file systems raise their own kinds.
            self._messages.warn_for_run(f"cannot write to {self._file.logdir} ({error})", "write")
            return False
        return True


def _has_lost_nan(note: RankNote) -> bool:
    """Whether a note has a non-finite value that no rule has seen."""
    return any(not finding.is_gathered for finding in note.findings)
