"""The named moments of a step, at which extensions do their work.

    pre_step
        pre_interval                                                for each run of passes
        pre_forward, post_forward, pre_backward, post_backward      for each microbatch
        pre_clip, pre_optim_step, post_gradients, post_optim_step   for each optimizer
    pre_seal
    post_step
    post_update                                                     for each optimizer

With a closure, the passes come between ``pre_optim_step`` and ``post_gradients``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Interval, Step, Update
from shardscope.core.messages import Messages

P = ParamSpec("P")


class Moments:
    """A listener to the moments of each step. It overrides those that it needs."""

    is_essential = True
    """Whether a step goes unlogged if this listener raises, since a part of it would be missing."""
    sees_unmeasured_steps = False
    """Whether the moments that are for measured steps are announced to it at all steps."""

    # At every step.

    def pre_step(self, step: Step) -> None:
        """A step has opened, and its settings are fixed."""

    def pre_interval(self, step: Step, interval: Interval) -> None:
        """An interval has opened, and the kinds that it measures are fixed."""

    def pre_forward(self, step: Step, forward: ForwardPass, arguments: object) -> None:
        """A chunk's root is about to run. Compiled code and replays give no ``arguments``."""

    def post_forward(self, step: Step) -> None:
        """The root has returned or raised."""

    def pre_backward(self, step: Step, is_full: bool) -> None:
        """A backward pass has reached the model. It ``is_full`` unless it is for chosen inputs."""

    def post_step(self, step: Step) -> None:
        """The step has ended, and has been handed over if it was measured."""

    def post_update(self, step: Step) -> None:
        """An update has been counted, and has ended the step if it was the last."""

    # At measured steps.

    def post_backward(self, step: Step) -> None:
        """A backward pass has ended, and DDP or FSDP has reduced its gradients."""

    def pre_clip(self, step: Step) -> None:
        """torch is about to clip some gradients, or the user has asked to have them logged."""

    def pre_optim_step(self, step: Step, update: Update) -> None:
        """An optimizer's step has begun. The weights are still unchanged."""

    def post_gradients(self, step: Step, update: Update) -> None:
        """The optimizer has its gradients. With a closure, this follows each run of that."""

    def post_optim_step(self, step: Step, update: Update) -> None:
        """The optimizer has updated its weights, or a loss scaler has skipped it."""

    def pre_seal(self, step: Step) -> None:
        """The step is complete. This is the last moment at which work can be deferred."""


_FOR_MEASURED_STEPS = frozenset(
    ["post_backward", "pre_clip", "pre_optim_step", "post_gradients", "post_optim_step", "pre_seal"]
)
_ALL = (
    *_FOR_MEASURED_STEPS,
    "pre_step",
    "pre_interval",
    "pre_forward",
    "post_forward",
    "pre_backward",
    "post_step",
    "post_update",
)


class Listeners:
    """Announces each moment to the listeners that implement it, in order."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._by_moment: dict[str, tuple[Moments, ...]] = dict.fromkeys(_ALL, ())
        self._places: dict[Moments, int] = {}

    def add(self, listener: Moments, place: int = -1) -> None:
        """Call a listener after those with a lower ``place``, and those that were added earlier.

        One that has been added before goes back to its old place.
        """
        self.remove(listener)
        self._places.setdefault(listener, place)
        for name in _ALL:
            if getattr(type(listener), name) is not getattr(Moments, name):
                listeners = (*self._by_moment[name], listener)
                self._by_moment[name] = tuple(sorted(listeners, key=self._places.__getitem__))

    def remove(self, listener: Moments) -> None:
        """Stop calling a listener whose work is done. It may ask for that within a moment."""
        for name, listeners in self._by_moment.items():
            self._by_moment[name] = tuple(other for other in listeners if other is not listener)

    def announce(
        self,
        moment: Callable[Concatenate[Moments, Step, P], None],
        step: Step,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Call one of the methods of :class:`Moments` on each listener. It never raises."""
        name = moment.__name__
        needs_measured_step = name in _FOR_MEASURED_STEPS
        for listener in self._by_moment[name]:
            if needs_measured_step and not (step.is_measured or listener.sees_unmeasured_steps):
                continue
            try:
                getattr(listener, name)(step, *args, **kwargs)
            except Exception as error:
                if listener.is_essential:
                    step.is_measured = False
                    self._messages.fault("a step could not be measured", error)
                else:
                    self._messages.fault("the alert rules' evidence could not be taken", error)
