"""The interface of an adapter. Each method's default means "I have nothing to say"."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from shardscope.capture.model import Chunk, Node, Weight
from shardscope.core.placement import Copies, ShardingInfo
from shardscope.group import Axes, ProcessGroup
from shardscope_hooks.probes import Context, Role


class Removable(Protocol):
    def remove(self) -> None: ...


@dataclass(frozen=True)
class Position:
    """This rank's place in the arrangement that all ranks have agreed on."""

    rank: int
    size: int
    cp: int
    pp: int
    stages: int
    tp_ranks: tuple[int, ...]
    data_ranks: tuple[int, ...]
    """The ranks along dp and cp together."""

    @property
    def tp(self) -> int:
        return len(self.tp_ranks)

    def whole_copy(self) -> Copies:
        ranks = self.data_ranks
        return Copies(ranks.index(self.rank), len(ranks), min(ranks), is_whole=True)

    def copies_of_shard(self, sharded_over: Iterable[int]) -> Copies | None:
        """For a tensor that is split among these ranks, and likewise in the rest of the data
        group. None if they do not tile that group in a regular way.
        """
        sharded_over = set(sharded_over)
        if len(sharded_over) == 1:
            return self.whole_copy()
        places = [place for place, rank in enumerate(self.data_ranks) if rank in sharded_over]
        if len(places) != len(sharded_over):
            return None
        count, stride = len(places), places[1] - places[0]
        block, offset = divmod(places[0], stride * count)
        regular = places == list(range(places[0], places[-1] + 1, stride)) and offset < stride
        if not regular or len(self.data_ranks) % (stride * count):
            return None
        first_holder = self.data_ranks[self.data_ranks.index(self.rank) - places[0]]
        return Copies(block * stride + offset, len(self.data_ranks) // count, first_holder)


@dataclass(frozen=True)
class Passage:
    """A tensor that goes into or comes out of a module, or its gradient."""

    node: Node
    kind: str
    suffix: str
    tensor: torch.Tensor | None
    """None when the question is asked before the model has run."""


class Adapter:
    """One framework's knowledge. The methods are in the order in which they are first called."""

    chunks: Sequence[Chunk]
    position: Position

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        """What the module wraps, if it is one of this framework's wrappers."""
        return None

    def key(self, owner: Node, key: str, member: object) -> str | None:
        """The one-process model's name for a child or a parameter, if it is another."""
        return None

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        """Look the model over. Raises ``ValueError`` for what cannot be watched."""
        self.chunks = chunks

    def axes(self) -> Axes:
        """The groups that the model shows."""
        return {}

    def check_found(self, axes: Axes) -> None:
        """Raise ``ValueError`` if what all adapters have found is not enough."""

    def check_given(self, group: ProcessGroup) -> None:
        """Raise ``ValueError`` if the model contradicts the user's group."""

    def stage(self, chunk: Chunk) -> int | None:
        """The chunk's place in the pipeline, if it is not that of an interleaved one."""
        return None

    def attach(self, contexts: Sequence[Context]) -> list[Removable]:
        """Add what hooks the framework needs. ``position`` is set from here on."""
        return []

    def role(self, passage: Passage) -> Role | None:
        return None

    def is_further_call(self, node: Node) -> bool | None:
        """Whether the one-process model would make this stage's calls and an earlier stage's."""
        return None

    def flow_spread(self, passage: Passage) -> ShardingInfo | None:
        return None

    def parameter(self, weight: Weight) -> torch.Tensor | None:
        """The parameter that the optimizer updates, if the module may be showing another."""
        return None

    def weight_spread(self, weight: Weight, kind: str) -> ShardingInfo | None:
        return None

    def is_tied_copy(self, weight: Weight) -> bool | None:
        return None

    def local(self, tensor: torch.Tensor, kind: str) -> tuple[torch.Tensor, ShardingInfo] | None:
        """For a tensor subclass that knows how it is spread: this rank's part, and how."""
        return None

    def compiled_spread(self, layout: str, kind: str) -> ShardingInfo | None:
        """The same, from the description that compiled code gives of such a tensor."""
        return None

    def reduces_gradients(self) -> bool | None:
        """Whether the pass that is starting will end in a reduction that all ranks join."""
        return None

    def data_factor(self) -> float | None:
        """What the sum of the replicas' gradients is divided by."""
        return None

    def late_factor(self, final: bool) -> float | torch.Tensor | None:
        """What weight gradients were divided by after the backward passes, or if not ``final``,
        what they are likely to be divided by.
        """
        return None

    def end_step(self) -> None:
        """Called after every step, measured or not."""


def is_a(thing: object, *names: str, package: str = "") -> bool:
    """Recognise an object by the name of its class or a base class, without importing it."""
    return any(
        cls.__name__ in names and cls.__module__.startswith(package) for cls in type(thing).__mro__
    )
