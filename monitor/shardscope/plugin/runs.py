"""The runs under TensorBoard's logdir.

The tab reads their files itself. TensorBoard's loaders keep a random sample of each tag's
steps, which loses exactly the one-step spikes that the tab exists to show.
"""

from __future__ import annotations

import collections
import contextlib
import posixpath
import re

from shardscope.storage import search
from shardscope.storage.files import Folder
from shardscope.storage.format import RunError
from shardscope.storage.reader import Store

_KEPT = 8


class Runs:
    def __init__(self, logdir: str, logdir_spec: str) -> None:
        self._roots = [("", logdir)] if logdir and not logdir_spec else _parse_spec(logdir_spec)
        self._folders: dict[str, Folder] = {}
        self._stores: collections.OrderedDict[str, Store] = collections.OrderedDict()

    def names(self) -> list[str]:
        """By TensorBoard's names. The run that shardscope started last comes first."""
        folders, started = {}, {}
        for prefix, location in self._roots:
            with contextlib.suppress(OSError):
                root = Folder(location)
                for path, files in search.event_folders(root):
                    name = posixpath.join(prefix, path)
                    own = [file for file in files if file.endswith(".shardscope")]
                    is_replica = posixpath.basename(path).startswith("replica_")
                    folders[name] = root if path == "." else root.child(path)
                    started[name] = (bool(own), not is_replica, max(own or [""]))
        self._folders = folders
        return sorted(folders, key=started.__getitem__, reverse=True)

    def get(self, name: str, *, refresh: bool = False) -> Store:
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
        return store


def _parse_spec(spec: str) -> list[tuple[str, str]]:
    """``--logdir_spec name:path,name:path``, where the names are optional."""
    roots = []
    for item in filter(None, spec.split(",")):
        named = re.fullmatch(r"([^:/]+):(?!//)(.+)", item)
        roots.append((named[1], named[2]) if named else ("", item))
    return roots
