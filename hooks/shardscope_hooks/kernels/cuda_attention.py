"""The launch of the fused attention kernel. Importing this module needs Triton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from shardscope_hooks.attention.edits import Hide
from shardscope_hooks.attention.fused import FusedCall
from shardscope_hooks.attention.logits import PerQuery
from shardscope_hooks.kernels import attention_program as program
from shardscope_hooks.kernels.cuda_programs import is_interpreted

_NO_LIMIT = 1 << 29


class Launch(NamedTuple):
    programs: int
    arguments: list[Any]
    constants: dict[str, Any]
    options: dict[str, int]


def reduce_logits(call: FusedCall, switches: Sequence[torch.Tensor]) -> PerQuery:
    """Launch on the current stream. Each variant is compiled at its first use."""
    queries = call.logits.queries
    largest, entropies = queries.new_empty((2, *queries.shape[:3]), dtype=torch.float32)
    programs, arguments, constants, options = launch_for(call, switches, largest, entropies)
    program.reduce_logits[(programs,)](*arguments, **constants, **options)
    return PerQuery(largest, entropies)


def launch_for(
    call: FusedCall,
    switches: Sequence[torch.Tensor],
    largest: torch.Tensor,
    entropies: torch.Tensor,
) -> Launch:
    logits, window = call.logits, call.window
    queries, keys = logits.queries, logits.keys
    batch, heads, query_count, key_count = logits.shape
    width = queries.shape[3]
    columns = max(16, triton.next_power_of_2(width))
    # The queries and two tiles of keys have to fit into 64 kB of shared memory.
    row_bytes = columns * queries.element_size()
    query_block, key_block = (128, 64) if row_bytes <= 256 else (64, 32)
    if queries.dtype is torch.float32:  # It has no tensor cores, and takes far more registers.
        query_block, key_block = 32, 16

    first_switch, second_switch, *_ = (*(switch.data_ptr() for switch in switches), 0, 0)
    nearest = -_NO_LIMIT if window.before is None else window.offset - window.before
    farthest = _NO_LIMIT if window.after is None else window.offset + window.after
    scale = width**-0.5 if logits.scale is None else logits.scale
    arguments: list[Any] = [first_switch, second_switch, heads, logits.heads_per_key, query_count]
    arguments += [max(nearest, -_NO_LIMIT), min(farthest, _NO_LIMIT), key_count]
    arguments += [float(scale), float(call.cap or 0), largest, entropies]
    arguments += [queries, *queries.stride(), keys, *keys.stride()]

    # An absent tensor has a stand-in, which is never read.
    mask, mask_kind = largest[..., :1, None], program.NO_MASK
    if call.mask is not None:
        mask, mask_kind = call.mask.tensor, program.ADDS
    if call.mask is not None and mask.dtype is torch.bool:
        mask = mask.view(torch.uint8)
        mask_kind = program.HIDES if isinstance(call.mask, Hide) else program.SHOWS
    arguments += [mask, *mask.expand(logits.shape).stride()]
    sinks = largest[..., None] if call.sinks is None else call.sinks
    arguments += [sinks, *sinks.expand(batch, heads, query_count, 1).stride()[:3]]
    if call.documents is None:
        arguments += [largest, 0, largest, 0]
    else:
        for documents in (call.documents.of_queries, call.documents.of_keys):
            documents = documents.to(torch.int32).contiguous().expand(batch, -1)
            arguments += [documents, documents.stride(0)]

    constants = {
        "WIDTH": width,
        "COLUMNS": columns,
        "QUERIES": query_block,
        "KEYS": key_block,
        "CAP": call.cap is not None,
        "DOCUMENTS": call.documents is not None,
        "MASK": mask_kind.value,
        "SINKS": call.sinks is not None,
        "WIDENS": is_interpreted(),
    }
    options = {
        "num_warps": 8 if query_block == 128 else 4,
        "num_stages": 2,
        "enable_fp_fusion": True,
    }
    programs = batch * heads * triton.cdiv(query_count, query_block)
    return Launch(programs, arguments, constants, options)
