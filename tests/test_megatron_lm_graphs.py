"""``--optimizer-cuda-graph``, whose wrapper takes the place of ``step`` after ``watch``."""

import contextlib
from unittest import mock

import pytest
import torch

from support.pretraining import TP, in_loop, own_scalars, warnings_of
from support.reference import assert_matches

pytestmark = pytest.mark.megatron_lm


def with_a_graphed_optimizer(logdir, flags):
    """Adam on a CPU cannot be captured, so a replay calls it, behind the monitor's back."""
    replays = []
    norm = torch.zeros(1)  # A captured step returns tensors, which each replay fills anew.

    def stand_in_for_cuda(chunks, optimizer):
        optimizer_class, step = type(optimizer), type(optimizer).step
        for group in optimizer.param_groups:
            group["capturable"] = False

        @contextlib.contextmanager
        def capture(*args, **kwargs):
            with mock.patch.object(optimizer_class, "step", return_value=(True, norm, 0)):
                yield

        def replay():
            replays.append(step(optimizer))
            norm.fill_(replays[-1][1])

        torch.cuda.graph, torch.cuda.graph_pool_handle = capture, object
        torch.cuda.CUDAGraph = lambda: mock.Mock(replay=replay)

    flags += " --optimizer-cuda-graph --cuda-graph-warmup-steps 1"
    in_loop("watched", logdir, flags, prepare=stand_in_for_cuda)
    return len(replays)


def test_logging_goes_on_when_the_step_is_only_replayed(pretrain_ranks, tmp_path):
    outcomes = pretrain_ranks(2, with_a_graphed_optimizer, tmp_path, f"--train-iters 4 {TP}")
    assert [outcome.value for outcome in outcomes] == [3, 3]
    assert not warnings_of(outcomes)
    expected = pretrain_ranks(1, in_loop, "reference", "--train-iters 4")[0].value
    assert_matches(own_scalars(tmp_path), expected, noise=1e-7)
