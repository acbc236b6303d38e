"""Agree on things through torch's key-value store, before there is any group to trust.

Ranks that disagree on their arrangement cannot form groups, yet each must get a clear error.

The store can outlive a job: torchrun keeps it across restarts, with every key in it. So no key is
trusted merely because it exists. Each member announces a random ticket, the lowest member replies
to that very ticket with a fresh prefix, and everything else happens under the prefix.
"""

from __future__ import annotations

import builtins
import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from shardscope.core.messages import name_ranks
from shardscope.core.waiting import wait_until
from shardscope.exchange import private

_GRACE = 10.0
"""Seconds that a rank whose ``watch`` must fail anyway waits, so that all fail alike."""

Message = dict[str, Any]
"""Plain JSON. The values under ``"bulk"`` are stored once, however many ranks send them."""
Decide = Callable[[dict[int, Message]], Mapping[int, Message]]
"""From every rank's proposal to every rank's answer."""


class Rendezvous:
    """Rounds in which every member proposes something and the lowest one answers them all."""

    def __init__(self, rank: int, members: Sequence[int], timeout: float) -> None:
        self.rank = rank
        self.members = list(members)
        self.is_leader = rank == self.members[0]
        self._timeout = timeout
        self._round = 0
        self._bulk: dict[str, Any] = {}
        self._ticket = uuid.uuid4().hex
        self._lobby: Any = None
        """Where members find each other. It may hold the tickets of processes that have died."""
        self.store: Any = None
        """This monitor's own part of the store, once the first round has found it."""
        if len(members) > 1:
            prefix = f"shardscope/{_digest(json.dumps(self.members))}"
            self._lobby = dist.PrefixStore(prefix, private.own_store_connection())

    def negotiate(self, propose: Callable[[], Message], decide: Decide) -> Message:
        """Run a round and return this rank's answer. If any rank raises, all ranks raise."""
        if self._lobby is None:
            return decide({self.rank: propose()})[self.rank]
        self._round += 1
        own_error = None
        timeout = self._timeout
        try:
            proposal = propose()
        except Exception as error:
            own_error = error
            proposal = _describe(error)
            timeout = min(timeout, _GRACE)

        if self.store is None and not self._find_prefix(timeout + 1):
            raise own_error or self._absence(self.members[:1])
        self._post(f"proposal/{self.rank}", proposal)
        present: list[int] = []
        if self.is_leader:
            present = self._wait_for_proposals(timeout)
            own_error = self._answer(present, decide) or own_error
        if not wait_until(lambda: self._has(f"answer/{self.rank}"), timeout + 1):
            raise own_error or self._absence(self.members[:1])

        answer = self._read(f"answer/{self.rank}")
        if "error" in answer:
            self._leave_together(present)
            raise getattr(builtins, answer["error"])(answer["text"]) from own_error
        return answer

    def finish(self) -> None:
        """After the last round. A short job could destroy the store before all have read theirs."""
        if self._lobby is not None:
            self._leave_together(self.members if self.is_leader else [])

    def _find_prefix(self, timeout: float) -> bool:
        prefix = self._ticket
        if not self.is_leader:
            self._lobby.set(f"ticket/{self.rank}", self._ticket)
            reply = f"prefix/{self._ticket}"
            if not wait_until(lambda: self._lobby.check([reply]), timeout):
                return False
            prefix = self._lobby.get(reply).decode()
        self.store = dist.PrefixStore(prefix, self._lobby)
        return True

    def _wait_for_proposals(self, timeout: float) -> list[int]:
        """Return the ranks that have proposed. Until one has, keep replying to its ticket."""
        missing = set(self.members)

        def all_have_proposed() -> bool:
            for rank in sorted(missing):
                if self._has(f"proposal/{rank}"):
                    missing.remove(rank)
                elif self._round == 1 and self._lobby.check([f"ticket/{rank}"]):
                    ticket = self._lobby.get(f"ticket/{rank}").decode()
                    self._lobby.set(f"prefix/{ticket}", self._ticket)
            return not missing

        wait_until(all_have_proposed, timeout)
        return [rank for rank in self.members if rank not in missing]

    def _answer(self, present: list[int], decide: Decide) -> Exception | None:
        """Post every rank's answer. Returns the error that ``decide`` raised, if it did."""
        proposals = {rank: self._read(f"proposal/{rank}") for rank in present}
        absent = [rank for rank in self.members if rank not in proposals]
        cause = None
        failure = _first_failure(proposals)
        if failure is None and absent:
            failure = _describe(self._absence(absent))
        if failure is None:
            try:
                answers = decide(proposals)
            except Exception as error:
                cause = error
                failure = _describe(error)
        for rank in self.members:
            self._post(f"answer/{rank}", failure or answers[rank])
        return cause

    def _leave_together(self, present: list[int]) -> None:
        """The lowest rank often hosts the store, so it stays until all have read their answer."""
        with contextlib.suppress(RuntimeError):
            self._post(f"read/{self.rank}", {})
            wait_until(lambda: all(self._has(f"read/{rank}") for rank in present), _GRACE)

    def _absence(self, ranks: list[int]) -> TimeoutError:
        return TimeoutError(
            f"{name_ranks(ranks)} did not join watch() within timeout={self._timeout:g} s; call it"
            " on every rank, or pass group=ProcessGroup(ranks=...) with the ranks that do"
        )

    def _has(self, key: str) -> bool:
        return bool(self.store.check([f"{self._round}/{key}"]))

    def _post(self, key: str, message: Message) -> None:
        if "bulk" in message:
            text = json.dumps(message["bulk"])
            digest = _digest(text)
            is_first_sender = self.store.add(f"{self._round}/senders/{digest}", 1) == 1
            if is_first_sender:
                self.store.set(f"{self._round}/{digest}", text)
            message = {**message, "bulk": digest}
        self.store.set(f"{self._round}/{key}", json.dumps(message))

    def _read(self, key: str) -> Message:
        message: Message = json.loads(self.store.get(f"{self._round}/{key}"))
        if "bulk" in message:
            digest = message["bulk"]
            if digest not in self._bulk:
                self._bulk[digest] = json.loads(self.store.get(f"{self._round}/{digest}"))
            message["bulk"] = self._bulk[digest]
        return message


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _describe(error: Exception) -> Message:
    """An error as the nearest built-in class that ``watch`` documents, and its text."""
    for cls in (TimeoutError, ConnectionError, ValueError, OSError):
        if isinstance(error, cls):
            return {"error": cls.__name__, "text": str(error)}
    return {"error": "RuntimeError", "text": f"{type(error).__name__}: {error}"}


def _first_failure(proposals: dict[int, Message]) -> Message | None:
    """The first error among the proposals. It names its ranks, unless all ranks have it."""
    failures = [message for message in proposals.values() if "error" in message]
    if not failures:
        return None
    first = failures[0]
    ranks = [rank for rank, message in proposals.items() if message == first]
    if len(ranks) == len(proposals):
        return first
    return {**first, "text": f"on {name_ranks(ranks)}: {first['text']}"}
