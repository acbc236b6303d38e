"""A tensor's size and its microbatch in one number, so that a MAX finds the largest microbatch.

The high digits count steps of about 1% in the rms. The low ones count down with the microbatch, so
that the earliest wins a tie.
"""

from __future__ import annotations

import math

import numpy as np

from shardscope.core.table import Floats, Ints, Table
from shardscope_hooks import clock
from shardscope_hooks import fields as f

_LEVELS_PER_OCTAVE = 64
_MICROBATCHES = 1 << 20


def encode(table: Table, times: Ints) -> Floats:
    """The peak of each single tensor. One that belongs to no pass, or is all zero, has none."""
    with np.errstate(all="ignore"):
        levels = _level(np.sqrt(table[f.SQUARES] / table[f.COUNT]))
    countdown = _MICROBATCHES - 1 - times // clock.start_of(1)
    has_peak = np.isfinite(levels) & (times > 0)
    return np.where(has_peak, levels * _MICROBATCHES + countdown, -np.inf)


def divided(peaks: Floats, divisors: Floats) -> Floats:
    return peaks - _level(divisors) * _MICROBATCHES


def microbatches_of(peaks: Floats) -> Floats:
    return _MICROBATCHES - 1 - peaks % _MICROBATCHES


def delayed(peaks: Floats, microbatches: Floats | int) -> Floats:
    return peaks - microbatches


def decode(peak: float) -> tuple[float, int]:
    """The rms, and the microbatch that had it."""
    level, countdown = divmod(int(peak), _MICROBATCHES)
    return math.exp(math.log(2) * level / _LEVELS_PER_OCTAVE), _MICROBATCHES - 1 - countdown


def _level(rms: Floats) -> Floats:
    return np.round(np.log2(rms) * _LEVELS_PER_OCTAVE)
