"""Compare what a checkpoint recomputes with what the forward pass has computed.

Nothing says which call a recomputation repeats. So a recomputed tensor is sound if it agrees with
any tensor that its module has returned in the step.
"""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Sequence

import numpy as np
import torch
import torch.utils.checkpoint

from shardscope.capture.activations.hooks import ModuleHooks
from shardscope.capture.checks.occasional import OccasionalCheck
from shardscope.capture.context import Closing, Context
from shardscope.capture.step.accumulator import Accumulator, Entries
from shardscope.capture.step.deferred import Deferred, StepResult, add_flags
from shardscope.capture.step.state import Step
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope.core.table import Mask, Table
from shardscope_hooks import fields as f
from shardscope_hooks import private

_NOISE = 0.02
"""The relative error of each element that kernels which do not repeat may have, with a margin."""
_BIAS = 1e-3
"""The relative error that all elements may share."""
_NARROW = 4
"""How many times larger both may be in a model that has 16-bit activations."""


class RecomputationCheck(OccasionalCheck):
    name = "recomputation"
    flagged_kind = kinds.ACTIVATION

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = context.extension(ModuleHooks).sites
        self._origin: int | None = None
        """The origin of this step's recomputed tensors, once there is one."""

    def pre_step(self, step: Step) -> None:
        super().pre_step(step)
        self._origin = None
        self._sites.on_recomputed = self._measure if self.is_checking else None
        step.interval.accumulator.keeps_earliest = self.is_checking

    def pre_seal(self, step: Step) -> None:
        if self._origin is not None:
            accumulators = [interval.accumulator for interval in step.intervals]
            compare = functools.partial(_flag_differences, accumulators, self._origin)
            step.deferred.append(Deferred([], compare))

    def close(self, closing: Closing) -> None:
        self._sites.on_recomputed = None

    def _measure(self, row: int, tensor: torch.Tensor) -> None:
        context = self.context
        # Reading a subclass, such as an unfinished collective, could upset a selective checkpoint.
        if type(tensor) is not torch.Tensor or context.rows.index[row].kind != kinds.ACTIVATION:
            return
        if any(interval.accumulator.compacted_bytes for interval in context.steps.step().intervals):
            return  # The forward pass's tensors are no longer kept apart.
        if context.loop.recomputed is None and not _in_checkpoint():
            return
        if _is_placeholder(tensor):
            return
        if self._origin is None:
            self._origin = context.steps.new_origin()
        context.meter.measure(context.steps.interval(), (row, self._origin, 0), tensor)


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether a tensor refuses to be read. ``torch_remat`` returns such a one for what it skips."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


def _in_checkpoint() -> bool:
    """Tell a checkpoint from other calls in a backward pass, as by an ODE solver's adjoint."""
    node = private.running_node()
    if node is not None and "checkpoint" in node.name().lower():
        return True
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename != torch.utils.checkpoint.__file__:
        frame = frame.f_back
    return frame is not None


def _flag_differences(accumulators: Sequence[Accumulator], origin: int, result: StepResult) -> None:
    parts = [accumulator.earliest_entries() for accumulator in accumulators]
    entries, specs = Entries.join(result.table.fields, parts), result.specs
    is_original = np.isin(entries.origins, [forward.origin for forward in result.passes.forwards])
    # Under tensor parallelism, the calls of one module may have several rows.
    originals = collections.defaultdict(list)
    for place in np.flatnonzero(is_original).tolist():
        originals[specs[entries.rows[place]][:2]].append(place)

    recomputed, candidates = [], []
    for place in np.flatnonzero(entries.origins == origin).tolist():
        of_module = originals[specs[entries.rows[place]][:2]]
        recomputed += [place] * len(of_module)
        candidates += of_module
    dtypes = {specs[row].dtype for row in set(entries.rows[recomputed].tolist())}
    leeway = 1 if dtypes <= {"float32", "float64"} else _NARROW
    agrees = _agree(entries.table.at(recomputed), entries.table.at(candidates), leeway)
    differing = np.setdiff1d(recomputed, np.array(recomputed)[agrees]).astype(np.int64)
    add_flags(Flags.RECOMPUTED_OTHERWISE, entries.rows[differing].tolist()).finish(result)


def _agree(recomputed: Table, original: Table, leeway: float) -> Mask:
    """Independent errors of the elements move the sum by their share of the norm, at any size."""
    squares, count = original[f.SQUARES], np.maximum(original[f.COUNT], 1)
    slack = leeway * (_NOISE * np.sqrt(squares) + _BIAS * abs(original[f.SUM]))
    is_off = abs(recomputed[f.SUM] - original[f.SUM]) > slack
    slack = leeway * 2 * squares * (_NOISE / np.sqrt(count) + _BIAS)
    is_off |= abs(recomputed[f.SQUARES] - squares) > slack
    # A norm's output has the same sums whatever its input.
    reach = original.largest_magnitude()
    with np.errstate(invalid="ignore"):
        for extreme in (f.MAX, f.NEGMIN):
            is_off |= abs(recomputed[extreme] - original[extreme]) > leeway * 2 * _NOISE * reach
    return np.asarray(~is_off)
