"""Tell apart the calls of a module that is used in several places, such as one activation function.

Under tensor parallelism its output may be sharded in only some of them, so each place gets rows of
its own. A place is known by the module that returned just before, which all ranks agree on, and
which stays the same when layers are skipped.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from dataclasses import dataclass

from shardscope_hooks.clock import Clock

_MAX_REPEATS = 64  # Further calls with nothing in between share one place.
_BACKWARD = "(backward)"
"""The name that stands for what comes before the first module of a recomputation."""


@dataclass(slots=True)
class _Module:
    first_place: tuple[str, int]
    is_shared: bool = False
    last_microbatch: Hashable = None


class CallPlaces:
    def __init__(self) -> None:
        self._microbatch: Hashable = None
        self._previous = ""
        """The latest module to return, other than the one that is being repeated."""
        self._latest = ""
        self._repeats = 0
        self._modules: dict[Hashable, _Module] = {}

    def note_forward(self, clock: Clock) -> None:
        microbatch = (clock, clock.microbatch)
        if microbatch != self._microbatch:
            self._microbatch = microbatch
            self._restart("")

    def note_gradient(self) -> None:
        self._restart(_BACKWARD)

    def note_return(self, name: str) -> None:
        if name == self._latest:
            self._repeats = min(self._repeats + 1, _MAX_REPEATS)
        else:
            self._previous, self._latest, self._repeats = self._latest, name, 1

    def number(self, site: Hashable, name: str, is_recomputed: bool) -> int:
        """Number the place of a call that is under way: 0 unless the module has several."""
        place = (self._previous, self._repeats) if name == self._latest else (self._latest, 0)
        module = self._modules.get(site)
        if module is None:
            module = self._modules[site] = _Module(place)
        if not is_recomputed:
            module.is_shared |= module.last_microbatch == self._microbatch
            module.last_microbatch = self._microbatch
        if not module.is_shared or place == module.first_place:
            return 0
        return zlib.crc32(repr(place).encode())

    def _restart(self, latest: str) -> None:
        self._previous, self._latest, self._repeats = "", latest, 0
