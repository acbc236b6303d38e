"""Compare what two ranks hold."""

from __future__ import annotations

from collections.abc import Iterator

from shardscope.core.layout import RankEvidence


def unequal_weights(one: RankEvidence, other: RankEvidence) -> list[str]:
    """The keys of the weights that both ranks hold, with different values."""
    return list(_unequal_weights(one, other))


def have_equal_weights(one: RankEvidence, other: RankEvidence) -> bool:
    return next(_unequal_weights(one, other), None) is None


def _unequal_weights(one: RankEvidence, other: RankEvidence) -> Iterator[str]:
    if one.weights is other.weights:  # Ranks that have sent the same get the very same object.
        return
    for key, weight in one.weights.items():
        if key in other.weights and not weight.values.is_near(other.weights[key].values):
            yield key


def have_equal_gradients(one: RankEvidence, other: RankEvidence) -> bool:
    """Whether the gradients are equal, as after averaging. Constant ones are no evidence."""
    are_equal = []
    for key, weight in one.weights.items():
        theirs = other.weights[key].gradient if key in other.weights else None
        if weight.gradient is not None and theirs is not None and weight.gradient.is_varied:
            are_equal.append(weight.gradient.is_near(theirs))
    return bool(are_equal) and all(are_equal)


def train_apart(one: RankEvidence, other: RankEvidence) -> bool:
    """Whether both ranks have gradients, but never for the same weight."""
    if one.weights is other.weights:
        return False
    ours = {key for key, weight in one.weights.items() if weight.gradient is not None}
    theirs = {key for key, weight in other.weights.items() if weight.gradient is not None}
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def have_equal_inputs(one: RankEvidence, other: RankEvidence) -> bool | None:
    """Whether two ranks were given the same batch. None if either's pass could not be seen."""
    inputs = [one.chunks[0].inputs, other.chunks[0].inputs]
    return None if None in inputs else inputs[0] == inputs[1]


def communicates_with(evidence: RankEvidence, rank: int) -> bool:
    """Whether a forward pass used a process group that has ``rank`` in it."""
    return any(rank in group for group in evidence.forward_groups)


def name_of(key: str) -> str:
    """A weight's name, without its chunk's index."""
    return key.partition("/")[2]
