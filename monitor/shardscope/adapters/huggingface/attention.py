"""The attention functions of transformers: eager, FlashAttention and FlexAttention.

``sdpa`` needs nothing here, since torch's dispatcher shows its calls.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from shardscope import patches
from shardscope.adapters.base import AttentionListener, named_arguments
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope_hooks import private_compiler
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.arguments import local_parts, readable
from shardscope_hooks.attention.logits import Attention, Edit, Products, Window
from shardscope_hooks.attention.unfused import LogitTracker
from shardscope_hooks.tensors import Unmeasurable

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
"""A file with several such functions gives them prefixes, such as ``vision_``."""


class AttentionFunctions:
    """Wraps the attention functions where the models look them up, until it is removed."""

    def __init__(self, modules: Sequence[nn.Module], listener: AttentionListener) -> None:
        self._listener = listener
        self._has_sinks = any(hasattr(module, "sinks") for module in modules)
        places = [
            ("transformers.integrations.flash_attention", _FLASH, self._flash),
            ("transformers.integrations.flex_attention", _FLEX, self._flex),
        ]
        # A subclass may inherit its forward, which looks the functions up in the base's file.
        for file in {cls.__module__ for module in modules for cls in type(module).__mro__}:
            places.append((file, _FLASH, self._flash))
            for name, value in getattr(sys.modules.get(file), "__dict__", {}).items():
                is_eager_attention = name.endswith(_EAGER) and callable(value)
                # Following the operations of a compiled function would compile it again.
                if is_eager_attention and not private_compiler.is_compiled(value):
                    places.append((file, name, self._eager))
        self._wrappers = patches.transformers_attention(places)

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

    def _eager(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._listener.may_measure():
            self._listener.see_attention(_not_followed)  # The module's calls are still numbered.
            return function(*args, **kwargs)
        module = named_arguments(("module",), args, kwargs).get("module")
        with LogitTracker(self._listener.see_attention, getattr(module, "sinks", None)) as tracker:
            result = function(*args, **kwargs)
        tracker.finish()
        return result


def _not_followed() -> Attention:
    raise Unmeasurable("its eager attention function was not followed at this step")


def _products(queries: Any, keys: Any, scale: float | None, position_dim: int) -> Products:
    queries, keys, _ = local_parts(queries, keys, position_dim=position_dim)
    queries, keys = (readable(tensor).transpose(position_dim, 2) for tensor in (queries, keys))
    return Products(queries, keys, scale)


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
    logit_edits: list[Edit] = [edits.SoftCap(call["softcap"])] if call.get("softcap") else []
    logit_edits += _padding_or_packing(call, batch, queries, keys)

    size = call.get("sliding_window")
    if size is None:
        size = (-1, -1)
    elif not isinstance(size, tuple):  # A number includes the query's own position.
        size = (size - 1, size - 1)
    if call["is_causal"]:
        size = (size[0], 0)
    window = Window.of_flash_attention(size, offset=keys - queries)
    sinks = call.get("s_aux")
    if sinks is not None:
        sinks = readable(local_part(sinks)).flatten()
    return Attention(logits, logit_edits, window, sinks)


def _padding_or_packing(call: dict[str, Any], batch: int, queries: int, keys: int) -> list[Edit]:
    """The edits for padding or packing, tried in the same order as transformers tries them."""
    mask, positions = call["attention_mask"], call.get("position_ids")
    if mask is not None:
        is_padding = mask[:, :keys] == 0
        if queries == keys:  # The kernel never gets the queries of padding.
            return [edits.without_padding(is_padding, is_padding)]
        return [edits.Hide(is_padding[:, None, None, :])]
    if call.get("cu_seq_lens_q") is not None and call.get("max_length_q") is not None:
        query_documents = edits.documents_of(batch * queries, call["cu_seq_lens_q"]).view(batch, -1)
        key_documents = edits.documents_of(batch * keys, call["cu_seq_lens_k"]).view(batch, -1)
        return [edits.Documents(query_documents, key_documents)]
    if positions is not None and batch == 1 and positions.numel() == queries == keys:
        documents = (positions == positions.min()).view(1, -1).cumsum(dim=1)
        return [edits.Documents(documents, documents)]
    return []
