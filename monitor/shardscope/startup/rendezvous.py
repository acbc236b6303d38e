"""Agree on things through torch's key-value store, before there is any group to trust.

Ranks that disagree on their arrangement cannot form groups, yet each must get a clear error. A rank
sends and reads the same few keys however many ranks there are, and the leader works in batches.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from shardscope.core import records
from shardscope.core.layout import UnsupportedLayout
from shardscope.core.messages import logger, name_ranks
from shardscope.exchange.keys import Keys

P = TypeVar("P")
R = TypeVar("R")
_ReplyTo = Callable[[dict[int, str]], dict[int, str]]
"""A function from every rank's encoded proposal to every rank's encoded reply."""

_GRACE = 10.0
"""Seconds that a rank whose ``watch`` must fail anyway waits, so that all fail alike."""
_PATIENCE = 30.0
"""Seconds after which a rank says whom it is waiting for. It then waits on, until the timeout."""
_ADVICE = "call it on every rank, or pass group=ProcessGroup(ranks=...) with the ranks that do"
_ERRORS = (TimeoutError, ConnectionError, UnsupportedLayout, ValueError, OSError)
"""The errors that ``watch`` documents. Any other reaches the ranks as a ``RuntimeError``."""


class _Failure(NamedTuple):
    """An exception on its way to the other ranks."""

    error_class: str
    text: str

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        for error_class in _ERRORS:
            if isinstance(error, error_class):
                return cls(error_class.__name__, str(error))
        return cls("RuntimeError", f"{type(error).__name__}: {error}")

    def as_error(self) -> Exception:
        classes = {error_class.__name__: error_class for error_class in _ERRORS}
        return classes.get(self.error_class, RuntimeError)(self.text)


class _Envelope(NamedTuple):
    """What a rank posts in a round, or what the leader replies."""

    body: str = ""
    failure: _Failure | None = None
    readers: int = 0
    """How many ranks are there to read a failure that the leader replies."""


_EMPTY = _Envelope()


class Rendezvous:
    """Rounds in which every member proposes something, and the lowest, the leader, replies."""

    def __init__(self, rank: int, members: Sequence[int], timeout: float) -> None:
        self.rank = rank
        self.members = members
        self.is_leader = rank == members[0]
        self._timeout = timeout
        self._round = 0
        self._lobby: Keys | None = None
        """The keys of all monitors that these members have ever had. None for a single member."""
        self._keys: Keys | None = None
        """This monitor's keys, once the first round has found their prefix."""
        self._unposted: dict[str, bytes] = {}
        """The shared values that the next envelopes refer to, by digest."""
        if len(members) > 1:
            prefix = f"shardscope/{_digest(records.pack_ranks(members).encode())}"
            self._lobby = Keys.of_default_store().under(prefix)

    @property
    def store(self) -> dist.Store | None:
        """This monitor's own part of the store. None if there is only one member."""
        return None if self._keys is None else self._keys.store

    def negotiate(
        self,
        propose: Callable[[], P],
        decide: Callable[[dict[int, P]], Mapping[int, R]],
        proposal_type: type[P],
        reply_type: type[R],
    ) -> R:
        """Run a round and return this rank's reply. If any rank raises, all ranks raise.

        The leader calls ``decide`` with every rank's proposal. A proposal's ``Shared`` fields and
        a whole reply may be large: each is stored once, however many ranks have it.
        """
        if self._lobby is None:
            return decide({self.rank: propose()})[self.rank]

        def encode_proposal() -> str:
            return records.encode(propose(), proposal_type, self._put_shared).decode()

        def reply_to(bodies: dict[int, str]) -> dict[int, str]:
            messages = map(str.encode, bodies.values())
            proposals = records.decode_all(messages, proposal_type, self._get_shared)
            replies = decide(dict(zip(bodies, proposals, strict=True)))
            digests: dict[int, str] = {}  # Most ranks' replies are the very same object.
            for reply in replies.values():
                if id(reply) not in digests:
                    digests[id(reply)] = self._put_shared(records.encode(reply, reply_type))
            return {rank: digests[id(reply)] for rank, reply in replies.items()}

        digest = self._run_round(encode_proposal, reply_to)
        return records.decode(self._get_shared(digest), reply_type)

    def confirm(self, action: Callable[[], None]) -> None:
        """Run a round that has nothing to say but whether ``action`` raised. If so, all raise."""

        def act() -> str:
            action()
            return ""

        if self._lobby is None:
            action()
        else:
            self._run_round(act, lambda bodies: bodies)

    def finish(self) -> None:
        """End the last round. A short job could destroy the store before all have read a reply."""
        if self._keys is not None:
            self._leave_together(self._keys, len(self.members))

    def _round_keys(self) -> Keys:
        assert self._keys is not None
        return self._keys.under(str(self._round))

    def _run_round(self, propose: Callable[[], str], reply_to: _ReplyTo) -> str:
        """Post this rank's proposal, reply to all if it is the leader, and read its reply."""
        assert self._lobby is not None
        self._round += 1
        is_first_round = self._round == 1
        local_error = None
        timeout = self._timeout
        try:
            proposal = _Envelope(propose())
        except Exception as error:
            local_error = error
            proposal = _Envelope(failure=_Failure.of(error))
            timeout = min(timeout, _GRACE)

        prefix = uuid.uuid4().hex
        if self._keys is None:
            found = prefix if self.is_leader else self._ask_for_prefix(self._lobby, timeout + 1)
            if found is None:
                raise local_error or self._absence(self.members[:1])
            self._keys = self._lobby.under(found)
        keys = self._round_keys()

        self._post(keys, {f"proposal/{self.rank}": proposal})
        if proposal != _EMPTY:
            keys.store.set("not all empty", "")
        # A rank that has left the first round may call watch again while the others still wait.
        is_repeat = is_first_round and keys.store.add(f"calls/{self.rank}", 1) > 1
        if not is_repeat and _count_in(keys, "proposed", len(self.members)) and is_first_round:
            _notify_leader(self._lobby)

        if self.is_leader:
            if is_first_round:
                is_complete = functools.partial(keys.store.check, ["all proposed"])
                _hand_out_prefix(self._lobby, prefix, is_complete, min(timeout, _PATIENCE))
                if timeout > _PATIENCE and not is_complete():
                    self._warn_of_absence(self._absent(keys))
                    _hand_out_prefix(self._lobby, prefix, is_complete, timeout - _PATIENCE)
            else:
                keys.wait_for("all proposed", timeout)
            local_error = self._reply_to_all(keys, reply_to) or local_error

        text = keys.wait_for(f"reply/{self.rank}", timeout + 1)
        if text is None:
            raise local_error or self._absence(self.members[:1])
        reply = records.decode(text, _Envelope)
        if reply.failure is not None:
            self._leave_together(keys, reply.readers)
            raise reply.failure.as_error() from local_error
        return reply.body

    def _reply_to_all(self, keys: Keys, reply_to: _ReplyTo) -> Exception | None:
        """Post every rank's reply. Returns the error that ``reply_to`` raised, if it did."""
        absent = self._absent(keys)
        present = sorted(set(self.members).difference(absent))
        proposals = dict.fromkeys(present, _EMPTY)
        if keys.store.check(["not all empty"]):
            texts = keys.get_many([f"proposal/{rank}" for rank in present])
            proposals = dict(zip(present, records.decode_all(texts, _Envelope), strict=True))

        cause = None
        failure = _first_failure(proposals)
        if failure is None and absent:
            failure = _Failure.of(self._absence(absent))
        elif failure is not None and absent and self._round > 1:  # A death cuts others off.
            silence = f"but {name_ranks(absent)} did not answer at all, and may have died"
            failure = failure._replace(text=f"{failure.text}; {silence}")
        if failure is None:
            try:
                bodies = reply_to({rank: proposal.body for rank, proposal in proposals.items()})
                replies = {rank: _Envelope(body) for rank, body in bodies.items()}
            except Exception as error:
                cause = error
                failure = _Failure.of(error)
        if failure is not None:
            replies = dict.fromkeys(self.members, _Envelope("", failure, len(present)))
        self._post(keys, {f"reply/{rank}": replies[rank] for rank in self.members})
        return cause

    def _absent(self, keys: Keys) -> list[int]:
        """The members that have posted no proposal in this round."""
        if keys.store.add("proposed", 0) >= len(self.members):
            return []
        return [rank for rank in self.members if not keys.store.check([f"proposal/{rank}"])]

    def _ask_for_prefix(self, lobby: Keys, timeout: float) -> str | None:
        """Get the monitor's prefix from the leader. None if that does not reply in time."""
        key = f"reply/{_notify_leader(lobby)}"
        prefix = lobby.wait_for(key, min(timeout, _PATIENCE))
        if prefix is None and timeout > _PATIENCE:
            self._warn_of_absence(self.members[:1])
            prefix = lobby.wait_for(key, timeout - _PATIENCE)
        return None if prefix is None else prefix.decode()

    def _warn_of_absence(self, ranks: Sequence[int]) -> None:
        if ranks:
            logger.warning(
                f"shardscope: rank {self.rank} has waited {_PATIENCE:g} s for {name_ranks(ranks)}"
                f" to call watch(), and waits up to timeout={self._timeout:g} s; {_ADVICE}"
            )

    def _put_shared(self, data: bytes) -> str:
        digest = _digest(data)
        self._unposted[digest] = data
        return digest

    def _get_shared(self, digest: str) -> bytes:
        return self._round_keys().get_large(digest)

    def _post(self, keys: Keys, envelopes: Mapping[str, _Envelope]) -> None:
        """Store the shared values, unless another rank does, and then the envelopes."""
        while self._unposted:
            digest, data = self._unposted.popitem()
            if keys.store.add(f"senders/{digest}", 1) == 1:
                keys.set_large(digest, data)
        encode = functools.cache(lambda envelope: records.encode(envelope, _Envelope).decode())
        keys.set_many({key: encode(envelope) for key, envelope in envelopes.items()})

    def _leave_together(self, keys: Keys, readers: int) -> None:
        """Keep the leader, which often hosts the store, until all have read their reply."""
        with contextlib.suppress(RuntimeError):
            _count_in(keys, "read", readers)
            if self.is_leader:
                keys.wait_for("all read", _GRACE)

    def _absence(self, ranks: Sequence[int]) -> TimeoutError:
        return TimeoutError(
            f"{name_ranks(ranks)} did not join watch() within timeout={self._timeout:g} s;"
            f" {_ADVICE}"
        )


def _count_in(keys: Keys, counter: str, total: int) -> bool:
    """Count this rank, and return whether it is the last. That one sets ``all <counter>``."""
    is_last = bool(keys.store.add(counter, 1) == total)
    if is_last:
        keys.store.set(f"all {counter}", "")
    return is_last


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _first_failure(proposals: Mapping[int, _Envelope]) -> _Failure | None:
    """The first failure among the proposals. It names its ranks, unless all ranks have it."""
    failures = [proposal.failure for proposal in proposals.values() if proposal.failure]
    if not failures:
        return None
    first = failures[0]
    ranks = [rank for rank, proposal in proposals.items() if proposal.failure == first]
    if len(ranks) == len(proposals):
        return first
    return first._replace(text=f"on {name_ranks(ranks)}: {first.text}")


# Finding a fresh prefix. The store can outlive a job: torchrun keeps it across restarts, with every
# key in it. So no key is trusted merely because it exists. Each member takes a ticket from a
# counter, and the leader replies to the tickets taken. A reply can then only come from a live one.


def _notify_leader(lobby: Keys) -> int:
    """Take the next ticket, and set the key that the leader waits for. Returns the ticket."""
    ticket = int(lobby.store.add("tickets", 1))
    lobby.store.set(f"wake/{ticket}", "")
    return ticket


def _hand_out_prefix(lobby: Keys, prefix: str, is_done: Callable[[], bool], timeout: float) -> None:
    """Reply to tickets until ``is_done``. The rank that makes it true must notify the leader."""
    deadline = time.monotonic() + timeout
    replied = int(lobby.store.add("replied", 0))
    # The leader takes a ticket too: an earlier one may have deleted the latest key as it gave up.
    taken = _notify_leader(lobby)
    while True:
        lobby.set_many({f"reply/{ticket}": prefix for ticket in range(replied + 1, taken + 1)})
        replied = taken
        remaining = max(deadline - time.monotonic(), 0)
        if is_done() or lobby.wait_for(f"wake/{taken + 1}", remaining) is None:
            break
        taken = int(lobby.store.add("tickets", 0))
    lobby.store.set("replied", str(replied))
