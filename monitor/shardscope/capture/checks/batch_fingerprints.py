"""Fingerprint the model's inputs, so that the alert rules can tell one batch from another."""

from __future__ import annotations

import contextlib
import itertools

import torch

from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.context import RuleEvidence
from shardscope.capture.step.deferred import (
    Deferred,
    StepPasses,
    StepResult,
    add_flags,
    in_flight,
    weight_rows,
)
from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Step
from shardscope.core.flags import Flags
from shardscope_hooks import private, projection, tensors
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.outputs import all_tensors

_MAX_TENSORS = 4
_MAX_COPIED = 1 << 20
"""The most elements that an input may have if it is not contiguous."""


class BatchFingerprints(RuleEvidence):
    name = "batch_fingerprints"

    def pre_forward(self, step: Step, forward: ForwardPass, arguments: object) -> None:
        if self.context.steps.is_idle or not forward.is_grad_enabled:
            return
        total = None
        with private.outside_dispatch_modes():
            inputs = itertools.islice(all_tensors(arguments), _MAX_TENSORS)
            for tensor in {id(tensor): tensor for tensor in inputs}.values():
                forward.input_needs_gradient |= tensor.requires_grad
                with contextlib.suppress(tensors.Unmeasurable):
                    values = tensors.plain(local_part(tensor))
                    tensors.require_readable_now(values)
                    if _can_be_sampled(values) and (total is None or total.device == values.device):
                        part = projection.project_sample(values)
                        total = part if total is None else total.add_(part)
            if total is not None:
                forward.batch = HostCopy(total)

    def pre_seal(self, step: Step) -> None:
        batches = [forward.batch for interval in step.intervals for forward in interval.forwards]
        step.deferred.append(Deferred(in_flight(*batches), _compare_batches))


def _compare_batches(result: StepResult) -> None:
    for forward in result.passes.forwards:
        if forward.batch is not None and forward.origin in result.passes.counted:
            result.batch = forward.batch.item()
            break
    if _has_lost_microbatch(result.passes):
        add_flags(Flags.LOST_MICROBATCH, weight_rows(result)).finish(result)


def _has_lost_microbatch(passes: StepPasses) -> bool:
    """Whether the gradients of one batch were cleared, and those of another took their place.

    A loop may clear on purpose to run the same batch again, as sharpness-aware minimisation does,
    or because it only wanted the input's gradient, as for a generator or an adversarial example.
    """
    cleared: set[int] = set()
    for backward in passes.backwards:
        if backward.origin in passes.cleared:
            cleared |= backward.reached
    cleared.difference_update(passes.counted)
    lost = [forward for forward in passes.forwards if forward.origin in cleared]
    if not lost or any(forward.input_needs_gradient for forward in lost):
        return False
    kept = set()
    for forward in passes.forwards:
        if forward.batch is not None and forward.origin in passes.counted:
            kept.add(forward.batch.item())
    return any(forward.batch is None or forward.batch.item() not in kept for forward in lost)


def _can_be_sampled(values: torch.Tensor) -> bool:
    if values.layout is not torch.strided or values.is_nested or values.is_quantized:
        return False
    if values.is_complex() or values.is_mps or not values.numel():
        return False
    return values.is_contiguous() or values.numel() <= _MAX_COPIED
