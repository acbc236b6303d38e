"""Find the token ids that an alert's position points to, among the inputs that were kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from shardscope.core import inputs, kinds
from shardscope.core.positions import Lead, Position, bracketed
from shardscope.core.report import Alert
from shardscope.core.rows import is_of_expert
from shardscope.storage.inputs import read_inputs
from shardscope.storage.reader import Store

_AROUND = 8
_NO_TOKENS = ("mask", "position", "type", "seq_len", "seqlens")
"""Parts of the names of integer arguments that hold something else."""


def describe_inputs(store: Store, alert: Alert) -> list[str]:
    """Lines on an alert's kept inputs: the token ids around its position, and what there is."""
    if alert.inputs_file is None:
        return []
    kept = read_inputs(store.folder, alert)
    lines = []
    name = _name_of_token_ids(kept.arrays)
    if name is not None:
        ids = kept.arrays[name]
        tp = 1 if store.layout is None else store.layout.tp
        lead = kept.lead or _lead_of(alert)
        readings = {} if lead is None else dict(_token_indices(lead, ids.shape, tp))
        # Without a further dim for its channels, a tensor may only happen to have the ids' shape.
        dims = len(lead.position.shape) if lead is not None and lead.position is not None else 0
        is_certain = len(readings) == 1 and dims > ids.ndim
        for index, condition in readings.items():
            lines.append(_tokens_around(name, ids, index))
            lines[-1] += "" if is_certain else f" (if {condition})"
    if kept.arrays:
        listing = [f"{name} {bracketed(array.shape)}" for name, array in kept.arrays.items()]
        lines.append(f"Run.inputs(alert) has {', '.join(listing)}")
    return lines + inputs.describe_left_out(kept)


def _name_of_token_ids(arrays: inputs.Arrays) -> str | None:
    for name, array in arrays.items():
        is_other = any(word in name.lower() for word in _NO_TOKENS)
        if array.dtype.kind in "iu" and array.ndim in (1, 2) and not is_other:
            return name
    return None


def _lead_of(alert: Alert) -> Lead | None:
    if alert.kind not in kinds.FLOWING or alert.position is None or alert.shape is None:
        return None
    position = Position(alert.position, alert.shape, in_whole=alert.global_position)
    return Lead(alert.name, min(alert.ranks, default=0), alert.microbatch, position)


def _token_indices(
    lead: Lead, ids: tuple[int, ...], tp: int
) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yield each index into the ids that a position may stand for, with the condition for it."""
    # An expert's tokens are those that were routed to it, from any sample.
    if lead.position is None or is_of_expert(lead.name):
        return
    position, shape = lead.position.in_whole or lead.position.element, lead.position.shape
    if not 0 < len(position) == len(shape) <= len(ids) + 1 or min(position) < 0:
        return
    shards = (1,) if lead.position.in_whole is None else (1, tp)

    def fits(lengths: tuple[int, ...]) -> bool:
        if len(shape) < len(lengths):
            return False
        return all(
            index < length and length in [size * count for count in shards]
            for index, size, length in zip(position, shape, lengths, strict=False)
        )

    if fits(ids):
        yield position[: len(ids)], "the tensor is [batch, sequence, ...]"
    if len(ids) == 2 and fits(ids[::-1]):
        yield (position[1], position[0]), "the tensor is [sequence, batch, ...]"
    elif len(ids) == 2 and len(shape) < 3 and not fits(ids) and fits((ids[0] * ids[1],)):
        yield divmod(position[0], ids[1]), "its tokens are flattened sample by sample"
        yield divmod(position[0], ids[0])[::-1], "its tokens are flattened position by position"


def _tokens_around(name: str, ids: npt.NDArray[Any], index: tuple[int, ...]) -> str:
    *sample, token = index
    sequence = np.asarray(ids[tuple(sample)])
    start, stop = max(token - _AROUND, 0), min(token + _AROUND + 1, len(sequence))
    words = [str(number) for number in sequence[start:stop].tolist()]
    words[token - start] = f">{words[token - start]}<"
    return f"{name}{bracketed([*sample, f'{start}:{stop}'])} = {' '.join(words)}"
