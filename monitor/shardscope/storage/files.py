"""A run's folder, on a local disk or at an fsspec URL."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import uuid
from typing import Any, BinaryIO


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.label = os.fspath(location)
        """As the user would type it."""
        self._fs: Any = None
        if "://" in self.label:
            try:
                import fsspec

                self._fs, self._path = fsspec.core.url_to_fs(self.label)
            except (ImportError, ValueError) as error:
                raise OSError(f"cannot open {self.label!r}: {error}") from error
        else:
            self.label = os.path.expanduser(self.label)
            self._path = os.path.abspath(self.label)  # The script may change its directory.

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
                folder.append(probe, b"probe")
            finally:
                folder.remove(probe)
        except Exception as error:  # Remote file systems raise their own kinds.
            raise OSError(
                f"logdir={logdir!r} cannot be written ({error}); choose another"
            ) from error
        return folder

    @property
    def location(self) -> str:
        """Unlike the label, it does not depend on the working directory."""
        return self.label if self.is_remote else self._path

    @property
    def is_remote(self) -> bool:
        return self._fs is not None

    def child(self, name: str) -> Folder:
        return Folder(f"{self.label.rstrip('/')}/{name}" if self._fs else self._join(name))

    def create(self) -> None:
        (self._fs or os).makedirs(self._path, exist_ok=True)

    def exists(self) -> bool:
        return bool((self._fs or os.path).isdir(self._path))

    def sizes(self) -> dict[str, int]:
        """The size of each file, by name."""
        if self._fs is None:
            with os.scandir(self._path) as entries:
                return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
        self._fs.invalidate_cache(self._path)
        listing = self._fs.ls(self._path, detail=True)
        return {e["name"].rpartition("/")[2]: e["size"] for e in listing if e["type"] == "file"}

    def descendants(self) -> list[str]:
        """The relative paths of this folder, as ``.``, and of all within it that have files."""
        walk = self._fs.walk(self._path) if self._fs else os.walk(self._path, followlinks=True)
        return sorted(os.path.relpath(path, self._path) for path, _, files in walk if files)

    def has(self, name: str) -> bool:
        return bool((self._fs or os.path).isfile(self._join(name)))

    def open(self, name: str) -> BinaryIO:
        if self._fs is None:
            return open(self._join(name), "rb", buffering=0)
        return self._fs.open(self._join(name), "rb")  # type: ignore[no-any-return]

    def append(self, name: str, data: bytes) -> None:
        """Opens and closes the file, which is what makes a remote one visible."""
        mode = "ab" if self._fs is None or self.has(name) else "wb"
        with (self._fs.open if self._fs else open)(self._join(name), mode) as file:
            file.write(data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._fs.rm if self._fs else os.remove)(self._join(name))

    def _join(self, name: str) -> str:
        return f"{self._path}/{name}" if self._fs else os.path.join(self._path, name)
