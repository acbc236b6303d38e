"""What a rank knows of how a weight is trained or a module is run, beyond the statistics."""

from __future__ import annotations

import enum

import numpy as np

from shardscope.core.table import Mask, Table
from shardscope_hooks import fields as f


class Flags(enum.IntFlag):
    """Facts about a row. A weight has none at a step that its optimizer takes no part in.

    Where replicas differ, the highest value is kept. So the faults come last.
    """

    TRAINABLE = enum.auto()
    IN_OPTIMIZER = enum.auto()
    """``Monitor.step()`` counts as the optimizer of all weights."""
    HAS_MASTER = enum.auto()
    """The optimizer updates a more precise copy, so small updates do not show in the weight."""
    WAS_SEARCHED = enum.auto()
    """The weight was searched for NaNs, whether or not the step logs weights."""
    CLIPPED_IN_GROUPS = enum.auto()
    """The rank has clipped some of its gradients by one norm, and some by another."""
    LEFT_OUT_OF_NORM = enum.auto()
    """The optimizer's other gradients were clipped by a norm that does not cover this weight."""
    LOST_MICROBATCH = enum.auto()
    NOT_CLEARED = enum.auto()
    """The weight had a gradient before the step's first backward pass."""
    HAD_NO_STATE = enum.auto()
    """The optimizer's state for the weight was empty or zero when this attempt began."""
    STALE_CAST = enum.auto()
    """The forward pass has used a copy of the weight that autocast made before an update."""
    LEAKED_INTO = enum.auto()
    """The weight's gradient holds a backward pass that was meant for another optimizer."""
    LEFT_IN_EVAL = enum.auto()
    """The row's module was trained in train mode, and is now trained in eval mode."""
    RECOMPUTED_OTHERWISE = enum.auto()
    """A checkpoint has recomputed the tensor with other values than the forward pass had."""


def has_flag(rows: Table, flag: Flags) -> Mask:
    """Which rows of a table have the flag."""
    flags = np.maximum(rows[f.FLAGS], 0).astype(np.int64)
    return np.asarray((flags & flag.value) != 0)
