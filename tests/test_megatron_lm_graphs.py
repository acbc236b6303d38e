"""``--optimizer-cuda-graph``, whose wrapper takes the place of ``step`` after ``watch``."""

import contextlib
from unittest import mock

import pytest
import torch

import shardscope
from support.reference import assert_matches, read_scalars
from test_megatron import build, unsharded

pytestmark = pytest.mark.megatron_lm
STEPS = 4


def with_a_graphed_optimizer(logdir):
    run = build()
    from megatron.core.optimizer.optimizer_cuda_graph import OptimizerCudaGraphWrapper

    optimizer_class, step = type(run.optimizer), type(run.optimizer).step

    @contextlib.contextmanager
    def capture(*args, **kwargs):  # Adam on a CPU cannot be captured, so a replay calls it.
        with mock.patch.object(optimizer_class, "step", return_value=(True, None, None)):
            yield

    torch.cuda.graph, torch.cuda.graph_pool_handle = capture, object
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, strict=True):
        torch.cuda.CUDAGraph = lambda: mock.Mock(replay=lambda: step(run.optimizer))
        run.optimizer.step = OptimizerCudaGraphWrapper(run.optimizer.step, 1)
        for _ in range(STEPS):
            run.train_step()
    assert isinstance(run.optimizer.step, OptimizerCudaGraphWrapper)
    assert OptimizerCudaGraphWrapper.cuda_graph is not None


def test_logging_goes_on_when_the_step_is_only_replayed(megatron_ranks, tmp_path):
    megatron_ranks(2, with_a_graphed_optimizer, tmp_path)
    expected = megatron_ranks(1, unsharded, STEPS, False, microbatches=4)[0].value
    assert_matches(read_scalars(tmp_path), expected, noise=1e-7)
