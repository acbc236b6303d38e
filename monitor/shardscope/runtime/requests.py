"""The logging rank's thread that takes the requests of ``shardscope configure``."""

from __future__ import annotations

import time
import weakref

from shardscope.capture.configuration import Configuration
from shardscope.core.messages import Messages
from shardscope.options import Options
from shardscope.runtime.worker import Worker
from shardscope.storage.files import Folder
from shardscope.storage.requests import Answer, RequestFiles

_BUCKET_PAUSE = 10.0  # Seconds between two listings. A disk is listed once a second.


class RequestReader:
    """Checks each request at once, passes a good one on to the ranks, and answers in a file."""

    def __init__(
        self, folder: Folder, watch_id: str, configuration: Configuration, messages: Messages
    ) -> None:
        self._files = RequestFiles(folder, watch_id)
        self._pause = _BUCKET_PAUSE if folder.is_remote else 0.0
        self._next_look = time.monotonic() + self._pause
        self._configuration = weakref.ref(configuration)  # It would keep the session alive.
        self._messages = messages
        self._seen: set[str] = set()
        self._accepted: dict[str, Options] = {}
        """The options that each request leads to, until the job has taken them."""
        self._unwritten: dict[str, Answer] = {}
        self.worker: Worker[None] = Worker(
            "requests for settings", lambda _: None, lambda: None, idle=self._look
        )

    def _look(self) -> None:
        configuration = self._configuration()
        if configuration is None:
            return
        with self._messages.guard("a request for new settings could not be handled"):
            self._note_outcomes(configuration)
            try:
                if time.monotonic() >= self._next_look:
                    self._next_look = time.monotonic() + self._pause
                    for name in self._files.names():
                        if name not in self._seen:
                            self._take(name, configuration)
                for name in list(self._unwritten):
                    self._files.write_answer(name, self._unwritten[name])
                    del self._unwritten[name]
            except OSError:
                pass  # The writer warns of a folder that fails, and this tries again.

    def _take(self, name: str, configuration: Configuration) -> None:
        base = next(reversed(self._accepted.values()), configuration.latest)
        try:
            request = self._files.read_request(name)
            self._accepted[name] = configuration.checked(base, request.changes_to(base.settings))
        except (ValueError, TypeError) as error:
            self._unwritten[name] = Answer(refusal=str(error))
        else:
            configuration.request(request)
            self._unwritten[name] = Answer()
        self._seen.add(name)

    def _note_outcomes(self, configuration: Configuration) -> None:
        for name in list(self._accepted):
            outcome = configuration.outcomes.pop(name, None)
            if isinstance(outcome, str):
                self._unwritten[name] = Answer(refusal=outcome)
            elif outcome is not None:
                self._unwritten[name] = Answer(settings=outcome)
                step = outcome.first_step
                self._messages.inform(f"new settings hold from step {step} on, as requested")
            if outcome is not None:
                del self._accepted[name]
