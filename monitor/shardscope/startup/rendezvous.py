"""Agree on things through torch's key-value store, before there is any group to trust.

Ranks that disagree on their arrangement cannot form groups, yet each must get a clear error. A rank
sends and reads the same few keys however many ranks there are, and the leader works in batches.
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

from shardscope.core.grid import pack_ranks
from shardscope.core.messages import name_ranks
from shardscope.exchange.keys import Keys
from shardscope.startup.lobby import Lobby

_GRACE = 10.0
"""Seconds that a rank whose ``watch`` must fail anyway waits, so that all fail alike."""

Message = dict[str, Any]
"""Plain JSON. The value under ``"bulk"`` may be large. It is stored and parsed once, however many
ranks send it, and encoded once if answers share the very object."""
Decide = Callable[[dict[int, Message]], Mapping[int, Message]]
"""From every rank's proposal to every rank's answer."""


class Rendezvous:
    """Rounds in which every member proposes something and the lowest one answers them all."""

    def __init__(self, rank: int, members: Sequence[int], timeout: float) -> None:
        self.rank = rank
        self.members = members
        self.is_leader = rank == members[0]
        self._timeout = timeout
        self._round = 0
        self._parsed: dict[str, Any] = {}
        self._shared_keys: Keys | None = None
        """Those of all monitors that these members have ever had."""
        self._keys: Keys | None = None
        """This monitor's own, once the first round has found them."""
        if len(members) > 1:
            prefix = f"shardscope/{_digest(pack_ranks(members))}"
            self._shared_keys = Keys.of_default_store().under(prefix)

    @property
    def store(self) -> dist.Store | None:
        """This monitor's own part of the store. None if there is only one member."""
        return None if self._keys is None else self._keys.store

    def negotiate(self, propose: Callable[[], Message], decide: Decide) -> Message:
        """Run a round and return this rank's answer. If any rank raises, all ranks raise."""
        if self._shared_keys is None:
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

        lobby = Lobby(self._shared_keys)
        prefix = uuid.uuid4().hex
        if self._keys is None:
            found = prefix if self.is_leader else lobby.ask_for_prefix(timeout + 1)
            if found is None:
                raise own_error or self._absence(self.members[:1])
            self._keys = self._shared_keys.under(found)
        keys = self._keys.under(str(self._round))

        self._post(keys, {f"proposal/{self.rank}": proposal})
        if proposal:
            keys.store.set("not all empty", "")
        # A rank that has left the first round may call watch again while the others still wait.
        is_repeat = self._round == 1 and keys.store.add(f"calls/{self.rank}", 1) > 1
        if not is_repeat and _count_in(keys, "proposed", len(self.members)) and self._round == 1:
            lobby.ring()
        if self.is_leader:
            if self._round == 1:
                lobby.hand_out_prefix(prefix, lambda: keys.store.check(["all proposed"]), timeout)
            else:
                keys.wait_for("all proposed", timeout)
            own_error = self._answer(keys, decide) or own_error
        text = keys.wait_for(f"answer/{self.rank}", timeout + 1)
        if text is None:
            raise own_error or self._absence(self.members[:1])

        answer = self._with_bulk(keys, json.loads(text))
        if "error" in answer:
            self._leave_together(keys, answer["readers"])
            raise getattr(builtins, answer["error"])(answer["text"]) from own_error
        return answer

    def finish(self) -> None:
        """After the last round. A short job could destroy the store before all have read theirs."""
        if self._keys is not None:
            self._leave_together(self._keys, len(self.members))

    def _answer(self, keys: Keys, decide: Decide) -> Exception | None:
        """Post every rank's answer. Returns the error that ``decide`` raised, if it did."""
        present = self.members
        if keys.store.add("proposed", 0) < len(present):
            present = [rank for rank in present if keys.store.check([f"proposal/{rank}"])]
        proposals: dict[int, Message] = {rank: {} for rank in present}
        if keys.store.check(["not all empty"]):
            texts = keys.get_many([f"proposal/{rank}" for rank in present])
            proposals = dict(zip(present, map(json.loads, texts), strict=True))
        absent = [rank for rank in self.members if rank not in proposals]
        cause = None
        failure = _first_failure(proposals)
        if failure is None and absent:
            failure = _describe(self._absence(absent))
        elif failure is not None and absent and self._round > 1:  # A death cuts others off.
            silence = f"but {name_ranks(absent)} did not answer at all, and may have died"
            failure = {**failure, "text": f"{failure['text']}; {silence}"}
        if failure is None:
            try:
                answers = decide({r: self._with_bulk(keys, own) for r, own in proposals.items()})
            except Exception as error:
                cause = error
                failure = _describe(error)
        if failure is not None:
            answers = {rank: failure | {"readers": len(present)} for rank in self.members}
        self._post(keys, {f"answer/{rank}": answers[rank] for rank in self.members})
        return cause

    def _leave_together(self, keys: Keys, readers: int) -> None:
        """The lowest rank often hosts the store, so it stays until all have read their answer."""
        with contextlib.suppress(RuntimeError):
            _count_in(keys, "read", readers)
            if self.is_leader:
                keys.wait_for("all read", _GRACE)

    def _absence(self, ranks: Sequence[int]) -> TimeoutError:
        return TimeoutError(
            f"{name_ranks(ranks)} did not join watch() within timeout={self._timeout:g} s; call it"
            " on every rank, or pass group=ProcessGroup(ranks=...) with the ranks that do"
        )

    def _post(self, keys: Keys, messages: Mapping[str, Message]) -> None:
        digests: dict[int, str] = {}
        texts = {}
        for key, message in messages.items():
            if "bulk" in message:
                bulk = message["bulk"]
                if id(bulk) not in digests:
                    digests[id(bulk)] = _post_once(keys, json.dumps(bulk))
                message = {**message, "bulk": digests[id(bulk)]}
            texts[key] = json.dumps(message)
        keys.set_many(texts)

    def _with_bulk(self, keys: Keys, message: Message) -> Message:
        if "bulk" not in message:
            return message
        digest = message["bulk"]
        if digest not in self._parsed:
            self._parsed[digest] = json.loads(keys.get_large(digest))
        return {**message, "bulk": self._parsed[digest]}


def _count_in(keys: Keys, counter: str, total: int) -> bool:
    """The last of so many ranks sets the key ``all <counter>``. Returns whether this one did."""
    is_last = bool(keys.store.add(counter, 1) == total)
    if is_last:
        keys.store.set(f"all {counter}", "")
    return is_last


def _post_once(keys: Keys, text: str) -> str:
    """Store a text under its digest, unless another rank does. Returns that."""
    digest = _digest(text)
    if keys.store.add(f"senders/{digest}", 1) == 1:
        keys.set_large(digest, text.encode())
    return digest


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
