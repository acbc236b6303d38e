"""``log_to=``: hand each stored step to a process that sends it to W&B or MLflow.

That process is ``shardscope.loggers``. It gets the messages below over a socket, and replies with a
line of JSON: the text of an error, or ``DONE`` for a :class:`Flush`.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Final, NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.patterns import Globs
from shardscope.core.report import Alert, Report, ReportContents, contents_of
from shardscope.core.table import Floats, Mask
from shardscope.sinks import trainer_runs
from shardscope.sinks.base import End, RunIdentity, Sink
from shardscope.sinks.charts import Charts
from shardscope.sinks.thinning import Thinning

# A step has at most 1,000 keys, since W&B advises at most 100,000 values a minute.
_KEYS_OF_TENSORS = 900
_KEYS_OF_MODEL = 90
"""For scalars and totals. The few that are left are for the step, the alerts and the picture."""
_PATIENCE = 60.0
"""The seconds that a flush or the end waits for the logger. One that is failing waits less."""
_PATIENCE_IF_FAILING = 5.0
DONE: Final = ""


class Start(NamedTuple):
    logger: str
    run: RunIdentity
    first_step: int
    trainer_run: Mapping[str, str]


class LoggedStep(NamedTuple):
    step: int
    wall_time: float
    keys: list[str] | None
    """None if they are the previous step's."""
    values: Floats
    present: Mask
    alerts: list[Alert]


class Flush(NamedTuple):
    pass


class Finish(NamedTuple):
    has_failed: bool


class KeyBudget:
    """Chooses the tags that a logger gets: the charts', as far as there is room."""

    def __init__(self, chosen: Globs | None, stats: int, messages: Messages) -> None:
        self._is_users_choice = chosen is not None
        self._charts = Charts(chosen, limit=_KEYS_OF_TENSORS // max(stats, 1))
        self._messages = messages
        self._of_tensors: set[str] = set()
        self._of_model: set[str] = set()

    def select(self, contents: ReportContents) -> Mask:
        """Say which of a step's tags are sent. A tag keeps its room while it is charted."""
        tags = contents.tags
        is_charted = self._charts.select(tags, contents.values.scalars, contents.settings)
        is_sent = np.append(is_charted, True)[tags.row_of]
        places = np.flatnonzero(is_sent).tolist()
        charted = tags.names(is_sent)
        self._of_tensors.intersection_update(charted)  # New settings may have freed some room.
        for place, tag in zip(places, charted, strict=True):
            row = tags.row_of[place]
            is_of_model = row < 0 or tags.rows[row].kind == kinds.SCALAR
            keys = self._of_model if is_of_model else self._of_tensors
            if len(keys) < (_KEYS_OF_MODEL if is_of_model else _KEYS_OF_TENSORS):
                keys.add(tag)
            is_sent[place] = tag in keys
            if tag not in keys and (is_of_model or self._is_users_choice):
                self._messages.warn(
                    f"log_to sends at most {_KEYS_OF_TENSORS} keys of tensors and {_KEYS_OF_MODEL}"
                    f" scalars, and leaves out {tag} and those after it; narrow charts= or stats=."
                    " TensorBoard has them all",
                    key="too many keys",
                )
        return np.asarray(is_sent)


class LoggerOptions(NamedTuple):
    charts: Globs | None
    stats: tuple[str, ...]
    store_every: int
    trainer_run: Mapping[str, str]
    """Where the trainer's own run is, if any rank had one in ``watch``."""


class LoggerSink(Sink):
    holds_reports = True
    may_hang = True
    is_branch = True

    def __init__(
        self, logger: str, run: RunIdentity, options: LoggerOptions, messages: Messages
    ) -> None:
        self.name = f"log_to={logger!r}"
        self.patience = _PATIENCE + 1
        self._logger = logger
        self._run = run
        self._options = options
        self._messages = messages
        self._thinning = Thinning(options.store_every)
        self._budget = KeyBudget(options.charts, len(options.stats), messages)
        self._version = (-1, -1)
        """The ``ReportContents.version`` that the keys were chosen for."""
        self._is_sent: Mask = np.zeros(0, bool)
        self._has_started = False
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        """The connection to the process, from the first step until either side gives up."""
        self._replies = b""
        self._unanswered_flushes = 0
        self._has_failed = False

    def write(self, report: Report) -> None:
        if not self._has_started:
            self._has_started = True
            self._start_process(report.step)
        for kept in self._thinning.select(report):
            self._send_step(kept)
        self.wait()

    def wait(self) -> None:
        self._read_replies(0.0)

    def flush(self, is_failing: bool) -> None:
        for report in self._thinning.keep_surroundings() if is_failing else ():
            self._send_step(report)
        if not (is_failing or self._unanswered_flushes):  # A logger that is stuck costs one wait.
            self._unanswered_flushes += 1
            self._send(Flush())
            deadline = time.monotonic() + _PATIENCE
            while self._unanswered_flushes and self._read_replies(deadline - time.monotonic()):
                pass

    def expect_end(self, end: End) -> None:
        self._has_failed = end.is_failing

    def close(self) -> None:
        if self._process is None:
            return
        self._send(Finish(self._has_failed))
        try:
            self._process.wait(_PATIENCE_IF_FAILING if self._has_failed else _PATIENCE)
        except subprocess.TimeoutExpired:
            self._messages.warn(
                f"{self.name} is behind, and process {self._process.pid} goes on sending for up to"
                " half an hour"
            )
        is_crash = self._process.returncode not in (None, 0)
        self._read_replies(0.0, expects_end=not is_crash)
        self._disconnect()

    def _start_process(self, first_step: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "shardscope.loggers", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._socket = ours
        # A trainer may have started its run since watch().
        trainer_run = self._options.trainer_run or trainer_runs.find(self._logger)
        self._send(Start(self._logger, self._run, first_step, trainer_run))

    def _send_step(self, report: Report) -> None:
        contents, keys = contents_of(report), None
        if contents.version != self._version:
            self._version = contents.version
            self._is_sent = self._budget.select(contents)
            keys = contents.tags.names(self._is_sent)
        values, present = contents.tags.values(contents.values.scalars)
        values, present = values[self._is_sent], present[self._is_sent]
        alerts = [alert.with_plain_types() for alert in report.alerts]
        self._send(LoggedStep(report.step, contents.wall_time, keys, values, present, alerts))

    def _send(self, message: Start | LoggedStep | Flush | Finish) -> None:
        if self._socket is None:
            return
        try:
            self._socket.settimeout(_PATIENCE)
            self._socket.sendall(pickle.dumps(message))
        except OSError:
            self._read_replies(0.0)  # The process may have said why it has ended.
            self._warn("it does not take any more steps")
            self._disconnect()

    def _read_replies(self, timeout: float, expects_end: bool = False) -> bool:
        """Read what the process has said, waiting for it so long. Returns whether there was any."""
        if self._socket is None:
            return False
        data = b""
        try:
            self._socket.settimeout(max(timeout, 0.0))
            with contextlib.suppress(ConnectionError):
                data = self._socket.recv(1 << 16)
        except (TimeoutError, BlockingIOError):
            return False
        *lines, self._replies = (self._replies + data).split(b"\n")
        for text in map(json.loads, lines):
            if text == DONE:
                self._unanswered_flushes -= 1
            else:
                self._warn(text)
        if not data:
            self._disconnect()
            if not expects_end:
                self._warn("its process has ended")
        return bool(data)

    def _warn(self, cause: str) -> None:
        cause = re.sub(r"://\S*@", "://", cause)  # A store's address may have a password in it.
        self._messages.warn(
            f"{self.name} has failed, and lacks some steps or all ({cause}); training goes on, and"
            " TensorBoard has every step",
            key=self.name,
        )

    def _disconnect(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None
