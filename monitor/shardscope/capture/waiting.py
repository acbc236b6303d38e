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
        self._compiled: dict[int, ForwardPass] = {}
        """By origin, which the compiled graph carries over to its backward pass."""
        self._checkpointed: dict[Hashable, list[tuple[int, ForwardPass]]] = {}
        """For each output, its passes in order, and autograd's count of nodes at each."""

    def add_compiled(self, forward: ForwardPass) -> int:
        self._compiled[forward.origin] = forward
        return forward.origin

    def find_compiled(self, origin: int) -> ForwardPass | None:
        return self._compiled.get(origin)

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
        self._compiled = {own: forward for own, forward in self._compiled.items() if own >= origin}
        for waiting in self._checkpointed.values():
            waiting[:] = [entry for entry in waiting if entry[1].origin >= origin]
