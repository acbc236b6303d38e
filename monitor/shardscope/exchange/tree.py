"""Arrange the members of a channel as a tree, so that each talks to only a few others.

Members are numbered from the root, which is 0. A subtree is a range of numbers, and the first of
them is its own root. So neighbouring ranks, which share a host, mostly talk to each other.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

CHILDREN = 4
"""A member is in two groups of 5, and has a socket for each other member and one to listen on.
That makes 10 for a channel, and 40 for a rank whose two channels are being formed anew."""
MAX_FLAT = 8
"""Up to so many members, all are children of the root."""


class Family(NamedTuple):
    """A parent and its children. They form one gloo group, in which the parent is first."""

    parent: int
    subtrees: list[range]
    """Of each child, the largest first."""

    @property
    def members(self) -> list[int]:
        return [self.parent, *(subtree.start for subtree in self.subtrees)]


def families_of(member: int, size: int) -> tuple[Family | None, Family | None]:
    """The family in which a member is a child, and the one in which it is the parent."""
    children = size - 1 if size <= MAX_FLAT else CHILDREN
    above = None
    family = _family(range(size), children)
    while family.parent != member:
        above = family
        [subtree] = [subtree for subtree in family.subtrees if member in subtree]
        family = _family(subtree, children)
    return above, family if family.subtrees else None


def _family(subtree: range, most_children: int) -> Family:
    descendants = len(subtree) - 1
    children = min(most_children, descendants)
    starts = [subtree.start + 1]
    for child in range(children):
        size, larger = divmod(descendants, children)
        starts.append(starts[-1] + size + (child < larger))
    return Family(subtree.start, [range(*ends) for ends in itertools.pairwise(starts)])
