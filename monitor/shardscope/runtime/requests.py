"""The logging rank's thread that takes the requests of ``shardscope configure``."""

from __future__ import annotations

import time
import weakref
from typing import Any

from shardscope.capture.configuration import Configuration, TakenRequest
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.exchange.settings import SettingsAgreement
from shardscope.options import Options
from shardscope.runtime.worker import Worker
from shardscope.storage.files import Folder
from shardscope.storage.requests import Answer, Request, RequestFiles

_BUCKET_PAUSE = 10.0  # Seconds between two listings. A disk is listed once a second.


class RequestReader:
    """Checks each request at once, passes a good one on to the ranks, and answers in a file."""

    def __init__(
        self,
        folder: Folder,
        watch_id: str,
        configuration: Configuration,
        agreement: SettingsAgreement,
        messages: Messages,
    ) -> None:
        self._files = RequestFiles(folder, watch_id)
        self._pause = _BUCKET_PAUSE if folder.is_remote else 0.0
        self._next_look = time.monotonic() + self._pause
        self._configuration = weakref.ref(configuration)  # It would keep the session alive.
        self._agreement = agreement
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
            self._note_taken(configuration.taken_request)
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
        candidates = [configuration.latest, *self._accepted.values()]
        base = max(candidates, key=lambda options: options.revision)
        try:
            changes = _changes_of(self._files.read_request(name), base)
            options = self._accepted[name] = configuration.checked(base, changes)
        except (ValueError, TypeError) as error:
            self._unwritten[name] = Answer(refusal=str(error))
        else:
            self._agreement.request(options.settings)
            self._unwritten[name] = Answer()
        self._seen.add(name)

    def _note_taken(self, taken: TakenRequest | None) -> None:
        """Answer the requests that the training thread has taken. Each includes those before it."""
        for name, options in list(self._accepted.items()):
            if taken is not None and options.revision <= taken.revision:
                del self._accepted[name]
                self._unwritten[name] = Answer(settings=taken.settings)
                step = taken.settings.first_step
                self._messages.inform(f"new settings hold from step {step} on, as requested")


def _changes_of(request: Request, base: Options) -> dict[str, Any]:
    changes = dict(request.changes)
    if request.add_kinds or request.drop_kinds:
        # Only the default kinds imply the experts' load, so any other list has to name it.
        current = [kind for kind in base.kinds if kind != kinds.ROUTER_BIAS]
        for kind in request.drop_kinds:
            if kind not in current:
                raise ValueError(f"{kind!r} is not measured; the kinds are {', '.join(current)}")
        kept = [kind for kind in current if kind not in request.drop_kinds]
        changes["kinds"] = [*kept, *request.add_kinds]
    return changes
