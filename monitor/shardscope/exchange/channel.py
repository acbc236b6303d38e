"""Collectives along one axis of the grid, through a tree of small gloo groups.

One gloo group of N ranks would give each of them N sockets, and read N³ bytes from the job's store.
In the tree, members are numbered from the root, which is 0. A subtree is a range of numbers, and
the first is its root. So neighbouring ranks, which share a host, mostly talk to each other.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shardscope.core.waiting import Backoff, wait_until
from shardscope.exchange import private
from shardscope.exchange.interfaces import Interface

Array = TypeVar("Array", bound=npt.NDArray[Any])

CHILDREN = 4
"""The most children of a member. It is then in two groups of 5, with a socket for each other member
and one to listen on: 10 for a channel, and 40 for a rank whose two channels are formed anew."""
MAX_FLAT = 8
"""The largest channel in which all members are children of the root."""
_COLLECTIVE_BACKOFF = Backoff(shortest=0.0001, share=0.25, longest=0.02)
_LENGTH = struct.Struct("<Q")


class ExchangeError(Exception):
    """The ranks can no longer exchange anything. The message gives the cause."""


class Connection(NamedTuple):
    """What all of a rank's groups have in common."""

    interface: Interface
    timeout: float
    keep_waiting: Callable[[float], None]
    """A callback that gets the seconds waited at each poll, and raises to give up."""


class Family(NamedTuple):
    """A parent and its children. They form one gloo group, in which the parent is first."""

    parent: int
    subtrees: list[range]
    """The subtree of each child, the largest first."""

    @property
    def members(self) -> list[int]:
        return [self.parent, *(subtree.start for subtree in self.subtrees)]


def families_of(member: int, size: int) -> tuple[Family | None, Family | None]:
    """The family in which a member is a child, and the one in which it is the parent."""
    children = size - 1 if size <= MAX_FLAT else CHILDREN
    above = None
    family = _family(range(size), children)
    while family.parent != member:
        above = family
        [subtree] = [subtree for subtree in family.subtrees if member in subtree]
        family = _family(subtree, children)
    return above, family if family.subtrees else None


def _family(subtree: range, most_children: int) -> Family:
    descendants = len(subtree) - 1
    children = min(most_children, descendants)
    starts = [subtree.start + 1]
    for child in range(children):
        size, larger = divmod(descendants, children)
        starts.append(starts[-1] + size + (child < larger))
    return Family(subtree.start, [range(*ends) for ends in itertools.pairwise(starts)])


class Channel:
    """One member's end of a tree. All members make the same calls, with arrays of one size."""

    def __init__(
        self, store: dist.Store | None, index: int, size: int, root: int, connection: Connection
    ) -> None:
        self.index = index
        self.size = size
        self.root = root
        self.collectives = 0
        """How many collectives this member has taken part in."""
        member = (index - root) % size
        self._family_above, self._family_below = families_of(member, size)

        def connect(family: Family | None) -> GlooGroup | None:
            if family is None:
                return None
            assert store is not None
            family_keys = dist.PrefixStore(str(family.parent), store)
            members = family.members
            return GlooGroup(family_keys, members.index(member), len(members), connection)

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
        """The root's array, on all members."""
        self.collectives += self.size > 1
        for group in (self._above, self._below):
            if group is not None:
                array = group.broadcast(array)
        return array

    def broadcast_bytes(self, data: bytes) -> bytes:
        """The root's message, on all members."""
        length = int(self.broadcast(np.array([len(data)]))[0])
        if not length:
            return b""
        return self.broadcast(np.frombuffer(data[:length].ljust(length), np.uint8)).tobytes()

    def gather(self, array: Array) -> Array | None:
        """Stack all members' arrays on the root. The others get None."""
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
        """List all members' messages on the root. The others get None."""
        messages = self._collect(data, lambda messages: messages)
        if messages is None:
            return None
        first = -self.root % self.size
        return messages[first:] + messages[:first]

    def gather_distinct(self, data: bytes) -> list[bytes] | None:
        """List each different message once, on the root. Repeats go no further than to a parent."""
        return self._collect(data, _distinct)

    def merge_bytes(self, data: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        """Give all members one message, which ``merge`` makes of the different, non-empty ones.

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
        """Reduce along the tree until the root's family has the result."""
        self.collectives += self.size > 1
        for group in (self._below, self._above):
            if group is not None:
                array = group.all_reduce(array, operation)
        return array

    def _all_reduce(self, array: Array, operation: Any) -> Array:
        array = self._reduce_upwards(array, operation)
        if self._above is None or self._family_above is None:
            return array
        if self._family_above.parent != 0:  # The root's family has the result already.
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
                messages += split_messages(of_child)
        messages = condense(messages)
        if self._above is None:
            return messages
        self._above.gather_bytes(join_messages(messages))
        return None


def _distinct(messages: list[bytes]) -> list[bytes]:
    return list(dict.fromkeys(messages))


def _padded(stack: Any, length: int) -> Any:
    if len(stack) == length:
        return stack
    padding = np.zeros((length - len(stack), *stack.shape[1:]), stack.dtype)
    return np.concatenate([stack, padding])


def join_messages(messages: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(message)) + message for message in messages)


def split_messages(data: bytes) -> list[bytes]:
    messages = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        messages.append(data[start:end])
    return messages


class GlooGroup:
    """Collectives on numpy arrays, over the gloo group of one family. Its root is member 0."""

    def __init__(self, store: dist.Store, index: int, size: int, connection: Connection) -> None:
        self._index = index
        self._size = size
        self._connection = connection
        self._in_flight: tuple[object, ...] | None = None
        interface = connection.interface
        self._group = private.gloo_group(
            store, index, size, connection.timeout, interface.name, interface.address
        )

    def all_reduce(self, array: Array, operation: Any) -> Array:
        tensor = _tensor(array)
        self._wait(self._group.allreduce([tensor], operation), tensor)
        return tensor.numpy()  # type: ignore[return-value]

    def broadcast(self, array: Array) -> Array:
        tensor = _tensor(array)
        self._wait(self._group.broadcast([tensor], private.broadcast_options(0)), tensor)
        return tensor.numpy()  # type: ignore[return-value]

    def gather(self, array: Array) -> Array | None:
        """Stack all members' arrays on the root. The others get None."""
        tensor = _tensor(array)
        if self._index != 0:
            self._wait(self._group.gather([], [tensor], private.gather_options(0)), tensor)
            return None
        stack = tensor.new_empty((self._size, *tensor.shape))
        self._wait(self._group.gather([list(stack)], [tensor], private.gather_options(0)), tensor)
        return stack.numpy()  # type: ignore[return-value]

    def gather_bytes(self, data: bytes) -> list[bytes] | None:
        """List all members' messages, of any lengths, on the root."""
        lengths = np.zeros(self._size, np.int64)
        lengths[self._index] = len(data)
        lengths = self.all_reduce(lengths, dist.ReduceOp.SUM)
        stack = self.gather(np.frombuffer(data.ljust(int(lengths.max()) + 1), np.uint8))
        if stack is None:
            return None
        return [line[:length].tobytes() for line, length in zip(stack, lengths, strict=True)]

    def close(self) -> None:
        if self._in_flight is not None:
            # Destroying a group with work in flight blocks until its timeout, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, self._in_flight)))
        self._group = self._in_flight = None

    def _wait(self, work: Any, tensor: torch.Tensor) -> None:
        """Poll a collective: a thread that is blocked in ``wait()`` aborts Python at exit."""
        self._in_flight = (work, tensor)
        start = time.monotonic()

        def is_completed() -> bool:
            if work.is_completed():
                return True
            self._connection.keep_waiting(time.monotonic() - start)
            return False

        wait_until(is_completed, math.inf, _COLLECTIVE_BACKOFF)  # gloo has its own timeout.
        self._in_flight = None
        try:
            work.wait()
        except RuntimeError as error:
            cause = "the connection to another rank was lost, so it has probably died"
            if time.monotonic() - start > 0.9 * self._connection.timeout:
                cause = "a rank did not answer within the timeout"
            raise ExchangeError(cause) from error


def _tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """A copy in torch's own memory, which gloo's threads can free without the GIL."""
    return torch.tensor(array, device="cpu").contiguous()
