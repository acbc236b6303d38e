"""What a rank tells the others about a row, once, and again only if it changes."""

from __future__ import annotations

import json
import sys
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.placement import Placement, PlacementHint, Source, strongest

Key = tuple[str, str, int, int]
"""Kind, name, stage and call."""


class RowSpec(NamedTuple):
    kind: str
    name: str
    stage: int
    call: int = 0
    """Where the module was called from, if it is called from several places."""
    order: int = 0
    """Where its tensor comes in the stage's forward pass, or among the stage's weights."""
    dtype: str = ""
    unsplit: bool = False
    """Its shape shows that it is no shard."""
    binned: bool = False
    claim: PlacementHint | None = None
    data_placement: str = ""
    reason: str = ""
    """Why it last could not be measured."""
    role: str = ""
    """One of the constants below, if it needs special treatment."""

    @property
    def key(self) -> Key:
        return self.kind, self.name, self.stage, self.call

    @property
    def parent_key(self) -> Key | None:
        parent = kinds.parent(self.kind)
        return None if parent is None else (parent, self.name, self.stage, self.call)

    def updated(self, news: RowSpec) -> RowSpec:
        """This spec, with what another rank says, or this one says later."""
        return self._replace(
            dtype=self.dtype or news.dtype,
            claim=strongest(self.claim, news.claim),
            data_placement=news.data_placement,
            reason=news.reason or self.reason,
        )


class Positions:
    """A dict from keys to positions, which keeps no tuple for each of tens of thousands of rows."""

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self._by_name: dict[tuple[str, int, int], dict[str, int]] = {}
        self._count = 0
        for key in keys:
            self.add(key)

    def add(self, key: Key) -> bool:
        """Give the key the next position, and say whether it was new."""
        kind, name, stage, call = key
        names = self._by_name.setdefault((kind, stage, call), {})
        new = names.setdefault(name, self._count) == self._count
        self._count += new
        return new

    def get(self, key: Key) -> int | None:
        kind, name, stage, call = key
        return self._by_name.get((kind, stage, call), {}).get(name)

    def __getitem__(self, key: Key) -> int:
        kind, name, stage, call = key
        return self._by_name[kind, stage, call][name]

    def __len__(self) -> int:
        return self._count


ADDITIVE = "additive"
"""Merges with the calls of other stages instead of replacing them, as an observed name does."""
PLACEHOLDER = "placeholder"
"""An ``nn.Identity``, which may only stand in for a module of another stage."""
CONSTANT = "constant"
"""Without a gradient, so perhaps the same on all context-parallel ranks."""
TIED = "tied"
"""Known to be a copy of an earlier stage's weight of the same name."""


def encode(specs: Iterable[RowSpec]) -> bytes:
    listed = list(specs)
    return zlib.compress(json.dumps(listed).encode(), 1) if listed else b""


def decode(data: bytes) -> list[RowSpec]:
    specs = []
    for fields in json.loads(zlib.decompress(data)) if data else ():
        spec = RowSpec._make(sys.intern(f) if isinstance(f, str) else f for f in fields)
        claim = spec.claim and PlacementHint(Placement(spec.claim[0]), Source(spec.claim[1]))
        specs.append(spec._replace(claim=claim))
    return specs
