"""Read steps from the logging rank's socket, and pass them to a logger's client."""

from __future__ import annotations

import contextlib
import importlib
import json
import pickle
import queue
import signal
import socket
import threading
import time
from typing import Any, Protocol

from shardscope.core.report import Alert
from shardscope.loggers import picture
from shardscope.sinks.loggers import DONE, Finish, Flush, LoggedStep, Start
from shardscope.storage.format import RunError
from shardscope.storage.names import watch_id_of
from shardscope.storage.reader import Store

_MAX_WAITING = 20_000
"""The most steps that wait for a slow client, at 8 kB each. Beyond that, the job drops steps."""
_FIRST_PICTURE, _PICTURE_PAUSE = 60.0, 600.0
_MAX_OUTLIVING = 1800
"""The seconds that this process goes on sending once the job has finished or died."""


class Client(Protocol):
    """One run in a logger. The constructor takes a :class:`Start` and the run's id."""

    def log(self, step: int, wall_time: float, values: dict[str, float], image: Any) -> None:
        """Log a step's values, and the picture unless that is None."""

    def alert(self, alerts: list[Alert]) -> None:
        """Log the alerts of the step that comes next."""

    def finish(self, image: Any, has_failed: bool) -> None: ...


def main(descriptor: int) -> None:
    # Launchers signal the whole process group, and the job's last steps are still to be sent.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    inbox: queue.Queue[Any] = queue.Queue(_MAX_WAITING)
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()
    start = inbox.get()
    if isinstance(start, Start):
        _Relay(start, connection).run(inbox)


def _receive(connection: socket.socket, inbox: queue.Queue[Any]) -> None:
    """Read messages as they come, so that the job need not wait for the client."""
    message: object = None
    with connection.makefile("rb") as stream:
        while not isinstance(message, Finish):
            try:
                message = pickle.load(stream)  # Only the process that started this one can write.
            except (EOFError, OSError, pickle.UnpicklingError):
                message = Finish(has_failed=True)
            inbox.put(message)
    signal.alarm(_MAX_OUTLIVING)


class _Relay:
    def __init__(self, start: Start, connection: socket.socket) -> None:
        self._start = start
        self._connection = connection
        self._store = Store(start.run.logdir)
        self._keys: list[str] = []
        self._next_picture = time.monotonic() + _FIRST_PICTURE
        self._has_reported_error = False

    def run(self, inbox: queue.Queue[Any]) -> None:
        try:
            module = importlib.import_module(f"shardscope.loggers.{self._start.logger}")
            client: Client = module.Client(self._start, self._run_id())
        except Exception as error:
            self._report(error)
            return
        message = None
        while not isinstance(message, Finish):
            message = inbox.get()
            try:
                self._handle(client, message)
            except Exception as error:
                self._report(error)

    def _handle(self, client: Client, message: LoggedStep | Flush | Finish) -> None:
        if isinstance(message, Flush):
            self._reply(DONE)
        elif isinstance(message, Finish):
            client.finish(self._draw(), message.has_failed)
        else:
            self._keys = message.keys or self._keys
            pairs = zip(self._keys, message.values.tolist(), message.present, strict=True)
            values = {key: value for key, value, is_present in pairs if is_present}
            if message.alerts:
                values["alerts/count"] = len(message.alerts)
                client.alert(message.alerts)
            image = self._draw() if time.monotonic() >= self._next_picture else None
            client.log(message.step, message.wall_time, values, image)

    def _run_id(self) -> str:
        """The id of the first launch that this one resumes, so that all of them share one run."""
        store = self._store
        with contextlib.suppress(OSError, RunError):
            store.refresh()
            for number in store.attempts_with_checkpoint(self._start.first_step - 1):
                for stretch in store.showing(number).stretches:
                    watch_id = watch_id_of(stretch.attempt.key)
                    if watch_id.isalnum():  # An attempt of the first format has a file's name.
                        return watch_id
        return self._start.run.watch_id

    def _draw(self) -> Any:
        self._next_picture = time.monotonic() + _PICTURE_PAUSE
        try:
            self._store.refresh()
            return picture.draw(self._store)
        except Exception as error:  # The step's values still have to go.
            self._report(error)
            return None

    def _report(self, error: Exception) -> None:
        if not self._has_reported_error:
            self._has_reported_error = True
            self._reply(f"{type(error).__name__}: {error}"[:500])

    def _reply(self, text: str) -> None:
        with contextlib.suppress(OSError):  # The job may be gone.
            self._connection.sendall(json.dumps(text).encode() + b"\n")
