"""When a step begins and ends, and what is measured at each point of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardscope.adapters.base import Removable
from shardscope.adapters.optimizers import Driver
from shardscope.capture.cadence import Cadence
from shardscope.capture.flow import Flow
from shardscope.capture.parameters import Held, Parameters
from shardscope.capture.scales import Scales
from shardscope.capture.tally import StepRecord, Tally
from shardscope.core.messages import Messages
from shardscope.core.steps import Progress
from shardscope.options import Options
from shardscope_hooks import fields
from shardscope_hooks.attachments import MethodWrapper
from shardscope_hooks.clock import microbatch_of
from shardscope_hooks.recorder import Recorder


class Stepper:
    """Implements :class:`shardscope.adapters.optimizers.Listener`."""

    def __init__(
        self,
        options: Options,
        drivers: Sequence[Driver],
        flow: Flow,
        parameters: Parameters,
        scales: Scales,
        cadence: Cadence,
        recorder: Recorder,
        messages: Messages,
    ) -> None:
        self._options = options
        self._drivers = drivers
        self._flow = flow
        self._parameters = parameters
        self._scales = scales
        self._cadence = cadence
        self._recorder = recorder
        self._messages = messages
        self.submit: Callable[[StepRecord], None] = lambda record: None
        self._nobody = Driver(None)
        """Stands for the optimizer of the weights that have none."""
        self.number = options.start_step + 1
        self.every = options.every
        self._stepped: list[Driver] = []
        self._tallies: list[Tally] = []
        self._captured: dict[Driver, list[Tally]] = {}
        self._owned: dict[Driver, list[Held]] = {}
        self._start_passes()
        self._measured = self._recorder.active = True

    def attach(self) -> list[Removable]:
        handles = [handle for driver in self._drivers for handle in driver.attach(self)]
        if self._scales.scaler is not None and self._drivers:
            handles.append(MethodWrapper(self._scales.scaler, "step", self._scaler_step))
        return handles

    def set_every(self, every: int) -> None:
        """A step that has begun stays as it is: half of one cannot be measured."""
        self.every = every
        if not self._stepped and not self._flow.has_begun():
            self._measured = self._recorder.active = self._is_measured(self.number)

    def capture_grads(self) -> None:
        if self._recorder.active:
            with self._guard():
                for driver, owned in self._ownership().items():
                    self._captured[driver] = self._parameters.gradients(owned, driver)
        self._messages.raise_fault()

    def step_now(self) -> None:
        """End a step that no optimizer drives."""
        self._step(self._nobody)

    def finish_if_stepped(self) -> None:
        """At the end of a run, a step counts even if only some of its optimizers took it."""
        if self._stepped:
            with self._guard():
                self._finish()

    def examine_unfinished_step(self) -> None:
        """A script that stops at a NaN loss never ends the step that matters most. The other ranks
        may be anywhere by now, so each says only what it has seen itself.
        """
        if not (self._measured and "nonfinite" in self._options.alerts):
            return
        with self._guard():
            self._recorder.flush()
            if first := self._passes.first_nonfinite(patience=1.0):
                self._messages.warn(
                    f"step {self.number} was not finished. On rank {self._flow.position.rank},"
                    f" {self._flow.book.describe(first[0])} is the first to hold NaN or +inf, in"
                    f" microbatch {microbatch_of(first[1])}"
                )

    def begin(self, driver: Driver) -> None:
        with self._guard():
            if driver in self._stepped:
                self._finish()
            if self._measured:
                self._owned = self._ownership()
                if not self._stepped:
                    self._tallies = self._parameters.weights()
                self._tallies += self._parameters.before_update(self._owned[driver], driver)

    def gradients_ready(self, driver: Driver) -> None:
        with self._guard():
            owners = dict.fromkeys([driver] if self._stepped else [driver, self._nobody])
            for owner in owners if self._measured else ():
                captured = self._captured.pop(owner, None)
                if captured is None:
                    captured = self._parameters.gradients(self._owned[owner], owner)
                self._tallies += captured
            self._end_passes()  # Before the optimizer changes the loss scale.
            self._warn_of_fp16()

    def end(self, driver: Driver) -> None:
        with self._guard():
            if self._measured:
                self._end_passes()  # A closure may have run again.
                self._tallies += self._parameters.after_update(self._owned[driver], driver)
                self._warn_of_missing_state(driver)
        self._stepped.append(driver)
        self._cadence.on_step()
        with self._guard():
            if len(self._stepped) >= len(self._drivers):
                self._captured.clear()
                self._finish()
            else:  # Passes from now on belong to the next step if this optimizer steps again.
                self._recorder.active = self._measured or self._is_measured(self.number + 1)
        self._messages.raise_fault()

    def _scaler_step(
        self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A step that the scaler skips fires no optimizer hook, and is the one to be seen."""
        driver = next((driver for driver in self._drivers if driver.drives(optimizer)), None)
        before = (self.number, len(self._stepped))
        result = step(optimizer, *args, **kwargs)
        if driver is not None and before == (self.number, len(self._stepped)):
            self._step(driver)
        return result

    def _step(self, driver: Driver) -> None:
        self.begin(driver)
        self.gradients_ready(driver)
        self.end(driver)

    def _is_measured(self, number: int) -> bool:
        return number == self._options.start_step + 1 or number % self.every == 0

    def _ownership(self) -> dict[Driver, list[Held]]:
        owner = {id(p): driver for driver in reversed(self._drivers) for p in driver.parameters()}
        owned: dict[Driver, list[Held]] = {driver: [] for driver in [*self._drivers, self._nobody]}
        for held in self._parameters.held():
            owned[owner.get(id(held[1]), self._nobody)].append(held)
        return owned

    def _start_passes(self) -> None:
        self._passes = Tally(self._recorder.same_tensor)
        self._recorder.send_to(self._passes.add)

    def _end_passes(self) -> None:
        if self._recorder.active:
            self._recorder.flush()
            passes = self._passes
            self._start_passes()
            if passes.nbytes and self._measured:
                passes.divisor, passes.binned_with = self._scales.of_activations()
                self._tallies.append(passes)

    def _finish(self) -> None:
        number, tallies, measured = self.number, self._tallies, self._measured
        self.number += 1
        self._tallies, self._stepped, self._owned = [], [], {}
        self._measured = self._recorder.active = self._is_measured(self.number)
        self._parameters.forget()
        self._flow.end_step()
        book = self._flow.book
        if measured:
            record = StepRecord(
                number,
                tallies,
                book.take_missed(),
                book.snapshot(),
                fields.scalar_fields(moments=self._options.moments),
                Progress(number, abandoned=self._cadence.skips),
                1,
                self._scales.skips_overflows,
            )
            self.submit(record)

    def _warn_of_fp16(self) -> None:
        fp16 = self._measured and self._flow.book.has_fp16_gradients
        if fp16 and self._scales.loss_scale() is None:
            self._messages.warn_for_run(
                "gradients are fp16 but no loss scale is known, so they are logged as they are;"
                " pass grad_scale=scaler, or grad_scale=1 if the loss is not scaled"
            )

    def _warn_of_missing_state(self, driver: Driver) -> None:
        """For an optimizer whose keys could not be known before its first step."""
        if self._parameters.state_kinds and len(self._drivers) == 1:
            keys = driver.existing_keys()
            for kind in self._parameters.state_kinds:
                if keys and kind not in keys:
                    self._messages.warn_for_run(
                        f"kinds has {kind!r}, but the optimizer's per-element state is only"
                        f" {', '.join(sorted(keys))}"
                    )

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._flow.book.miss_all("measuring the step failed")
            self._messages.fault("a step could not be measured", error)
