"""Fingerprints of the model's inputs, which tell one batch from another."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence

import torch

from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.passes import BackwardPass, ForwardPass
from shardscope_hooks import private, projection, tensors
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.outputs import all_tensors

_MAX_TENSORS = 4
_MAX_COPIED = 1 << 20
"""Elements of an input that is not contiguous."""


def note_inputs(forward: ForwardPass, arguments: object) -> None:
    """For the call of a root."""
    total = None
    with private.outside_dispatch_modes():
        for tensor in itertools.islice(all_tensors(arguments), _MAX_TENSORS):
            forward.input_needs_gradient |= tensor.requires_grad
            with contextlib.suppress(tensors.Unmeasurable):
                values = tensors.plain(local_part(tensor))
                tensors.require_readable_now(values)
                if _can_be_sampled(values) and (total is None or total.device == values.device):
                    own = projection.project_sample(values)
                    total = own if total is None else total.add_(own)
        if total is not None:
            forward.batch = HostCopy(total)


def first_batch(forwards: Sequence[ForwardPass], counted: Collection[int]) -> float:
    for forward in forwards:
        if forward.batch is not None and forward.origin in counted:
            return forward.batch.item()
    return 0.0


def has_lost_microbatch(
    forwards: Sequence[ForwardPass],
    backwards: Sequence[BackwardPass],
    cleared: Collection[int],
    counted: Collection[int],
) -> bool:
    """Whether the gradients of one batch were cleared, and those of another took their place.

    A loop may clear on purpose to run the same batch again, as sharpness-aware minimisation does,
    or because it only wanted the input's gradient, as for a generator or an adversarial example.
    """
    reached = {origin for own in backwards if own.origin in cleared for origin in own.reached}
    lost = [own for own in forwards if own.origin in reached and own.origin not in counted]
    if not lost or any(forward.input_needs_gradient for forward in lost):
        return False
    kept = {own.batch.item() for own in forwards if own.batch and own.origin in counted}
    return any(forward.batch is None or forward.batch.item() not in kept for forward in lost)


def _can_be_sampled(values: torch.Tensor) -> bool:
    if values.layout is not torch.strided or values.is_nested or values.is_quantized:
        return False
    if values.is_complex() or values.is_mps or not values.numel():
        return False
    return values.is_contiguous() or values.numel() <= _MAX_COPIED
