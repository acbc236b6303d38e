"""The softmax module of Megatron's later releases, which differ in how they combine masks."""

import pytest

from test_megatron_attention import assert_logged, with_left_padding

pytestmark = pytest.mark.megatron_lm


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window_size", [None, (2, 0)], ids=str)
def test_left_padding_in_the_unfused_softmax(pretrain_ranks, tmp_path, window_size, has_sinks):
    [outcome] = pretrain_ranks(1, with_left_padding, tmp_path, window_size, has_sinks)
    assert_logged(tmp_path, *outcome.value)
