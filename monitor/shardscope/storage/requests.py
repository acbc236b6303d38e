"""The files by which ``shardscope configure`` asks a running job for new settings.

A request is one small JSON file, and the job's answer another. Both are only ever written whole, so
they work in a bucket too. Their names start with the id of one ``watch``, and no other reads them.
"""

from __future__ import annotations

import dataclasses
import json
import time
import uuid
from dataclasses import dataclass

from shardscope.core.records import from_record
from shardscope.core.settings import Request, Settings
from shardscope.storage import names
from shardscope.storage.files import Folder, Span
from shardscope.storage.format import PARSE_ERRORS

MAX_BYTES = 1 << 20
_REQUEST, _ANSWER = ".request.json", ".answer.json"


@dataclass(frozen=True)
class Answer:
    refusal: str = ""
    """Why the job has changed nothing."""
    settings: Settings | None = None
    """The job's settings, once it has taken the change. Until then the request is only accepted."""


class RequestFiles:
    """The requests to one job, each known by a name. Later requests' names sort after earlier."""

    def __init__(self, run: Folder, watch_id: str) -> None:
        self._folder = run.child(names.REQUESTS_FOLDER)
        self._prefix = f"{watch_id}."

    def names(self) -> list[str]:
        files = [name for name in self._folder.sizes() if name.startswith(self._prefix)]
        return sorted(name.removesuffix(_REQUEST) for name in files if name.endswith(_REQUEST))

    def write_request(self, request: Request) -> str:
        """Write a request, and return the name that it is given."""
        content = {key: getattr(request, key) for key in ("changes", "add_kinds", "drop_kinds")}
        data = json.dumps(content).encode()
        if len(data) > MAX_BYTES:
            raise ValueError(f"the request has over {MAX_BYTES:,} bytes; use fewer patterns")
        name = f"{self._prefix}{time.time_ns()}.{uuid.uuid4().hex[:8]}"
        self._folder.create()
        self._folder.write(name + _REQUEST, data)
        return name

    def read_request(self, name: str) -> Request:
        """Raises ``ValueError`` unless the file is a request. Its values are yet to be checked."""
        try:
            content = json.loads(self._read(name + _REQUEST))
            return from_record(Request, {**content, "name": name})
        except PARSE_ERRORS as error:
            raise ValueError(
                f"{name}{_REQUEST} is no request ({error}); make one with `shardscope configure`"
            ) from error

    def write_answer(self, name: str, answer: Answer) -> None:
        self._folder.write(name + _ANSWER, json.dumps(dataclasses.asdict(answer)).encode())

    def read_answer(self, name: str) -> Answer | None:
        data = self._read(name + _ANSWER)
        return from_record(Answer, json.loads(data)) if data else None

    def _read(self, name: str) -> bytes:
        if not self._folder.has(name):
            return b""
        return self._folder.read([Span(name, 0, MAX_BYTES)])[0]
