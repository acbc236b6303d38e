"""Find the call of the model that an alert is about, and pack the inputs that were kept of it."""

from __future__ import annotations

from collections.abc import Iterator

from shardscope.capture.step.passes import ForwardPass
from shardscope.core import inputs
from shardscope.core.inputs import KeptInputs
from shardscope.finalize.microbatches import Microbatches, NumberedInterval


def inputs_in(
    step: Microbatches, microbatch: int | None, row: int | None, is_nonfinite: bool
) -> bytes:
    """Pack the kept inputs of the microbatch of that number, or with None of the only one.

    A NaN may be from a dropped pass, which has the number of the next. So among passes with one
    number, it takes that in which ``row`` was not finite.
    """
    calls = list(_calls_of_root(step, microbatch))
    suspects = fallback = [forward for _, forward in calls]
    if is_nonfinite and microbatch is not None:
        suspects = []
        for interval, forward in calls:
            if row is not None and _was_nonfinite(row, forward, interval):
                suspects.append(forward)
        fallback = suspects[:1] or fallback
    found = [forward for forward in suspects if forward.origin in step.counted] or fallback

    if len(found) > 1:
        reason = f"the alert does not tell which of {len(found)} calls of the model it is about"
        return inputs.pack(inputs.none_because(reason))
    if not (found and found[0].inputs):
        reason = "no call of the model's root with a tensor was seen in that microbatch"
        return inputs.pack(inputs.none_because(reason))
    return inputs.pack(_inputs_of(found[0]))


def _calls_of_root(
    step: Microbatches, microbatch: int | None
) -> Iterator[tuple[NumberedInterval, ForwardPass]]:
    """Yield the training passes of the first chunk that have a microbatch's number, or any."""
    for numbered in step.intervals:
        for forward in numbered.interval.forwards:
            is_counted = forward.origin in step.counted
            is_trained = forward.is_training or forward.was_reached or is_counted
            if not (forward.is_root and forward.chunk == 0 and is_trained):
                continue
            if microbatch in (None, numbered.numbers[0][forward.microbatch or 0]):
                yield numbered, forward


def _was_nonfinite(row: int, forward: ForwardPass, numbered: NumberedInterval) -> bool:
    singles = numbered.interval.accumulator.measurements_of(row, numbered.loose)
    return forward.microbatch in singles.microbatches[singles.is_nonfinite()].tolist()


def _inputs_of(forward: ForwardPass) -> KeptInputs:
    arrays, left_out = {}, {}
    for name, kept in list(forward.inputs.items()):
        if isinstance(kept, str):
            left_out[name] = kept
        elif not kept.is_ready():
            left_out[name] = "it had not reached the host when the job stopped"
        else:
            try:
                arrays[name] = kept.array()
            except (TypeError, RuntimeError):
                left_out[name] = "numpy has no dtype for it"
    return KeptInputs(arrays, left_out)
