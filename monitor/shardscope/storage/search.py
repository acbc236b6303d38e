"""Find the runs within a folder."""

from __future__ import annotations

import collections
import contextlib
import os
import posixpath
from collections.abc import Iterator

from shardscope.storage import limits, names
from shardscope.storage.files import Folder

_OUR_FOLDERS = {names.INDEX_FOLDER, names.INPUTS_FOLDER, names.REQUESTS_FOLDER}


def event_folders(root: Folder) -> Iterator[tuple[str, list[str]]]:
    """Yield the relative path of each folder with event files (``.`` for the root), and their
    names.

    Links are followed last, and the inside of a folder is searched only once.
    """
    waiting = collections.deque([(".", root)])
    links: collections.deque[tuple[str, Folder]] = collections.deque()
    searched: set[str] = set()
    for _ in range(limits.MAX_FOLDERS):
        if not (waiting or links):
            return
        path, folder = (waiting or links).popleft()
        listing = None
        with contextlib.suppress(OSError):
            listing = folder.listing()
        if listing is None:
            continue
        files = [name for name in listing.sizes if "tfevents" in name]
        if files:
            yield path, files
        place = _real_location(folder)
        if place in searched or path.count("/") + 1 >= limits.MAX_FOLDER_DEPTH:
            continue
        searched.add(place)
        for name in sorted(set(listing.folders) - _OUR_FOLDERS):
            child = folder.child(name)
            entry = (posixpath.normpath(f"{path}/{name}"), child)
            if child.is_remote or not os.path.islink(child.location):
                waiting.append(entry)
            elif not (place + os.sep).startswith(os.path.join(_real_location(child), "")):
                links.append(entry)  # Unless it leads back to a folder around it.


def _real_location(folder: Folder) -> str:
    return folder.location if folder.is_remote else os.path.realpath(folder.location)
