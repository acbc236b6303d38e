"""The forward and backward passes of a step, and which of them its update came from.

If some passes were backpropagated, only those count whose gradients reached an optimizer. If none
was, as on a frozen pipeline stage, the training-mode passes count that are no rollouts.

A call of a chunk's root is one pass. A module that is called outside the root is a pass of its
own, and may be one that no gradient could reach, such as a frozen encoder. Such a pass goes with
the other passes of its microbatch. For example, with a frozen encoder E and a trained head H:

    E H   E H      E H       E H
    rollouts       dropped   backpropagated

Only the last H has been reached by a backward pass. The other three are unused, since H is trained
at another time. Nothing can be said of an E alone, so each shares the fate of the H after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from shardscope_hooks.buffers import HostCopy


@dataclass(eq=False, slots=True)
class ForwardPass:
    origin: int
    """The number that the pass's measurements are labelled with."""
    site: Hashable
    """The place that was called: a module's site, or for a root the index of its chunk."""
    chunk: int
    is_root: bool
    is_training: bool
    is_grad_enabled: bool
    has_graph: bool = True
    """Whether a backward pass can reach this one. That is assumed until its outputs are known."""
    was_reached: bool = False
    is_part_of_next: bool = False
    """Whether the pass is an attention or a routing within the module that returns next."""
    microbatch: int | None = None
    """The number of the microbatch in its interval, among all that were run."""
    batch: HostCopy | None = None
    """A fingerprint of the inputs. This field and the next are only for a root's pass."""
    input_needs_gradient: bool = False
    inputs: dict[str, HostCopy | str] = field(default_factory=dict)
    """With ``keep_inputs``, each of a root's arguments, or the reason why it is not kept."""


@dataclass(eq=False, slots=True)
class BackwardPass:
    origin: int
    reached: set[int] = field(default_factory=set)
    """The origins of the forward passes that this pass went through."""
    reached_first: set[int] = field(default_factory=set)
    """The origins among those that no earlier backward pass went through."""

    def reach(self, forward: ForwardPass) -> None:
        self.reached.add(forward.origin)
        if not forward.was_reached:
            forward.was_reached = True
            self.reached_first.add(forward.origin)


def select_passes(
    forwards: Sequence[ForwardPass],
    backwards: Sequence[BackwardPass],
    used: Collection[int],
    sites_in_roots: Collection[Hashable],
    may_be_stage: bool,
) -> set[int]:
    """The origins of the forward passes that count.

    Args:
        used: The origins of the backward passes whose gradients an optimizer got.
        sites_in_roots: The places that were called from within a root.
        may_be_stage: Whether other ranks may have backpropagated what this one has not.
    """
    reached: set[int] = set()
    trained_on: set[int] = set()
    for backward in backwards:
        reached |= backward.reached
        if backward.origin in used:
            trained_on |= backward.reached
    backpropagated = [forward for forward in forwards if forward.origin in reached]
    if not backpropagated:
        in_training = [forward for forward in forwards if forward.is_training]
        if may_be_stage:
            in_training = _without_rollouts(in_training)
        return {forward.origin for forward in in_training}

    unused = reached - trained_on
    trained_chunks = {forward.chunk for forward in backpropagated}
    trained_sites = {forward.site for forward in backpropagated}
    if any(forward.is_root for forward in backpropagated):
        trained_sites.update(sites_in_roots)
    trains_in_eval_mode = not all(forward.is_training for forward in backpropagated)
    candidates = []
    for forward in forwards:
        is_on_constants = forward.is_grad_enabled and not forward.has_graph
        could_be_trained = forward.site in trained_sites and not is_on_constants
        could_be_trained |= forward.is_root and forward.chunk in trained_chunks
        if could_be_trained and forward.origin not in reached:
            unused.add(forward.origin)
        if forward.is_training or trains_in_eval_mode:
            candidates.append(forward)
    for later, forward in itertools.pairwise(reversed(forwards)):
        if forward.is_part_of_next and later.origin in unused:
            unused.add(forward.origin)

    kept = _kept_microbatches(candidates, trained_on, unused)
    counted = [forward for microbatch in kept for forward in microbatch]
    counted += _teachers(candidates, trained_on, unused, {forward.site for forward in counted})
    return {forward.origin for forward in counted} - unused


def _without_rollouts(forwards: Sequence[ForwardPass]) -> list[ForwardPass]:
    """Leave out the calls under ``no_grad`` of each place that is also called with gradients."""
    with_gradients = {forward.site for forward in forwards if forward.is_grad_enabled}
    return [call for call in forwards if call.is_grad_enabled or call.site not in with_gradients]


def count_microbatches(forwards: Sequence[ForwardPass], counted: Collection[int]) -> int:
    return len(_split([forward for forward in forwards if forward.origin in counted], ()))


def _kept_microbatches(
    forwards: Sequence[ForwardPass], trained_on: set[int], unused: set[int]
) -> list[list[ForwardPass]]:
    microbatches = _split(forwards, unused)
    verdicts: list[bool | None] = []
    for microbatch in microbatches:
        origins = {forward.origin for forward in microbatch}
        is_decided = origins & trained_on or origins & unused
        verdicts.append(bool(origins & trained_on) if is_decided else None)

    # A microbatch with no verdict prepares the next, as a frozen encoder does. After the last
    # verdict, it follows up on that microbatch.
    is_kept = next((verdict for verdict in reversed(verdicts) if verdict is not None), False)
    kept = []
    for microbatch, verdict in zip(reversed(microbatches), reversed(verdicts), strict=True):
        if verdict is not None:
            is_kept = verdict
        if is_kept:
            kept.append(microbatch)
    return kept


def _teachers(
    forwards: Sequence[ForwardPass],
    trained_on: set[int],
    unused: set[int],
    counted_sites: Collection[Hashable],
) -> list[ForwardPass]:
    """Find the passes of a frozen teacher that shares a module with the trained model.

    Such a teacher looks like a rollout. But unlike a rollout's, its other modules are called
    exactly once for each microbatch that is trained on.
    """
    with_graph = {forward.origin for forward in forwards if forward.has_graph}
    kept = _kept_microbatches(forwards, trained_on, unused & with_graph)
    trained = 0
    calls: dict[Hashable, list[ForwardPass]] = {}
    for microbatch in kept:
        trained += any(forward.origin in trained_on for forward in microbatch)
        for forward in microbatch:
            if forward.site not in counted_sites:
                calls.setdefault(forward.site, []).append(forward)
    teachers = []
    for passes in calls.values():
        if len(passes) == trained:
            teachers += passes
    return teachers


def _split(forwards: Sequence[ForwardPass], unused: Collection[int]) -> list[list[ForwardPass]]:
    """Split passes into microbatches. One ends when its first place or a root is called again, or
    when a rollout is over.
    """
    microbatches: list[list[ForwardPass]] = []
    ends_at: set[Hashable] = set()
    has_rollout = has_grad_enabled = False
    for forward in forwards:
        is_after_rollout = has_rollout and not has_grad_enabled and forward.is_grad_enabled
        if not microbatches or forward.site in ends_at or is_after_rollout:
            # What looked like a rollout may have been a teacher, which will open the next one too.
            is_continued = is_after_rollout and forward.site not in ends_at
            ends_at = {forward.site, *ends_at} if is_continued else {forward.site}
            microbatches.append([])
            has_rollout = has_grad_enabled = False
        microbatches[-1].append(forward)
        if forward.is_root:
            ends_at.add(forward.site)
        has_rollout |= forward.origin in unused
        has_grad_enabled |= forward.is_grad_enabled
    return microbatches


def equivalent_passes(
    forwards: Sequence[ForwardPass],
    backwards: Sequence[BackwardPass],
    equivalent_backwards: Mapping[int, int],
) -> dict[int, int]:
    """Map the origins of some passes to that of an earlier pass which will count if and only if
    they do. The measurements of such passes can be merged before the step ends.
    """
    reached_by: dict[int, tuple[int, ...]] = {}
    for backward in backwards:
        first = equivalent_backwards.get(backward.origin, backward.origin)
        for origin in backward.reached:
            reached_by[origin] = (*reached_by.get(origin, ()), first)

    first_like: dict[Hashable, int] = {}
    same_as = dict(equivalent_backwards)
    rollout = 0  # Counts the unbroken runs of microbatches with no graph.
    for microbatch in _split(forwards, ())[:-1]:  # The last may not be complete.
        has_graph = any(forward.has_graph for forward in microbatch)
        rollout += has_graph
        for forward in microbatch:
            key: Hashable = (rollout, forward.site, forward.is_grad_enabled, forward.is_training)
            if forward.origin in reached_by:
                key = (reached_by[forward.origin], forward.is_training)
            elif has_graph:
                continue
            same_as[forward.origin] = first_like.setdefault(key, forward.origin)
    return same_as
