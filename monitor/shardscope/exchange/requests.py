"""Lets a rule, on its own thread, ask the gatherer for single ranks' rows.

Sending every rank's rows at every step would not scale, so they are fetched only when an alert
has to name ranks. It is the one case in which a later stage asks an earlier one for something.
"""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from shardscope.core.steps import RankRows

_POLL = 0.05


class RankRowRequests:
    """The requests of one step. They are served until either side closes it."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Sequence[int], Future[RankRows]] | None]
        self._requests = queue.SimpleQueue()
        self._is_served = True
        self.is_finished = False
        """Whether the rules are done with this step."""

    def fetch(self, numbers: Sequence[int]) -> RankRows | None:
        """For the rules. None if the ranks have moved on."""
        answer: Future[RankRows] = Future()
        self._requests.put((numbers, answer))
        while self._is_served and not answer.done():
            wait([answer], _POLL)
        return answer.result() if answer.done() else None

    def finish(self) -> None:
        """For the rules: there will be no more requests."""
        self.is_finished = True
        self._requests.put(None)

    def serve(self, gather: Callable[[Sequence[int]], RankRows], timeout: float) -> None:
        """For the gatherer. It returns when the rules are done, or silent for so many seconds."""
        try:
            while (request := self._requests.get(timeout=timeout)) is not None:
                numbers, answer = request
                answer.set_result(gather(numbers))
        except queue.Empty:
            pass
        finally:
            self._is_served = False
