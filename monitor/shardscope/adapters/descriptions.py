"""What adapters return. In each description, the defaults mean "nothing to say"."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardscope.adapters.groups import Axes
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.core.placement import ShardingInfo
from shardscope_hooks.attention.logits import Describe
from shardscope_hooks.lineage import Role
from shardscope_hooks.routing import count_choices

ValueReader = Callable[[Any], torch.Tensor]
"""From a parameter, the values that this rank holds of it."""
UseNamer = Callable[[tuple[Any, ...], dict[str, Any]], str]
"""From the arguments of a module's call, what it is being used for. Empty for its main use."""
CallFilter = Callable[[Any, bool, object], bool]
"""From a module, whether its input is meant, and its output: whether that is the module's own."""


class GradientRoute(NamedTuple):
    """Where autograd delivers a weight's gradient, and which part of it this rank keeps."""

    leaf: torch.Tensor
    part: slice | None = None
    """The weight's elements, if the leaf holds several weights."""
    kept_from: int = 0
    """Where the parameter's own gradient begins in the flattened weight."""


RouteFinder = Callable[[], GradientRoute | None]
"""It gives None while the gradient cannot be followed."""


AttentionReader = Callable[[Any, tuple[Any, ...], dict[str, Any]], Describe | None]
"""From a module and its arguments, its attention. None if torch's own operators will show it."""


@dataclass(frozen=True)
class AttentionModule:
    read: AttentionReader | None = None
    is_part_of_parent: bool = False
    """Whether it only does a part of its parent's attention, which the row is then named after."""
    sharding: ShardingInfo = field(default_factory=ShardingInfo)


@dataclass(frozen=True)
class Router:
    """A module that chooses experts for tokens."""

    experts: int
    pick: Callable[[Any], torch.Tensor | None]
    """From its output, the tensor that has its choices. It has to work under ``torch.compile``."""
    count: Callable[[torch.Tensor, int], torch.Tensor] = count_choices
    """From this rank's part of that tensor, and the number of experts, each one's tokens."""
    bias: tuple[Node, str] | None = None
    """The module and the attribute that hold its balancing bias."""
    sharding: ShardingInfo = field(default_factory=ShardingInfo)


_BIASES = ("expert_bias", "expert_bias_E", "e_score_correction_bias", "balancing_biases")


def find_bias(router: Node) -> tuple[Node, str] | None:
    """The buffer is the router's own or its layer's. A parameter has a row as a weight."""
    for owner in filter(None, (router, router.parent)):
        for name, _ in owner.module.named_buffers(recurse=False):
            if name in _BIASES:
                return owner, name
    return None


@dataclass(frozen=True)
class RankDescription:
    """What a framework shows of how the ranks are arranged."""

    axes: Axes = field(default_factory=dict)
    binding_axes: Collection[str] = ()
    """Those on which the user's ``group=`` has to agree with the framework."""
    has_parallel_layers: bool = False
    """Whether some layers' classes are named like tensor-parallel ones."""
    problem: str | None = None
    """Why the model cannot be watched without ``group=``."""


@dataclass(frozen=True)
class ModelDescription:
    """What a framework knows about the model as a whole, and about how it is trained."""

    is_pipeline: bool = False
    """Whether the chunks are known to be stages of one model."""
    stages: Mapping[Chunk, int] = field(default_factory=dict)
    """Each chunk's place in the pipeline, if it may not be that of an interleaved one."""
    weight_names: Mapping[Weight, str | None] = field(default_factory=dict)
    """Weights that the one-process model has under another name, or not at all."""
    parameters: Mapping[Weight, Callable[[], torch.Tensor]] = field(default_factory=dict)
    """How to get the parameter that the optimizer updates, where a module may show another."""
    gradient_routes: Mapping[Weight, RouteFinder] = field(default_factory=dict)
    """For weights whose gradients autograd does not deliver to their own parameters."""
    values: Mapping[Weight, ValueReader] = field(default_factory=dict)
    """For weights whose parameter is packed, padded or empty."""
    never_called: Collection[Node] = ()
    """Modules whose parents are known to use their weights without calling them."""
    uses: Mapping[Node, UseNamer] = field(default_factory=dict)
    """For modules that do several jobs, each of which gets rows of its own."""
    partial_calls: Mapping[Node, CallFilter] = field(default_factory=dict)
    """For modules whose work may be split over several calls."""
    without_pre_hooks: Collection[Node] = ()
    """Modules on which the framework allows no forward pre-hook."""
    attention: Mapping[Node, AttentionModule] = field(default_factory=dict)
    routers: Mapping[Node, Router] = field(default_factory=dict)
    expert_layout: str = ""
    """How experts are split, such as ``ep=8``. That cuts across the rank grid."""
    is_passive_hook: Callable[[object], bool] | None = None
    """Picks the framework's forward hooks that outputs have to be seen before."""
    data_groups: Sequence[dist.ProcessGroup] = ()
    """The groups over which gradients are reduced."""
    gradient_divisor: Callable[[int], float] | None = None
    """From the number of replicas, what the sum of their gradients is divided by."""
    expected_multiplier: Callable[[], float | None] | None = None
    """What weight gradients will probably be multiplied by after the first step's passes."""
    hides_gradients: bool = False
    """Whether ``.grad`` says nothing about the gradients accumulated so far."""
    alters_gradients: bool = False
    """Whether the optimizer is meant to get something other than what autograd has delivered."""
    splits_backward: bool = False
    """Whether a microbatch's backward pass comes in parts, which may visit a tensor twice."""


@dataclass(frozen=True)
class ModuleCall:
    """A tensor that goes into or comes out of a module."""

    node: Node
    is_input: bool
    suffix: str = ""
    """Empty for the first floating-point tensor; see :mod:`shardscope_hooks.outputs`."""
    tensor: torch.Tensor | None = None
    """None when the question is asked before the model has run."""
    first_input: torch.Tensor | None = None
    """Of the same call, if it is known."""


@dataclass(frozen=True)
class TensorDescription:
    """Of the tensor of a :class:`ModuleCall`."""

    role: Role = Role.UNKNOWN
    sharding: ShardingInfo = field(default_factory=ShardingInfo)
    gradient_sharding: ShardingInfo = field(default_factory=ShardingInfo)
    is_further_call: bool = False
    """Whether the one-process model would make this stage's calls and an earlier stage's too."""

    @classmethod
    def of(cls, sharding: ShardingInfo, role: Role = Role.UNKNOWN) -> TensorDescription:
        """For a tensor whose gradient inherits its sharding."""
        return cls(role, sharding, sharding)

    def __or__(self, other: TensorDescription) -> TensorDescription:
        return TensorDescription(
            other.role if self.role is Role.UNKNOWN else self.role,
            self.sharding | other.sharding,
            self.gradient_sharding | other.gradient_sharding,
            self.is_further_call or other.is_further_call,
        )


@dataclass(frozen=True)
class WeightDescription:
    sharding: ShardingInfo = field(default_factory=ShardingInfo)
    is_tied_copy: bool = False
    """Whether it is known to be a copy of an earlier stage's weight of the same name."""
    gradient_problem: str | None = None
    """Why its gradient cannot be read from the parameter, without help from its optimizer."""

    def __or__(self, other: WeightDescription) -> WeightDescription:
        return WeightDescription(
            self.sharding | other.sharding,
            self.is_tied_copy or other.is_tied_copy,
            self.gradient_problem or other.gradient_problem,
        )
