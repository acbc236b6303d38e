"""Logits that are reduced block by block give what the whole matrix does."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from shardscope_hooks.attention import arguments, edits, reduction
from shardscope_hooks.attention.logits import CAUSAL, Attention, Products, Scores, Window
from support.attention import per_query, products


def assert_reduces_to(attention, logits, sinks=None):
    largest, entropies = reduction.reduce_logits(attention, with_entropies=True)
    has_keys = largest != -math.inf
    assert torch.equal(has_keys, entropies != -math.inf)
    expected = per_query(logits, sinks)
    torch.testing.assert_close((largest[has_keys].double(), entropies[has_keys].double()), expected)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


@settings(max_examples=150)
@given(
    sizes=st.tuples(*[st.integers(1, 3)] * 3, *[st.integers(1, 9)] * 2),
    window=st.builds(Window, *[st.none() | st.integers(0, 4)] * 2, st.integers(-3, 3)),
    block_size=st.builds(reduction._BlockSize, st.sampled_from([1, 30, 300]), st.integers(1, 5)),
    mask_dims=st.tuples(*[st.booleans()] * 4),
    has_sinks=st.booleans(),
)
def test_any_blocks_window_mask_and_groups(sizes, window, block_size, mask_dims, has_sinks):
    batch, key_heads, group, length, key_length = sizes
    queries, keys = draw(batch, key_heads * group, length, 4), draw(batch, key_heads, key_length, 4)
    logits = 2 * torch.tanh(products(queries, keys, 0.7) / 2)
    mask_shape = [
        size if is_full else 1 for size, is_full in zip(logits.shape, mask_dims, strict=True)
    ]
    is_hidden = torch.rand(mask_shape) < 0.3
    for query in range(length):
        for key in range(key_length):
            distance = key - (query + window.offset)
            is_early = window.before is not None and distance < -window.before
            if is_early or (window.after is not None and distance > window.after):
                logits[:, :, query, key] = -math.inf
    sinks = draw(key_heads * group) if has_sinks else None

    logit_edits = [edits.SoftCap(2), edits.Hide(is_hidden)]
    attention = Attention(Products(queries, keys, 0.7), logit_edits, window, sinks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction, "_ON_CPU", block_size)
        assert_reduces_to(attention, logits.masked_fill(is_hidden, -math.inf), sinks)


@pytest.mark.parametrize(
    ("of_queries", "of_keys", "of_mask"),
    [
        ((), (), (5, 6)),
        ((3,), (3,), (3, 1, 6)),
        ((2, 3), (1, 1), (6,)),
        ((2, 1), (2, 3), (2, 1, 5, 6)),
        ((2, 2, 3), (2, 2, 1), (2, 1, 1, 5, 6)),
    ],
)
def test_fused_attention_broadcasts_as_torch_does(of_queries, of_keys, of_mask):
    queries, keys, bias = draw(*of_queries, 5, 4), draw(*of_keys, 6, 4), draw(*of_mask)
    attention = arguments.of_fused_attention(queries, keys, bias, False, None)
    assert_reduces_to(attention, queries @ keys.mT / 2 + bias)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_a_query_whose_keys_are_all_masked_has_no_value(fill):
    queries, keys = draw(1, 2, 4, 4), draw(1, 2, 4, 4)
    is_hidden = torch.ones(4, 4, dtype=torch.bool).triu(0)
    logits = products(queries, keys)
    mask = torch.zeros(4, 4).masked_fill(is_hidden, fill)
    for attention in (
        arguments.of_fused_attention(queries, keys, mask, False, None),
        arguments.of_scores(logits, mask),
    ):
        assert_reduces_to(attention, logits.masked_fill(is_hidden, -math.inf))


def test_packed_documents_see_neither_each_other_nor_their_padding():
    lengths, starts = torch.tensor([0, 2, 5]), torch.tensor([0, 3, 7])
    assert edits.documents_of(6, lengths).tolist() == [[0, 0, 1, 1, 1, -1]]
    documents = edits.documents_of(7, lengths, starts)
    assert documents.tolist() == [[0, 0, -1, 1, 1, 1, -1]]

    scores = draw(1, 2, 7, 7)
    logits = torch.full_like(scores, -math.inf)
    for document in (slice(0, 2), slice(3, 6)):
        logits[..., document, document] = scores[..., document, document]
    attention = Attention(Scores(scores), [edits.Documents(documents, documents)])
    assert_reduces_to(attention, logits)


def test_the_functions_and_tiles_of_flex_attention(monkeypatch):
    monkeypatch.setattr(reduction, "_ON_CPU", reduction._BlockSize(24, 3))
    scores, slopes = draw(2, 2, 8, 8), draw(2)
    documents = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1, 1]])

    def alibi(score, batch, head, query, key):
        return score + slopes[head] * (key - query)

    def same_document(batch, head, query, key):
        return documents[batch, query] == documents[batch][key]

    mask = create_block_mask(same_document, 2, None, 8, 8, "cpu")
    distances = torch.arange(8) - torch.arange(8)[:, None]
    logits = scores + slopes[:, None, None] * distances
    logits = logits.masked_fill(documents[:, None, :, None] != documents[:, None, None], -math.inf)
    assert_reduces_to(Attention(Scores(scores), edits.flex_edits(alibi, mask)), logits)

    counts, tiles = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 0], [1, 0]]]]).int()
    diagonal = BlockMask.from_kv_blocks(counts, tiles, BLOCK_SIZE=4)
    logits = scores.masked_fill(torch.block_diag(*torch.ones(2, 4, 4)) == 0, -math.inf)
    assert_reduces_to(Attention(Scores(scores), edits.flex_edits(None, diagonal)), logits)


def test_a_nan_shows_only_in_the_queries_that_see_it():
    scores = torch.zeros(1, 1, 3, 3)
    scores[..., 2] = math.nan
    for values in reduction.reduce_logits(
        Attention(Scores(scores), window=CAUSAL), with_entropies=True
    ):
        assert values.isnan().flatten().tolist() == [False, False, True]


def test_logits_that_are_beyond_their_own_type_are_computed_in_float32():
    queries = torch.full((1, 1, 1, 1), 300, dtype=torch.float16)
    with torch.autocast("cpu"):
        result = reduction.reduce_logits(Attention(Products(queries, queries)), with_entropies=True)
    assert (result.largest_logits.item(), result.entropies.item()) == (90000, 0)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "it waits for the device"
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(("length", "key_length"), [(2048, 2048), (1, 2048)])
def test_no_tensor_is_larger_than_a_block(length, key_length):
    queries = torch.randn(2, 4, length, 64).bfloat16()
    keys = torch.randn(2, 2, key_length, 64).bfloat16()
    padding = torch.ones(2, 1, 1, key_length, dtype=torch.bool)
    with Allocations() as allocations:
        attention = arguments.of_fused_attention(queries, keys, padding, length > 1, None)
        reduction.reduce_logits(attention, with_entropies=True)
    assert 0 < allocations.largest <= reduction._ON_CPU.logits
