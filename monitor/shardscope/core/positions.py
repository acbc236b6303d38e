"""Where in a tensor a NaN or a spike lies, and the words for that."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace


class Extent(str, enum.Enum):
    """What holds all of a tensor's non-finite elements, or else most of its sum of squares."""

    ELEMENT = "element"
    TOKEN = "token"
    CHANNEL = "channel"
    ALL = "all"
    SPREAD = "spread"
    """It is more than one token or one channel."""
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Position:
    """The first non-finite element of a tensor on one rank, or else its largest."""

    element: tuple[int, ...]
    shape: tuple[int, ...]
    extent: Extent = Extent.UNKNOWN
    split_dim: int | None = None
    """The dim along which the tensor-parallel ranks hold the tensor's shards in order, if known."""
    in_whole: tuple[int, ...] | None = None
    """The element's index in the unsharded tensor, if the rank holds a shard and that is known."""

    def as_shard(self, number: int) -> Position:
        """The position in one of some equal shards, with its index in the whole if that follows."""
        if self.in_whole is not None or self.split_dim is None:
            return self
        in_whole = list(self.element)
        in_whole[self.split_dim] += number * self.shape[self.split_dim]
        return replace(self, in_whole=tuple(in_whole))


@dataclass(frozen=True)
class Lead:
    """Where in the batch an alert points, through a tensor that has a value for each token."""

    name: str
    rank: int
    microbatch: int | None
    position: Position | None


def describe(position: Position, *, is_nonfinite: bool, has_tokens: bool, owner: str = "") -> str:
    """A sentence on a position. ``owner`` names the rank's part, as in ``rank 1's shard``."""
    which = "first such" if is_nonfinite else "largest"
    within = f"{owner}, of shape" if owner else "shape"
    text = f"Its {which} element is at {bracketed(position.element)}"
    text += f" of {within} {bracketed(position.shape)}"
    if position.in_whole is not None:
        text += f", which is {bracketed(position.in_whole)} of the joined shards"
    extent = _describe_extent(position, has_tokens)
    if not extent:
        return text
    return f"{text}, and the {'fault' if is_nonfinite else 'jump'} is in {extent}"


def bracketed(items: Sequence[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _describe_extent(position: Position, has_tokens: bool) -> str:
    *leading, last = position.element
    # The last dim of an image is not its channels.
    token, channel = ("token", "channel") if has_tokens and len(leading) < 3 else ("row", "column")
    return {
        Extent.ELEMENT: "one element",
        Extent.TOKEN: f"one {token}, {bracketed([*leading, ':'])}",
        Extent.CHANNEL: f"one {channel}, {bracketed([':'] * len(leading) + [last])}",
        Extent.ALL: "all of the tensor",
        Extent.SPREAD: f"several {token}s and {channel}s" if leading else "several elements",
        Extent.UNKNOWN: "",
    }[position.extent]
