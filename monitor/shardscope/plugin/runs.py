"""The runs under TensorBoard's logdir.

The tab reads their files itself. TensorBoard's loaders keep a random sample of each tag's
steps, which loses exactly the one-step spikes that the tab exists to show.
"""

from __future__ import annotations

import collections
import contextlib
import posixpath
import re

from shardscope.storage import names, search
from shardscope.storage.files import Folder
from shardscope.storage.format import RunError
from shardscope.storage.reader import Store

_KEPT = 8


class Runs:
    def __init__(self, logdir: str, logdir_spec: str) -> None:
        self._roots = [("", logdir)] if logdir and not logdir_spec else _parse_spec(logdir_spec)
        self._folders: dict[str, Folder] = {}
        self._ours: list[str] = []
        self._by_launch: dict[str, str] = {}
        """The run that each ``watch`` has written to, by its id."""
        self._stores: collections.OrderedDict[str, Store] = collections.OrderedDict()

    def names(self) -> list[str]:
        """Find the runs, by TensorBoard's names. The one that shardscope started last is first."""
        folders, ranking = {}, {}
        for prefix, location in self._roots:
            with contextlib.suppress(OSError):
                root = Folder(location)
                for path, files in search.event_folders(root):
                    name = posixpath.join(prefix, path)
                    ours = [file for file in map(names.event_file, files) if file]
                    originals = [file.original for file in ours]
                    is_replica = names.is_replica_folder(posixpath.basename(path))
                    for file in () if is_replica else ours:
                        self._by_launch[file.watch_id] = name
                    folders[name] = root if path == "." else root.child(path)
                    ranking[name] = (bool(originals), not is_replica, max(originals, default=""))
        in_order = sorted(folders, key=ranking.__getitem__, reverse=True)
        self._folders = folders
        self._ours = [name for name in in_order if ranking[name][0]]
        return in_order

    def our_names(self) -> list[str]:
        """The runs with files of shardscope, among those that :meth:`names` last found."""
        return self._ours

    def get(self, name: str, attempt: int | None = None, *, refresh: bool = False) -> Store:
        """Open a run. Only a listed name is opened, so no request reaches outside the logdir."""
        if name not in self._folders and name not in self.names():
            raise RunError(f"there is no run {name!r} any more")
        store = self._stores.pop(name, None)
        if store is not None and refresh:
            store.refresh()
        if store is None or not len(store.steps):
            store = Store.open(self._folders[name].label, verify=True)
        self._stores[name] = store
        while len(self._stores) > _KEPT:
            self._stores.popitem(last=False)
        if attempt is None or attempt == store.attempt:
            return store
        if attempt not in store.attempts:
            count = len(store.attempts)
            raise RunError(f"{name} has no attempt {attempt}; its attempts are 1 to {count}")
        return store.showing(attempt)

    def find_launch(self, watch_id: str, step: int) -> tuple[str, int | None] | None:
        """The run that a ``watch`` has written to, and its attempt that got to a step, unless that
        is the one shown by default. None if there is no such run.
        """
        self.names()
        name = self._by_launch.get(watch_id)
        if name is None or name not in self._folders:
            return None
        store = self.get(name, refresh=True)
        numbers = []
        for attempt, key in zip(store.attempts.values(), store.attempt_ids, strict=True):
            if names.watch_id_of(key) == watch_id and (attempt.first_step or 0) <= step:
                numbers.append(attempt.number)
        # After a rollback, one launch has several attempts with this step.
        with_alert = [n for n in numbers if any(a.step == step for a in store.showing(n).alerts)]
        number = next(iter(with_alert or numbers), None)
        return name, None if number == store.attempt else number

    def find_attempt(self, name: str, attempt_id: str) -> Store | None:
        """Open an attempt by its id. Returns None if there is no such run or attempt."""
        name = posixpath.normpath(name)
        if name in self._folders:
            with contextlib.suppress(OSError, RunError):
                ids = self.get(name, refresh=True).attempt_ids
                if attempt_id in ids:
                    return self.get(name, ids.index(attempt_id) + 1)
        return None


def _parse_spec(spec: str) -> list[tuple[str, str]]:
    """``--logdir_spec name:path,name:path``, where the names are optional."""
    roots = []
    for item in filter(None, spec.split(",")):
        named = re.fullmatch(r"([^:/]+):(?!//)(.+)", item)
        roots.append((named[1], named[2]) if named else ("", item))
    return roots
