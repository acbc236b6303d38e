"""Collectives along one axis of the grid, through a tree of small gloo groups.

One gloo group of N ranks would give each of them N sockets, and read N³ bytes from the job's store.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch.distributed as dist

from shardscope.exchange import tree
from shardscope.exchange.gloo import Array, Connection, GlooGroup

_LENGTH = struct.Struct("<Q")


class Channel:
    """All members must make the same calls, with arrays of the same size."""

    def __init__(
        self, store: dist.Store | None, index: int, size: int, root: int, connection: Connection
    ) -> None:
        self.index = index
        self.size = size
        self.root = root
        self.collectives = 0
        """How many this member has taken part in."""
        member = (index - root) % size
        self._family_above, self._family_below = tree.families_of(member, size)

        def connect(family: tree.Family | None) -> GlooGroup | None:
            if family is None:
                return None
            assert store is not None
            own_keys = dist.PrefixStore(str(family.parent), store)
            members = family.members
            return GlooGroup(own_keys, members.index(member), len(members), connection)

        self._above = connect(self._family_above)
        self._below = connect(self._family_below)

    def maximum(self, array: Array) -> Array:
        """The element-wise maximum, on all members. gloo gets it wrong if there is a NaN."""
        return self._all_reduce(array, dist.ReduceOp.MAX)

    def total(self, array: Array) -> Array:
        return self._all_reduce(array, dist.ReduceOp.SUM)

    def total_at_root(self, array: Array) -> Array:
        """The sum, on the root. What the others get means nothing."""
        return self._reduce_upwards(array, dist.ReduceOp.SUM)

    def broadcast(self, array: Array) -> Array:
        """The root's array."""
        self.collectives += self.size > 1
        for group in (self._above, self._below):
            if group is not None:
                array = group.broadcast(array)
        return array

    def broadcast_bytes(self, data: bytes) -> bytes:
        """The root's message."""
        length = int(self.broadcast(np.array([len(data)]))[0])
        if not length:
            return b""
        return self.broadcast(np.frombuffer(data[:length].ljust(length), np.uint8)).tobytes()

    def gather(self, array: Array) -> Array | None:
        """On the root, all members' arrays, stacked."""
        self.collectives += self.size > 1
        stack: Any = array[None]
        if self._below is not None and self._family_below is not None:
            subtrees = self._family_below.subtrees
            received = self._below.gather(_padded(stack, len(subtrees[0])))
            assert received is not None
            parts = [stack]
            for of_child, subtree in zip(received[1:], subtrees, strict=True):
                parts.append(of_child[: len(subtree)])
            stack = np.concatenate(parts)
        if self._above is not None and self._family_above is not None:
            self._above.gather(_padded(stack, len(self._family_above.subtrees[0])))
            return None
        return np.roll(stack, self.root, axis=0) if self.root else stack  # type: ignore[no-any-return]

    def gather_bytes(self, data: bytes) -> list[bytes] | None:
        """On the root, all members' messages."""
        messages = self._collect(data, lambda messages: messages)
        if messages is None:
            return None
        first = -self.root % self.size
        return messages[first:] + messages[:first]

    def gather_distinct(self, data: bytes) -> list[bytes] | None:
        """On the root, each different message once. Repeats go no further than to a parent."""
        return self._collect(data, _distinct)

    def merge_bytes(self, data: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        """On all members, one message that ``merge`` has made of all different, non-empty ones.

        Each parent merges its subtree's, in order, so nobody gets more than a few.
        """

        def condense(messages: list[bytes]) -> list[bytes]:
            distinct = [message for message in _distinct(messages) if message]
            return distinct if len(distinct) < 2 else [merge(distinct)]

        return self.broadcast_bytes(b"".join(self._collect(data, condense) or []))

    def close(self) -> None:
        for group in (self._above, self._below):
            if group is not None:
                group.close()

    def _reduce_upwards(self, array: Array, operation: Any) -> Array:
        """After this, the root's family has the result."""
        self.collectives += self.size > 1
        for group in (self._below, self._above):
            if group is not None:
                array = group.all_reduce(array, operation)
        return array

    def _all_reduce(self, array: Array, operation: Any) -> Array:
        array = self._reduce_upwards(array, operation)
        if self._above is None or self._family_above is None:
            return array
        if self._family_above.parent != 0:
            array = self._above.broadcast(array)
        if self._below is not None:
            array = self._below.broadcast(array)
        return array

    def _collect(
        self, data: bytes, condense: Callable[[list[bytes]], list[bytes]]
    ) -> list[bytes] | None:
        self.collectives += self.size > 1
        messages = [data]
        if self._below is not None:
            for of_child in self._below.gather_bytes(b"") or []:
                messages += _split(of_child)
        messages = condense(messages)
        if self._above is None:
            return messages
        self._above.gather_bytes(_joined(messages))
        return None


def _distinct(messages: list[bytes]) -> list[bytes]:
    return list(dict.fromkeys(messages))


def _padded(stack: Any, length: int) -> Any:
    if len(stack) == length:
        return stack
    padding = np.zeros((length - len(stack), *stack.shape[1:]), stack.dtype)
    return np.concatenate([stack, padding])


def _joined(messages: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(message)) + message for message in messages)


def _split(data: bytes) -> list[bytes]:
    messages = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        messages.append(data[start:end])
    return messages
