"""A run's folder, on a local disk or at an fsspec URL."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import re
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

_MAX_GAP = 128 << 10  # Bytes that an object store sends in less time than another request takes.
_MAX_REQUEST = 16 << 20
_COLLAPSED_URL = re.compile(r"^([a-z][a-z0-9+]+):/(?!/)")
"""What ``pathlib`` makes of a URL: ``Path("s3://bucket")`` is ``s3:/bucket``."""
_OBJECT_STORES = frozenset(["s3", "gs", "gcs", "abfs", "az"])


class Span(NamedTuple):
    """Some bytes of a file."""

    name: str
    offset: int
    length: int


class Listing(NamedTuple):
    sizes: dict[str, int]
    """The size of each file, by name."""
    folders: list[str]


class Folder:
    """A folder whose every failure is an ``OSError``. A file's name may lead into a subfolder."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.label = _COLLAPSED_URL.sub(_restore_slashes, os.fspath(location))
        """The location as the user would type it."""
        self._fs: Any = None
        if "://" not in self.label:
            self.label = os.path.expanduser(self.label)
            self._path = os.path.abspath(self.label)  # The script may change its directory.
            return
        try:
            import fsspec

            filesystem, self._path = fsspec.core.url_to_fs(self.label)
        except Exception as error:
            raise OSError(f"cannot open {self.label!r}: {error}") from error
        if not self.label.startswith(("file://", "local://")):
            self._fs = filesystem
            self._path = self._path.rstrip("/")  # gcsfs keeps a last slash, as a part of the name.

    @classmethod
    def for_writing(cls, logdir: str | None) -> Folder:
        """Create the folder, and raise ``OSError`` unless files can be written in it."""
        if logdir is None:
            stem = datetime.datetime.now().strftime("runs/%Y-%m-%d_%H-%M-%S")
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            logdir = next(name for name in names if not os.path.exists(name))
        try:
            folder = cls(logdir)
            folder.create()
            probe = f".shardscope-{uuid.uuid4().hex}"
            try:
                (folder.write if folder.is_remote else folder.append)(probe, b"probe")
            finally:
                folder.remove(probe)
        except (OSError, ValueError) as error:
            raise OSError(
                f"logdir={logdir!r} cannot be written ({error}); choose another"
            ) from error
        return folder

    @property
    def location(self) -> str:
        """The absolute path or the URL. Unlike the label, it survives a change of directory."""
        return self.label if self.is_remote else self._path

    @property
    def is_remote(self) -> bool:
        """A remote file is only ever written whole. To append, s3fs would copy all of it, and
        gcsfs would replace it.
        """
        return self._fs is not None

    def child(self, name: str) -> Folder:
        return Folder(f"{self.label.rstrip('/')}/{name}" if self._fs else self._join(name))

    def create(self, *, with_parents: bool = True) -> None:
        """Create the folder. An object store has none, and would create the bucket instead."""
        protocols = getattr(self._fs, "protocol", ())
        if _OBJECT_STORES.intersection([protocols] if isinstance(protocols, str) else protocols):
            return
        with self._access():
            if with_parents:
                (self._fs or os).makedirs(self._path, exist_ok=True)
            elif not (self.is_remote or self.exists()):
                os.mkdir(self._path)

    def exists(self) -> bool:
        if self._fs is None:
            return os.path.isdir(self._path)
        with self._access():
            self._fs.invalidate_cache()
            return bool(self._fs.isdir(self._path))

    def listing(self) -> Listing:
        """List the folder. A missing folder is empty, since a bucket cannot tell the two apart."""
        listing = Listing({}, [])
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._access():
            if self._fs is None:
                self._list_local(listing)
            else:
                self._list_remote(listing)
        return listing

    def sizes(self) -> dict[str, int]:
        return self.listing().sizes

    def has(self, name: str) -> bool:
        with self._access():
            return bool((self._fs or os.path).isfile(self._join(name)))

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """Read spans of files. A result is short where its file is, or empty if that is missing."""
        if self._fs is not None:
            with self._access():
                return self._read_remote(spans)
        results = []
        for name, of_file in itertools.groupby(spans, lambda span: span.name):
            file_spans = list(of_file)
            try:
                with open(self._join(name), "rb", buffering=0) as file:
                    for span in file_spans:
                        file.seek(span.offset)
                        results.append(file.read(span.length))
            except FileNotFoundError:
                results += [b""] * len(file_spans)
        return results

    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file. A reader sees all of it or nothing."""
        if self._fs is not None:
            with self._access():
                self._write_remote(self._join(name), data)
            return
        temporary = f".{uuid.uuid4().hex}.tmp"
        try:
            self.append(temporary, data)
            os.replace(self._join(temporary), self._join(name))
        finally:
            self.remove(temporary)

    def append(self, name: str, data: bytes) -> None:
        """Append to a file. A remote file is written whole again, so it has to be small."""
        if self._fs is None:
            with open(self._join(name), "ab") as file:
                file.write(data)
            return
        with contextlib.suppress(FileNotFoundError), self._access():
            data = self._fs.cat_file(self._join(name)) + data
        self.write(name, data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError), self._access():
            (self._fs.rm_file if self._fs else os.remove)(self._join(name))

    @contextlib.contextmanager
    def _access(self) -> Iterator[None]:
        if not threading.main_thread().is_alive() and getattr(self._fs, "async_impl", False):
            self._fs.loop.set_default_executor(_InlineExecutor())
        try:
            yield
        except OSError:
            raise
        except Exception as error:  # Remote file systems raise their own kinds.
            raise OSError(f"{type(error).__name__}: {error}") from error

    def _list_local(self, listing: Listing) -> None:
        with os.scandir(self._path) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # It has just gone, or is a link to itself.
                    if entry.is_file():
                        listing.sizes[entry.name] = entry.stat().st_size
                    elif entry.is_dir():
                        listing.folders.append(entry.name)

    def _list_remote(self, listing: Listing) -> None:
        self._fs.invalidate_cache()
        for entry in self._fs.ls(self._path, detail=True):
            path = entry["name"].rstrip("/")
            if path == self._path:  # The empty object that stands for the folder.
                continue
            if entry["type"] == "file":
                listing.sizes[path.rpartition("/")[2]] = int(entry["size"])
            else:
                listing.folders.append(path.rpartition("/")[2])

    def _read_remote(self, spans: Sequence[Span]) -> list[bytes]:
        """Spans that lie close together share a request, and all requests run at once."""
        requests: list[Span] = []
        request_of = []
        for span in spans:
            if requests and _can_join(requests[-1], span):
                last = requests[-1]
                requests[-1] = last._replace(length=span.offset + span.length - last.offset)
            else:
                requests.append(span)
            request_of.append(len(requests) - 1)
        if not requests:
            return []
        responses = self._fs.cat_ranges(
            [self._join(request.name) for request in requests],
            [request.offset for request in requests],
            [request.offset + request.length for request in requests],
            on_error="return",
        )
        results = []
        for span, number in zip(spans, request_of, strict=True):
            response = responses[number]
            if isinstance(response, FileNotFoundError):
                response = b""
            elif isinstance(response, BaseException):
                raise response
            start = span.offset - requests[number].offset
            results.append(response[start : start + span.length])
        return results

    def _write_remote(self, path: str, data: bytes) -> None:
        if not data.endswith(b"\r"):
            self._fs.pipe_file(path, data)
            return
        # gcsfs's pipe_file sends "\n" after the data, and a server may drop both as one line break.
        # Our files end in a checksum, so 1 in 256 has to go this way, which takes another request.
        with self._fs.open(path, "wb") as file:
            file.write(data)

    def _join(self, name: str) -> str:
        return f"{self._path}/{name}" if self._fs else os.path.join(self._path, name)


def _restore_slashes(match: re.Match[str]) -> str:
    return f"{match[1]}:///" if match[1] in ("file", "local") else f"{match[1]}://"


def _can_join(request: Span, span: Span) -> bool:
    gap = span.offset - (request.offset + request.length)
    return span.name == request.name and 0 <= gap <= _MAX_GAP and request.length < _MAX_REQUEST


class _InlineExecutor(futures.ThreadPoolExecutor):
    """Python stops its thread pools before ``atexit``, where the last steps may be uploaded. s3fs
    and gcsfs need one to look up their host.
    """

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
