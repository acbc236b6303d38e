"""Attention logits and expert loads of an unsharded model, the slow and obvious way."""

import math

import torch


def products(queries, keys, scale=None):
    """All logits, from ``[batch, head, position, width]``."""
    keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    return queries.detach().double() @ keys.detach().double().mT * scale


def causal(logits):
    is_later = torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1)
    return logits.masked_fill(is_later, -math.inf)


def per_query(logits, sinks=None):
    """The largest logit and the entropy of each query that sees a key, flattened."""
    logits = logits.detach().double()
    largest = logits.max(dim=-1).values
    if sinks is not None:
        column = sinks.detach().double().view(-1, 1, 1).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, column], dim=-1)
    entropies = torch.special.entr(logits.softmax(dim=-1)).sum(dim=-1)
    has_keys = largest != -math.inf
    return largest[has_keys], entropies[has_keys]
