"""What the fused attention kernel is held to: the whole matrix of logits, in float64."""

import math
import random

import torch
from torch.nn.attention.flex_attention import create_block_mask

from shardscope_hooks.attention import edits, fused
from shardscope_hooks.attention.logits import CAUSAL, Attention, Products, Window
from support.attention import per_query, products


def assert_same(results, logits, sinks=None):
    largest, entropies = (values.cpu().double() for values in results)
    has_keys = logits.amax(dim=-1) != -math.inf
    assert torch.equal(largest != -math.inf, has_keys)
    assert torch.equal(entropies != -math.inf, has_keys)
    actual = largest[has_keys], entropies[has_keys]
    torch.testing.assert_close(actual, per_query(logits, sinks), rtol=1e-5, atol=2e-5)


def random_call(draw, where):
    """An attention of any form that the kernel knows, with its logits and its sinks."""
    batch, key_heads, group = (draw.randint(1, 2) for _ in range(3))
    dtype, width = draw.choice(fused.DTYPES), draw.choice([8, 24, 64])
    longest = 70 if dtype is torch.float32 else 300
    length, key_length = draw.randint(1, longest), draw.randint(1, longest)
    queries = torch.randn(length, batch, key_heads * group, width).to(dtype).permute(1, 2, 0, 3)
    keys = torch.randn(batch, key_heads, key_length, width).to(dtype)
    logits, changes = products(queries, keys, 0.4), []

    if draw.random() < 0.3:
        cap = draw.choice([2.0, 50.0])
        logits, changes = cap * torch.tanh(logits / cap), [edits.SoftCap(cap)]
    shape = [draw.choice([1, size]) for size in logits.shape]
    is_hidden = (torch.rand(shape) < 0.3) | (torch.arange(shape[3]) < draw.randint(0, 140) - 70)
    bias = torch.randn(shape).to(dtype).masked_fill(is_hidden, draw.choice([-math.inf, -1e4]))
    form = draw.choice(["none", "hides", "shows", "adds"])
    if form != "none":
        masks = {"hides": (edits.Hide, is_hidden), "shows": (edits.Mask, ~is_hidden)}
        edit, tensor = masks.get(form, (edits.Mask, bias))
        changes.append(edit(tensor.to(where)))
        logits = (logits + bias if form == "adds" else logits).masked_fill(is_hidden, -math.inf)
    if draw.random() < 0.4:
        ours, theirs = ((torch.rand(batch, n) < 0.02).cumsum(1) - 1 for n in (length, key_length))
        is_other = (ours[:, None, :, None] != theirs[:, None, None]) | (theirs < 0)[:, None, None]
        changes.append(edits.Documents(ours.to(where), theirs.to(where)))
        logits = logits.masked_fill(is_other, -math.inf)

    before, after = draw.choice([None, 0, 5, 200]), draw.choice([None, 0, 0, 70])
    window = Window(before, after, draw.choice([0, key_length - length]))
    distances = torch.arange(key_length) - torch.arange(length)[:, None] - window.offset
    if before is not None:
        logits = logits.masked_fill(distances < -before, -math.inf)
    if after is not None:
        logits = logits.masked_fill(distances > after, -math.inf)
    sinks = 3 * torch.randn(key_heads * group) if draw.random() < 0.3 else None
    on_device = Products(queries.to(where), keys.to(where), 0.4)
    call = Attention(on_device, changes, window, None if sinks is None else sinks.to(where))
    return call, logits, sinks


def assert_reduces_any_form(kernel, calls):
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(calls):
        call, logits, sinks = random_call(draw, kernel.device.where)
        assert_same(kernel.reduce_attention(fused.as_fused(call)), logits, sinks)


def assert_reduces_extreme_logits(kernel):
    """One query has a NaN, one an infinity, one logits beyond float16, and one very low ones."""
    keys = torch.linspace(200, 300, 150).view(1, 1, -1, 1).repeat(1, 1, 1, 16).half()
    queries = torch.zeros(1, 1, 5, 16).half()
    queries[0, 0, :4, 0] = torch.tensor([math.nan, math.inf, 1000, -1000])
    where = kernel.device.where
    call = fused.as_fused(Attention(Products(queries.to(where), keys.to(where), 1.0)))
    largest, entropies = (values.cpu().flatten() for values in kernel.reduce_attention(call))
    expected = torch.tensor([math.nan, math.inf, 3e5, -2e5, 0])
    torch.testing.assert_close(largest, expected, equal_nan=True)
    expected = torch.tensor([math.nan, math.nan, 0, 0, math.log(150)])
    torch.testing.assert_close(entropies, expected, equal_nan=True)


def assert_reduces_flex_masks(kernel):
    where = kernel.device.where
    queries, keys = torch.randn(2, 2, 2, 150, 16).half()
    documents = (torch.arange(150) // torch.tensor([[40], [100]])).to(where)

    def packed(batch, head, query, key):
        return (documents[batch, query] == documents[batch, key]) & (key <= query)

    def by_head(batch, head, query, key):
        return abs(query - key) <= 3 + 50 * head

    for function in (packed, by_head):
        grid = torch.meshgrid(
            *(torch.arange(n, device=where) for n in (2, 2, 150, 150)), indexing="ij"
        )
        logits = products(queries, keys).masked_fill(~function(*grid).cpu(), -math.inf)
        mask = create_block_mask(function, 2, 2, 150, 150, where)
        call = Attention(Products(queries.to(where), keys.to(where)), edits.flex_edits(None, mask))
        assert_same(fused.reduce_with_flex_mask(call, kernel.reduce_attention), logits)


def causal_call(length, where="cpu", changes=(), window=CAUSAL):
    queries, keys = torch.randn(2, 1, 1, length, 16, device=where).half()
    return fused.as_fused(Attention(Products(queries, keys), changes, window))
