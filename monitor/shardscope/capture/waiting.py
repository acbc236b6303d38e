"""Find the forward pass of a gradient whose hook was not placed during that pass.

That is so in compiled code, and in the replay of a reentrant checkpoint.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable

from shardscope.capture.passes import ForwardPass
from shardscope_hooks import private


class WaitingPasses:
    def __init__(self) -> None:
        self._compiled: dict[Hashable, list[tuple[int, ForwardPass]]] = {}
        """For each output, its passes in order, and the ticket that its graph drew for each."""
        self._checkpointed: dict[Hashable, list[tuple[int, ForwardPass]]] = {}
        """For each output, its passes in order, and autograd's count of nodes at each."""

    def add_compiled(self, forward: ForwardPass, output: Hashable, ticket: int) -> None:
        self._compiled.setdefault(output, []).append((ticket, forward))

    def take_compiled(self, output: Hashable, ticket: int) -> ForwardPass | None:
        """The pass with this ticket. Without a ticket, it is taken to be the latest."""
        waiting = self._compiled.get(output, [])
        for place in reversed(range(len(waiting))):
            if ticket in (waiting[place][0], -1):
                return waiting.pop(place)[1]
        return None

    def add_checkpointed(self, forward: ForwardPass, suffix: str) -> None:
        waiting = self._checkpointed.setdefault((forward.site, suffix), [])
        waiting.append((private.nodes_created(), forward))

    def take_checkpointed(self, site: Hashable, suffix: str) -> ForwardPass | None:
        """The pass that is being replayed. It is the first since the checkpoint's own node."""
        waiting = self._checkpointed.get((site, suffix))
        checkpoint = private.running_node_number() if waiting else None
        if not waiting or checkpoint is None:
            return None
        place = bisect.bisect_right(waiting, checkpoint, key=lambda entry: entry[0])
        return waiting.pop(place)[1] if place < len(waiting) else None

    def forget_before(self, origin: int) -> None:
        for waiting in (*self._compiled.values(), *self._checkpointed.values()):
            waiting[:] = [entry for entry in waiting if entry[1].origin >= origin]
