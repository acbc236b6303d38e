"""Let a rule, on its own thread, ask the gatherer for single ranks' rows.

Sending every rank's rows at every step would not scale, so they are fetched only when an alert
has to name ranks. It is the one case in which a later stage asks an earlier one for something.
"""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from shardscope.core.steps import RankRows


class RankRowRequests:
    """The requests of one step. They are served until either side closes it."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Sequence[int], Future[RankRows]] | None]
        self._requests = queue.SimpleQueue()
        self._closed: Future[Any] = Future()
        """A future that completes once the gatherer has stopped serving."""
        self.is_finished = False
        """Whether the rules are done with this step."""

    def fetch(self, numbers: Sequence[int]) -> RankRows | None:
        """Get some rows from every rank, on the rules' thread. None if the ranks have moved on."""
        reply: Future[RankRows] = Future()
        self._requests.put((numbers, reply))
        wait([reply, self._closed], return_when=FIRST_COMPLETED)
        return reply.result() if reply.done() else None

    def finish(self) -> None:
        """Tell the gatherer that the rules will make no more requests."""
        self.is_finished = True
        self._requests.put(None)

    def serve(self, gather: Callable[[Sequence[int]], RankRows], timeout: float) -> None:
        """Serve on the gatherer's thread, until the rules are done or silent for ``timeout``."""
        try:
            while (request := self._requests.get(timeout=timeout)) is not None:
                numbers, reply = request
                reply.set_result(gather(numbers))
        except queue.Empty:
            pass
        finally:
            self._closed.set_result(None)
