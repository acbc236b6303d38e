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
"""A function from a parameter to the values that this rank holds of it."""
UseNamer = Callable[[tuple[Any, ...], dict[str, Any]], str]
"""A function from a call's arguments to what the module is used for, or "" for its main use."""
CallFilter = Callable[[Any, bool, object], bool]
"""A function of a module, whether its input is meant, and its output. It says whether that tensor
belongs to the whole module, and not to a part of its work.
"""


class GradientRoute(NamedTuple):
    """Where autograd delivers a weight's gradient, and which part of it this rank keeps."""

    leaf: torch.Tensor
    part: slice | None = None
    """The weight's elements, if the leaf holds several weights."""
    kept_from: int = 0
    """Where the parameter's own gradient begins in the flattened weight."""


RouteFinder = Callable[[], GradientRoute | None]
"""A function that finds a weight's route, or None while the gradient cannot be followed."""


AttentionReader = Callable[[Any, tuple[Any, ...], dict[str, Any]], Describe | None]
"""A function from a module and its arguments to its attention, or to None if torch's own operators
will show that.
"""


@dataclass(frozen=True)
class AttentionModule:
    read: AttentionReader | None = None
    is_part_of_parent: bool = False
    """Whether the module does only a part of its parent's attention, whose name the row takes."""
    sharding: ShardingInfo = field(default_factory=ShardingInfo)


@dataclass(frozen=True)
class Router:
    """A module that chooses experts for tokens."""

    experts: int
    pick: Callable[[Any], torch.Tensor | None]
    """Picks the tensor of choices from the router's output. It has to work under ``torch.compile``.
    """
    count: Callable[[torch.Tensor, int], torch.Tensor] = count_choices
    """Counts each expert's tokens, from this rank's choices and the number of experts."""
    bias: tuple[Node, str] | None = None
    """The module and the attribute that hold the router's balancing bias."""
    sharding: ShardingInfo = field(default_factory=ShardingInfo)


ExpertParts = list[tuple[str, torch.Tensor]]
"""Tensors of an expert layer's call, each under the value of its ``members.Part``."""


@dataclass(frozen=True)
class ExpertTap:
    """A module whose call shows some parts of an expert layer's."""

    layer: Node
    """The module that the row is named after."""
    experts: int
    """The layer's number of experts, on all ranks together."""
    pick: Callable[[tuple[Any, ...], dict[str, Any], Any], ExpertParts]
    """Picks the parts from the arguments and the output. It has to work under ``torch.compile``."""
    local_experts: Callable[[int | None], range]
    """Gives the global numbers of the call's experts, from their count if the parts show that."""
    why_unseen: str = "its outputs are not where this release of shardscope expects them"
    is_first: bool = True
    is_last: bool = True
    """Whether the call's parts begin with this tap's, and whether they end with them."""
    sharding: ShardingInfo = field(default_factory=ShardingInfo)


class StackedExperts(NamedTuple):
    """A weight that holds several experts, one after the other."""

    experts: int
    """The layer's number of experts, on all ranks together."""
    local: range | None = None
    """This rank's experts. By default they are along dim 0, of which a DTensor may have a part."""


_BIASES = ("expert_bias", "expert_bias_E", "e_score_correction_bias", "balancing_biases")


def find_bias(router: Node) -> tuple[Node, str] | None:
    """Find a balancing bias among the buffers of a router or its layer. One that is a parameter has
    a row as a weight.
    """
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
    """The axes on which the user's ``group=`` has to agree with the framework."""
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
    """The routes of the gradients that autograd does not deliver to the weights' own parameters."""
    values: Mapping[Weight, ValueReader] = field(default_factory=dict)
    """Readers for the weights whose parameter is packed, padded or empty."""
    never_called: Collection[Node] = ()
    """Modules whose parents are known to use their weights without calling them."""
    uses: Mapping[Node, UseNamer] = field(default_factory=dict)
    """Modules that do several jobs, each of which gets rows of its own."""
    partial_calls: Mapping[Node, CallFilter] = field(default_factory=dict)
    """Modules whose work may be split over several calls."""
    without_pre_hooks: Collection[Node] = ()
    """Modules on which the framework allows no forward pre-hook."""
    without_hooks: Collection[Node] = ()
    """Modules that would compute other values if they had any hook."""
    attention: Mapping[Node, AttentionModule] = field(default_factory=dict)
    routers: Mapping[Node, Router] = field(default_factory=dict)
    expert_taps: Mapping[Node, ExpertTap] = field(default_factory=dict)
    stacked_experts: Mapping[Weight, StackedExperts] = field(default_factory=dict)
    expert_layout: str = ""
    """How experts are split, such as ``ep=8``. That cuts across the rank grid."""
    is_passive_hook: Callable[[object], bool] | None = None
    """Picks the framework's forward hooks that outputs have to be seen before."""
    data_groups: Sequence[dist.ProcessGroup] = ()
    """The groups over which gradients are reduced."""
    gradient_divisor: Callable[[int], float] | None = None
    """Maps the number of replicas to what the sum of their gradients is divided by."""
    expected_multiplier: Callable[[], float | None] | None = None
    """What weight gradients will probably be multiplied by after the first step's passes."""
    hides_gradients: bool = False
    """Whether ``.grad`` says nothing about the gradients accumulated so far."""
    omits_empty_gradients: bool = False
    """Whether ``.grad`` is None where this rank has no element of a weight, as under FSDP1."""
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
    """The end of the row's name; see :func:`shardscope_hooks.outputs.output_tensors`."""
    tensor: torch.Tensor | None = None
    """The tensor itself, or None if the model has not run yet."""
    first_input: torch.Tensor | None = None
    """The first input of the same call, if it is known."""


@dataclass(frozen=True)
class TensorDescription:
    """What a framework knows about the tensor of a :class:`ModuleCall`."""

    role: Role = Role.UNKNOWN
    sharding: ShardingInfo = field(default_factory=ShardingInfo)
    gradient_sharding: ShardingInfo = field(default_factory=ShardingInfo)
    is_further_call: bool = False
    """Whether the one-process model would make this stage's calls and an earlier stage's too."""

    @classmethod
    def of(cls, sharding: ShardingInfo, role: Role = Role.UNKNOWN) -> TensorDescription:
        """Describe a tensor whose gradient inherits its sharding."""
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
    """Whether the weight is known to be a copy of an earlier stage's weight of the same name."""
    gradient_problem: str | None = None
    """Why the gradient cannot be read from the parameter, without help from its optimizer."""

    def __or__(self, other: WeightDescription) -> WeightDescription:
        return WeightDescription(
            self.sharding | other.sharding,
            self.is_tied_copy or other.is_tied_copy,
            self.gradient_problem or other.gradient_problem,
        )
