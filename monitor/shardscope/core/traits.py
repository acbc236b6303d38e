"""What each step needs to know of every row, as arrays that are cheap to keep up to date."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import numpy.typing as npt

from shardscope.core import kinds
from shardscope.core.placement import DataPlacement
from shardscope.core.rows import RowSpec, Treatment

_LOSS = re.compile(r"(loss|criterion)[^.]*$", re.IGNORECASE)
_EXPERT = re.compile("expert|moe", re.IGNORECASE)
_DTYPE: Final = np.dtype(
    [
        ("is_weight", bool),
        ("is_weight_grad", bool),
        ("is_scalar", bool),
        ("is_forward", bool),
        ("is_flowing", bool),
        ("is_derived", bool),
        ("is_attention_logit", bool),
        ("is_router_bias", bool),
        ("is_loss", bool),
        ("is_of_expert", bool),
        ("runs_backward", bool),
        ("is_constant", bool),
        ("is_split_among_replicas", bool),
        ("has_histogram", bool),
        ("phase", np.int8),
        ("stage", np.int32),
        ("order", np.int64),
        ("carried_size", np.int32),
        ("experts", np.int32),
    ]
)
Traits = npt.NDArray[Any]
"""A record for each row, as in ``traits["is_weight"]``."""


def no_traits() -> Traits:
    return np.zeros(0, _DTYPE)


def updated_traits(traits: Traits, specs: Sequence[RowSpec], changed: Sequence[int]) -> Traits:
    """A copy for all of ``specs``, of which only those with these numbers are new or changed."""
    updated = np.zeros(len(specs), _DTYPE)
    updated.view(np.uint8)[: traits.nbytes] = traits.view(np.uint8)
    updated[list(changed)] = np.array([_traits_of(specs[number]) for number in changed], _DTYPE)
    return updated


def is_of_expert(name: str) -> bool:
    return _EXPERT.search(name) is not None


def _is_loss(spec: RowSpec) -> bool:
    """A single number that a module returns, or anything that is named like a loss."""
    if spec.kind not in (kinds.ACTIVATION, kinds.SCALAR):
        return False
    is_number = spec.kind == kinds.ACTIVATION and spec.is_unsplit and spec.width == 0
    return is_number or _LOSS.search(spec.name) is not None


def _traits_of(spec: RowSpec) -> tuple[int, ...]:
    is_replicated = spec.data_placement is DataPlacement.REPLICATED
    return (
        spec.kind == kinds.WEIGHT,
        spec.kind == kinds.WEIGHT_GRAD,
        spec.kind == kinds.SCALAR,
        spec.kind in kinds.FORWARD,
        spec.kind in kinds.FLOWING,
        spec.kind in kinds.DERIVED,
        spec.kind == kinds.ATTENTION_LOGIT,
        spec.kind == kinds.ROUTER_BIAS,
        _is_loss(spec),
        is_of_expert(spec.name),
        spec.kind in kinds.GRADIENTS,
        spec.treatment is Treatment.CONSTANT,
        kinds.belongs_to_weight(spec.kind) and not is_replicated,
        spec.has_histogram,
        kinds.phase(spec.kind),
        spec.stage,
        spec.order,
        spec.carried_size,
        spec.experts,
    )
