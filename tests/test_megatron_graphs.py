"""Megatron's own graph code, on the simulated GPU, gives the eager one-process numbers."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import shardscope
from support import simulated_gpu
from support.reference import assert_matches, read_scalars
from test_megatron import EXTRA_KINDS, build, unsharded

STEPS = 3
KINDS = ["activation", "activation_grad", "weight", "weight_grad", "expert_load", *EXTRA_KINDS]


@contextlib.contextmanager
def on_simulated_gpu(**settings):
    """Models that are built within this have these settings."""
    from megatron.core.tensor_parallel import random

    import megatron_gpt

    usual = megatron_gpt._transformer_config
    with pytest.MonkeyPatch.context() as patch, simulated_gpu.installed(patch):
        patch.setattr(
            megatron_gpt,
            "_transformer_config",
            lambda layout: dataclasses.replace(usual(layout), **settings),
        )
        # All of this is about random numbers and memory, of which the simulation needs none.
        from megatron.core.transformer import cuda_graphs

        tracker = mock.Mock(is_inference_rng_tracker=True)
        patch.setattr(cuda_graphs, "get_cuda_rng_tracker", lambda: tracker)
        # Without TransformerEngine, the first input is overwritten before its backward pass.
        patch.setattr(cuda_graphs.TensorReusePool, "insert", lambda pool, tensor: None)
        patch.setattr(cuda_graphs, "get_all_rng_states", dict)
        patch.setattr(random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
        patch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
        patch.setattr(torch.cuda, "memory_stats", lambda: mock.MagicMock(__getitem__=lambda *_: 0))
        patch.setattr(torch.cuda, "set_stream", lambda stream: None)
        patch.setattr(torch.cuda, "default_stream", lambda: None)
        patch.setattr(torch.cuda, "Event", mock.Mock)
        yield


def train(run, logdir):
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, kinds=KINDS, strict=True):
        for _ in range(STEPS):
            run.train_step()


def with_local_graphs(logdir, **fields):
    with on_simulated_gpu(cuda_graph_impl="local", deallocate_pipeline_outputs=False):
        from megatron.core.transformer.cuda_graphs import _CudagraphGlobalRecord

        train(build(**fields), logdir)
        assert _CudagraphGlobalRecord.cudagraph_created


def with_moe_layers_in_three_parts(logdir, **fields):
    """As under partial graphs, which in this release work only in a Mamba stack."""
    run = build(**fields)
    from megatron.core.transformer.transformer_layer import MoETransformerLayer

    for layer in run.model[0].module.decoder.layers:
        layer.__class__ = MoETransformerLayer
        vars(layer).update(
            use_partial_cudagraphs=True, moe_layer_recompute=False, token_dispatcher_attrs={}
        )
        layer.mlp.token_dispatcher.cudagraph_attrs = []
    train(run, logdir)


def with_one_graph_for_all_passes(logdir, **fields):
    with on_simulated_gpu():
        from megatron.core import full_cuda_graph

        import megatron_gpt

        full_cuda_graph.get_all_rng_states = dict
        passes = megatron_gpt.get_forward_backward_func
        run = build(**fields)
        graphed = full_cuda_graph.FullCudaGraphWrapper(passes(), cuda_graph_warmup_steps=1)
        megatron_gpt.get_forward_backward_func = lambda: graphed
        train(run, logdir)
        assert graphed.cuda_graph["training"].operations


def with_transformer_engines_replay(logdir):
    with on_simulated_gpu():
        run = build()
        run.config.cuda_graph_impl, run.config.cuda_graph_scope = "transformer_engine", []
        run.model[0].module.decoder.cuda_graphs = []
        for layer in run.model[0].module.decoder.layers:
            # The real method needs TransformerEngine. Like it, this never calls the layer.
            type(layer)._te_cuda_graph_replay = lambda self, *a, **k: self.forward(*a, **k)
            layer.cuda_graphs = ["captured"]
        train(run, logdir)


@pytest.mark.parametrize(
    ("size", "job", "settings"),
    [
        (1, with_local_graphs, {}),
        (2, with_local_graphs, {"tp": 2}),
        (2, with_local_graphs, {"pp": 2}),
        (1, with_moe_layers_in_three_parts, {"moe": True}),
        (2, with_one_graph_for_all_passes, {"tp": 2}),
        (1, with_transformer_engines_replay, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_row_equals_the_eager_one(megatron_ranks, tmp_path, size, job, settings):
    outcomes = megatron_ranks(size, job, tmp_path, **settings)
    expected = megatron_ranks(1, unsharded, STEPS, True, moe="moe" in settings)[0].value
    withheld = {(row.kind, row.name) for row in shardscope.load(tmp_path).rows if row.reason}
    assert all(kind == "input_grad" for kind, _ in withheld)  # Partial sums.
    assert_matches(
        read_scalars(tmp_path),
        expected,
        without=lambda *row: row in withheld,
        tolerance=1e-3,
        noise=1e-6,
    )
    assert all("partial sum" in text for outcome in outcomes for text in outcome.warnings)


def with_padded_experts(logdir, setting):
    run = build(moe=True)
    setattr(run.config, setting, 1)
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, strict=True):
        run.train_step()


def test_tensors_in_an_experts_fixed_buffer_are_left_out(megatron_ranks, tmp_path):
    megatron_ranks(1, with_padded_experts, tmp_path, "moe_expert_rank_capacity_factor")
    for row in shardscope.load(tmp_path).rows:
        is_padded = ".experts" in row.name and row.kind.startswith("activation")
        assert is_padded == ("fixed size" in (row.reason or ""))


def with_a_compiled_module(logdir):
    run = build()
    torch.compiler.set_stance("default")
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, kinds=KINDS, strict=True):
        final = run.model[0].module.decoder.final_layernorm
        outer = torch.compile(lambda x: final(x) * 2, backend="aot_eager", fullgraph=True)
        outer(torch.ones(3, 32, requires_grad=True)).sum().backward()
        run.optimizer.step()


def test_what_stands_in_for_a_pre_hook_compiles_without_a_break(megatron_ranks, tmp_path):
    megatron_ranks(1, with_a_compiled_module, tmp_path)
    assert read_scalars(tmp_path)[1]["input.mean/decoder.final_layernorm"] == 1
