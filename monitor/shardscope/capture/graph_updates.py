"""An optimizer's update goes to the open step, or during a capture onto the graph's tape."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.divisors import GradientScaling
from shardscope.capture.meter import Meter
from shardscope.capture.tape import Tape
from shardscope.capture.tracker import StepTracker
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.capture.weight_gradients import GradientMeter
from shardscope.core.messages import Messages


class UpdateRouter:
    """Implements :class:`shardscope.adapters.optimizers.OptimizerListener`.

    A graph with an update is followed like a step with a closure. The update begins before the
    replay, which is when the weights are measured, and ends after it. Only the gradients have to
    be measured inside the graph.
    """

    def __init__(
        self,
        steps: StepTracker,
        optimizers: Sequence[OptimizerAdapter],
        watched: WatchedWeights,
        gradients: GradientMeter,
        meter: Meter,
        scaling: GradientScaling,
        messages: Messages,
    ) -> None:
        self._steps = steps
        self._optimizers = optimizers
        self._watched = watched
        self._gradients = gradients
        self._meter = meter
        self._scaling = scaling
        self._messages = messages
        self.updates_begun = 0

    def update_begins(self, optimizer: OptimizerAdapter) -> None:
        self.updates_begun += 1
        if self._steps.tape is None:
            self._steps.update_begins(optimizer)

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        tape = self._steps.tape
        if tape is None:
            self._steps.gradients_ready(optimizer)
        else:
            self._capture_gradients(tape, [optimizer])
            tape.actions.append(functools.partial(self._steps.gradients_ready, optimizer))

    def update_ends(self, optimizer: OptimizerAdapter) -> None:
        tape = self._steps.tape
        if tape is None:
            self._steps.update_ends(optimizer)
            return
        tape.updates.append(optimizer)
        tape.actions.append(functools.partial(self._end_replayed, tape, optimizer))
        if tape.actions_until_update is None:
            tape.actions_until_update = len(tape.actions)

    def update_now(self, optimizer: OptimizerAdapter) -> None:
        """An update that no hook shows: a manual one, or one that a loss scaler has skipped."""
        self.update_begins(optimizer)
        self.gradients_ready(optimizer)
        self.update_ends(optimizer)

    def capture_gradients(self) -> None:
        """Take the weight gradients now, for the updates to come."""
        tape = self._steps.tape
        if tape is None:
            self._steps.capture_gradients()
        else:
            self._capture_gradients(tape, self._optimizers)

    def before_replay(self, tape: Tape) -> None:
        if len(set(tape.updates)) == len(tape.updates):
            for optimizer in tape.updates:
                self._steps.update_begins(optimizer)
            return
        self._messages.warn_for_run(
            "one CUDA graph holds several steps, which are counted but not logged; capture one"
            " step in each graph"
        )
        tape.actions = [functools.partial(self._count_only, own) for own in tape.updates]
        tape.updates = []
        tape.buffer = None

    def _capture_gradients(self, tape: Tape, optimizers: Sequence[OptimizerAdapter]) -> None:
        with self._messages.guard("the gradients in a CUDA graph cannot be measured"):
            nobody = self._steps.nobody
            owned = self._watched.find_owners(self._optimizers, nobody)
            scale = self._scaling.weight_factors(optimizers[0])
            for owner in [own for own in (*optimizers, nobody) if own not in tape.with_gradients]:
                found = self._gradients.capture(tape, owned[owner], owner, scale)
                tape.with_gradients.add(owner)
                tape.actions.append(functools.partial(self._steps.take_replayed, owner, found))

    def _end_replayed(self, tape: Tape, optimizer: OptimizerAdapter) -> None:
        self._meter.collect_replay(tape)
        self._steps.update_ends(optimizer)

    def _count_only(self, optimizer: OptimizerAdapter) -> None:
        self._steps.drop_measurements()
        self.update_now(optimizer)
