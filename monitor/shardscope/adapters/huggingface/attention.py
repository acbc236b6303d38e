"""The attention functions of transformers whose logits torch's own operators do not show.

``sdpa`` and most ``eager`` ones need nothing here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters.base import AttentionListener, named_arguments
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope_hooks.attachments import FunctionWrapper
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.arguments import local_parts, readable
from shardscope_hooks.attention.logits import Attention, Edit, Products, Window

_FLASH = "_flash_attention_forward"
_FLASH_ARGUMENTS = (
    "query_states",
    "key_states",
    "value_states",
    "attention_mask",
    "query_length",
    "is_causal",
)
_FLEX = "compile_friendly_flex_attention"
_EAGER = "eager_attention_forward"
_EAGER_ARGUMENTS = ("module", "query", "key", "value", "attention_mask", "scaling")


class AttentionFunctions:
    """Wraps those functions where the models look them up, until it is removed."""

    def __init__(self, modules: Sequence[nn.Module], listener: AttentionListener) -> None:
        self._listener = listener
        with_sinks = {type(own).__module__ for own in modules if hasattr(own, "sinks")}
        self._has_sinks = bool(with_sinks)
        files = {type(own).__module__ for own in modules}
        places = [
            *((file, _FLASH, self._flash) for file in files),
            ("transformers.integrations.flash_attention", _FLASH, self._flash),
            ("transformers.integrations.flex_attention", _FLEX, self._flex),
            # They append the sinks to the logits, and subtract the largest before the softmax.
            *((file, _EAGER, self._eager_with_sinks) for file in with_sinks),
        ]
        self._wrappers = []
        for file, name, around in places:
            if hasattr(sys.modules.get(file), name):
                self._wrappers.append(FunctionWrapper(sys.modules[file], name, around))

    def remove(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def _flash(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = named_arguments(_FLASH_ARGUMENTS, args, kwargs)
        with self._listener.described(functools.partial(_describe_flash, call)):
            return function(*args, **kwargs)

    def _flex(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = named_arguments(("query", "key"), args, kwargs)
        with self._listener.described(functools.partial(_describe_flex, call, self._has_sinks)):
            return function(*args, **kwargs)

    def _eager_with_sinks(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = named_arguments(_EAGER_ARGUMENTS, args, kwargs)
        with self._listener.described(functools.partial(_describe_eager, call)):
            return function(*args, **kwargs)


def _products(queries: Any, keys: Any, scale: float | None, position_dim: int) -> Products:
    queries, keys, _ = local_parts(queries, keys, position_dim=position_dim)
    queries, keys = (readable(own).transpose(position_dim, 2) for own in (queries, keys))
    return Products(queries, keys, scale)


def _sinks(sinks: Any) -> torch.Tensor | None:
    if sinks is None:
        return None
    return readable(local_part(sinks)).flatten()


def _describe_eager(call: dict[str, Any]) -> Attention:
    logits = _products(call["query"], call["key"], call["scaling"], position_dim=2)
    own_edits = []
    for mask in (call.get("position_bias"), call["attention_mask"]):
        if mask is not None:
            own_edits.append(edits.apply_mask(readable(mask)))
    return Attention(logits, own_edits, sinks=_sinks(call["module"].sinks))


def _describe_flex(call: dict[str, Any], has_sinks: bool) -> Attention:
    return Attention(
        _products(call["query"], call["key"], call.get("scale"), position_dim=2),
        edits.flex_edits(call.get("score_mod"), call.get("block_mask")),
        has_unknown_sinks=has_sinks,
    )


def _describe_flash(call: dict[str, Any]) -> Attention:
    scale = call.get("softmax_scale")
    logits = _products(call["query_states"], call["key_states"], scale, position_dim=1)
    batch, _, queries, keys = logits.shape
    own_edits = [edits.soft_cap(call["softcap"])] if call.get("softcap") else []
    own_edits += _padding_or_packing(call, batch, queries, keys)

    size = call.get("sliding_window")
    if not isinstance(size, tuple):  # A number includes the query's own position.
        size = (-1, -1) if size is None else (size - 1, size - 1)
    if call["is_causal"]:
        size = (size[0], 0)
    window = Window.of_flash_attention(size, offset=keys - queries)
    return Attention(logits, own_edits, window, _sinks(call.get("s_aux")))


def _padding_or_packing(call: dict[str, Any], batch: int, queries: int, keys: int) -> list[Edit]:
    """In the order in which transformers looks for them."""
    mask, positions = call["attention_mask"], call.get("position_ids")
    if mask is not None:
        is_padding = mask[:, :keys] == 0
        hidden = [is_padding[:, None, None, :]]
        if queries == keys:  # The kernel never gets the queries of padding.
            hidden.append(is_padding[:, None, :, None])
        return [edits.hide(own) for own in hidden]
    if call.get("cu_seq_lens_q") is not None and call.get("max_length_q") is not None:
        of_queries = edits.documents_of(batch * queries, call["cu_seq_lens_q"])
        of_keys = edits.documents_of(batch * keys, call["cu_seq_lens_k"])
        return [edits.within_documents(of_queries.view(batch, -1), of_keys.view(batch, -1))]
    if positions is not None and batch == 1 and positions.numel() == queries == keys:
        documents = (positions == positions.min()).view(1, -1).cumsum(dim=1)
        return [edits.within_documents(documents, documents)]
    return []
