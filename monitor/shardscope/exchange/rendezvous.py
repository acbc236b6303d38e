"""Agree on things through torch's key-value store, before there is any group to trust.

Ranks that disagree on their arrangement cannot form groups, yet each must get a clear error.
"""

from __future__ import annotations

import builtins
import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from shardscope import private
from shardscope.messages import name_ranks

_GRACE = 10.0
"""Seconds that a rank whose ``watch`` must fail anyway waits, so that all fail alike."""

Message = dict[str, Any]
"""Plain JSON. The values under ``"bulk"`` are stored once, however many ranks send them."""


class Rendezvous:
    """Rounds in which every member proposes something and the lowest one answers them all."""

    def __init__(self, rank: int, members: Sequence[int], timeout: float) -> None:
        self.rank = rank
        self.members = list(members)
        self._timeout = timeout
        self._round = 0
        self._bulk: dict[str, Any] = {}
        self.store: dist.Store | None = None
        if len(members) > 1:
            # The n-th monitor that a rank makes with these members pairs with each one's n-th.
            shared = private.own_store_connection()
            family = f"shardscope/{_digest(json.dumps(self.members))}"
            number = shared.add(f"{family}/monitors/{rank}", 1)
            self.store = dist.PrefixStore(f"{family}/{number}", shared)

    def confer(
        self,
        propose: Callable[[], Message],
        decide: Callable[[dict[int, Message]], Mapping[int, Message]],
    ) -> Message:
        """This rank's answer. If either function raises on any rank, all ranks raise."""
        if self.store is None:
            return decide({self.rank: propose()})[self.rank]
        self._round += 1
        own_error = None
        try:
            proposal = propose()
        except Exception as error:
            own_error, proposal = error, _describe(error)
        self._post(f"proposal/{self.rank}", proposal)
        patience = min(self._timeout, _GRACE) if own_error else self._timeout
        if self.rank == self.members[0]:
            own_error = self._answer(decide, patience) or own_error
        if self._missing([f"answer/{self.rank}"], patience + 1):
            raise own_error or TimeoutError(_absent(self.members[:1], self._timeout))
        answer = self._read(f"answer/{self.rank}")
        if "error" in answer:
            self._leave_together()
            raise getattr(builtins, answer["error"])(answer["text"]) from own_error
        return answer

    def _answer(
        self, decide: Callable[[dict[int, Message]], Mapping[int, Message]], patience: float
    ) -> Exception | None:
        keys = {f"proposal/{rank}": rank for rank in self.members}
        absent = [keys[key] for key in self._missing(list(keys), patience)]
        self._present = [rank for rank in self.members if rank not in absent]
        proposals = {rank: self._read(f"proposal/{rank}") for rank in self._present}
        cause, failure = None, _first_failure(proposals)
        if failure is None and absent:
            failure = _describe(TimeoutError(_absent(absent, self._timeout)))
        if failure is None:
            try:
                answers = decide(proposals)
            except Exception as error:
                cause, failure = error, _describe(error)
        for rank in self.members:
            self._post(f"answer/{rank}", failure or answers[rank])
        return cause

    def _leave_together(self) -> None:
        """The lowest rank often hosts the store, so it stays until all have read their error."""
        with contextlib.suppress(RuntimeError):
            self._post(f"read/{self.rank}", {})
            if self.rank == self.members[0]:
                self._missing([f"read/{rank}" for rank in self._present], _GRACE)

    def _post(self, key: str, message: Message) -> None:
        assert self.store is not None
        if "bulk" in message:
            text = json.dumps(message["bulk"])
            message = {**message, "bulk": _digest(text)}
            if self.store.add(f"{self._round}/senders/{message['bulk']}", 1) == 1:
                self.store.set(f"{self._round}/{message['bulk']}", text)
        self.store.set(f"{self._round}/{key}", json.dumps(message))

    def _read(self, key: str) -> Message:
        assert self.store is not None
        message: Message = json.loads(self.store.get(f"{self._round}/{key}"))
        if digest := message.get("bulk"):
            if digest not in self._bulk:
                self._bulk[digest] = json.loads(self.store.get(f"{self._round}/{digest}"))
            message["bulk"] = self._bulk[digest]
        return message

    def _missing(self, keys: list[str], patience: float) -> list[str]:
        """Wait for keys by polling, which Ctrl-C can interrupt, and return those still absent."""
        assert self.store is not None
        start = time.monotonic()
        while keys := [key for key in keys if not self.store.check([f"{self._round}/{key}"])]:
            waited = time.monotonic() - start
            if waited > patience:
                break
            time.sleep(min(0.001 + waited / 10, 0.25))
        return keys


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _absent(ranks: list[int], timeout: float) -> str:
    return (
        f"{name_ranks(ranks)} did not join watch() within timeout={timeout:g} s; call it on every"
        " rank, or pass group=ProcessGroup(ranks=...) with the ranks that do"
    )


def _describe(error: Exception) -> Message:
    """An error as the nearest built-in class that ``watch`` documents, and its text."""
    for cls in (TimeoutError, ConnectionError, ValueError, OSError):
        if isinstance(error, cls):
            return {"error": cls.__name__, "text": str(error)}
    return {"error": "RuntimeError", "text": f"{type(error).__name__}: {error}"}


def _first_failure(proposals: dict[int, Message]) -> Message | None:
    failure = next((message for message in proposals.values() if "error" in message), None)
    alike = [rank for rank, message in proposals.items() if message == failure]
    if failure is None or len(alike) == len(proposals):
        return failure
    return {**failure, "text": f"on {name_ranks(alike)}: {failure['text']}"}
