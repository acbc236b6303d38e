"""What a rank knows of how a weight is trained, beyond its statistics."""

from __future__ import annotations

import enum

import numpy as np

from shardscope.core.table import Mask, Table
from shardscope_hooks import fields as f


class WeightFlags(enum.IntFlag):
    """Facts about a weight's training. None is set at a step that its optimizer takes no part in.

    Where replicas differ, the highest value is kept. So the faults come last.
    """

    TRAINABLE = enum.auto()
    IN_OPTIMIZER = enum.auto()
    """``Monitor.step()`` counts as the optimizer of all weights."""
    HAS_MASTER = enum.auto()
    """The optimizer updates a more precise copy, so small updates do not show in the weight."""
    CLIPPED_IN_GROUPS = enum.auto()
    """The rank has clipped some of its gradients by one norm, and some by another."""
    LEFT_OUT_OF_NORM = enum.auto()
    """The optimizer's other gradients were clipped by a norm that does not cover this weight."""
    LOST_MICROBATCH = enum.auto()
    NOT_CLEARED = enum.auto()
    """The weight had a gradient before the step's first backward pass."""
    HAD_NO_STATE = enum.auto()
    """The optimizer's state for the weight was empty or zero when this attempt began."""


def has_flag(weights: Table, flag: WeightFlags) -> Mask:
    """Which rows of a table of weights have the flag."""
    flags = np.maximum(weights[f.FLAGS], 0).astype(np.int64)
    return np.asarray((flags & flag.value) != 0)
