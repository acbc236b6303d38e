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
        self._own: list[str] = []
        self._stores: collections.OrderedDict[str, Store] = collections.OrderedDict()

    def names(self) -> list[str]:
        """By TensorBoard's names. The run that shardscope started last comes first."""
        folders, ranking = {}, {}
        for prefix, location in self._roots:
            with contextlib.suppress(OSError):
                root = Folder(location)
                for path, files in search.event_folders(root):
                    name = posixpath.join(prefix, path)
                    own = [file.original for file in map(names.own_file, files) if file]
                    is_replica = names.is_replica_folder(posixpath.basename(path))
                    folders[name] = root if path == "." else root.child(path)
                    ranking[name] = (bool(own), not is_replica, max(own, default=""))
        in_order = sorted(folders, key=ranking.__getitem__, reverse=True)
        self._folders = folders
        self._own = [name for name in in_order if ranking[name][0]]
        return in_order

    def own_names(self) -> list[str]:
        """Of those that :meth:`names` last found, the ones with files of shardscope."""
        return self._own

    def get(self, name: str, attempt: int | None = None, *, refresh: bool = False) -> Store:
        """Only a listed name is opened, so a request cannot reach outside the logdir."""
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

    def find_attempt(self, name: str, attempt_id: str) -> Store | None:
        """None if there is no such run, or it has no such attempt."""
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
