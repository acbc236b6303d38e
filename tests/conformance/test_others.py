"""Libraries of tensor-parallel layers, wrappers around the loop, and quantised weights."""

import pytest
import torch
import torch.distributed as dist
from one_process import (
    VOCABULARY,
    TinyModel,
    assert_same_weights,
    for_long,
    gather_shards,
    loss_from_logits,
    measure,
    microbatches,
    set_launcher_variables,
    sgd,
    split_dim,
    train,
    trainable,
    whole_weights,
)
from torch import nn

import shardscope
from support.conformance import assert_conforms, assert_long_run_is_quiet
from support.ranks import Ranks

WIDTH, HIDDEN = 8, 16
CLIP = 0.1


@pytest.fixture(scope="module")
def pool():
    ranks = Ranks(
        "fairscale.nn.model_parallel",
        "colossalai_on_cpu",
        "accelerate",
        "lightning.fabric",
        "bitsandbytes",
    )
    yield ranks
    ranks.close()


def in_one_process(count, **options):
    model = TinyModel(WIDTH, HIDDEN)
    return measure(model, sgd(model.parameters()), loss_from_logits, microbatches(count), **options)


# Tensor-parallel layers


def train_tensor_parallel(logdir, model, tp_group, dp_group):
    """Give ``model`` its shards of the whole model's weights, train it, and gather them again."""
    whole = TinyModel(WIDTH, HIDDEN).state_dict()
    for name, shard in model.named_parameters():
        values = whole[name]
        dim = split_dim(shard, values)
        if dim is not None:
            values = values.chunk(tp_group.size(), dim)[tp_group.rank()]
        shard.detach().copy_(values)

    wrapped = model
    if dp_group.size() > 1:
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=dp_group)
    optimizer = sgd(model.parameters())
    batches = microbatches(2, dp_group.rank(), dp_group.size())
    with shardscope.watch(wrapped, optimizer, logdir=logdir, strict=True):
        train(wrapped, optimizer, loss_from_logits, batches)
    return gather_shards(whole_weights(model), whole, tp_group)


def with_fairscale(logdir):
    from fairscale.nn.model_parallel import initialize, layers

    initialize.initialize_model_parallel(2)
    model = TinyModel(WIDTH, HIDDEN)
    model.embed = layers.VocabParallelEmbedding(VOCABULARY, WIDTH)
    for block in model.layers:
        block.up = layers.ColumnParallelLinear(WIDTH, HIDDEN, gather_output=False)
        block.down = layers.RowParallelLinear(HIDDEN, WIDTH, input_is_parallel=True)
    model.head = layers.ColumnParallelLinear(WIDTH, VOCABULARY, gather_output=True)
    groups = initialize.get_model_parallel_group(), initialize.get_data_parallel_group()
    return train_tensor_parallel(logdir, model, *groups)


def with_colossalai(logdir):
    from colossalai.shardformer.layer import Embedding1D, Linear1D_Col, Linear1D_Row

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2))
    dp_group, tp_group = mesh.get_all_groups()
    model = TinyModel(WIDTH, HIDDEN)
    model.embed = Embedding1D.from_native_module(model.embed, tp_group)
    for block in model.layers:
        block.up = Linear1D_Col.from_native_module(block.up, tp_group)
        block.down = Linear1D_Row.from_native_module(block.down, tp_group)
    model.head = Linear1D_Col.from_native_module(model.head, tp_group, gather_output=True)
    return train_tensor_parallel(logdir, model, tp_group, dp_group)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("package", "run"), [("fairscale", with_fairscale), ("colossalai", with_colossalai)]
)
def test_tensor_parallel_layers(pool, tmp_path, package, run, replicas):
    expected = in_one_process(2 * replicas)
    outcomes = pool(2 * replicas, run, tmp_path)
    assert_same_weights(outcomes, expected)
    assert_conforms(package, "TP layers, alone and under DDP", tmp_path, expected.steps, outcomes)


# Wrappers around the loop


def with_accelerate(logdir, clip):
    from accelerate import Accelerator

    set_launcher_variables()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = TinyModel(WIDTH, HIDDEN)
    wrapped, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    assert isinstance(wrapped, nn.parallel.DistributedDataParallel)
    with shardscope.watch(wrapped, optimizer, logdir=logdir, strict=True):
        for tokens in microbatches(2, dist.get_rank(), 2).flatten(end_dim=1):
            with accelerator.accumulate(wrapped):
                accelerator.backward(loss_from_logits(wrapped, tokens))
                if clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapped.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
    return whole_weights(model)


def with_fabric(logdir, clip):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    set_launcher_variables()
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=TorchElasticEnvironment())
    fabric.launch()
    model = TinyModel(WIDTH, HIDDEN)
    wrapped, optimizer = fabric.setup(model, sgd(model.parameters()))
    with shardscope.watch(wrapped, optimizer, logdir=logdir, strict=True):
        for step in microbatches(2, dist.get_rank(), 2):
            optimizer.zero_grad()
            for index, tokens in enumerate(step):
                with fabric.no_backward_sync(wrapped, enabled=index == 0):
                    fabric.backward(loss_from_logits(wrapped, tokens) / 2)
            if clip:
                fabric.clip_gradients(wrapped, optimizer, max_norm=clip)
            optimizer.step()
    return whole_weights(model)


@pytest.mark.parametrize("clip", [None, CLIP])
@pytest.mark.parametrize(
    ("package", "case", "run"),
    [("accelerate", "DDP", with_accelerate), ("lightning", "Fabric with DDP", with_fabric)],
)
def test_wrappers_stay_out_of_the_names(pool, tmp_path, package, case, run, clip):
    """Both clip with torch's function, so the gradients are logged as the optimizer gets them."""
    expected = in_one_process(4, clip=clip, log_clipped=True)
    outcomes = pool(2, run, tmp_path, clip)
    assert_same_weights(outcomes, expected)
    assert_conforms(package, case, tmp_path, expected.steps, outcomes, unclipped=expected.unclipped)


# Quantised weights


def quantised_model(storage):
    """Each block's first matrix is frozen, and packed as 4-bit numbers into ``storage``."""
    from bitsandbytes.nn import Linear4bit

    model = TinyModel(width=32, hidden=64)
    for block in model.layers:
        packed = Linear4bit(
            32, 64, compute_dtype=torch.float32, quant_type="nf4", quant_storage=storage
        )
        packed.load_state_dict(block.up.state_dict())
        block.up = packed.to("cpu")  # Moving it is what quantises it.
        assert block.up.weight.dtype == storage
    return model


def dequantised_weights(model):
    from bitsandbytes.functional import dequantize_4bit

    weights = {}
    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            weights[name] = dequantize_4bit(weight.data, weight.quant_state)
        else:
            weights[name] = weight.detach().clone()
    return weights


def with_dequantised_weights(storage):
    model = TinyModel(width=32, hidden=64)
    model.load_state_dict(dequantised_weights(quantised_model(storage)))
    for block in model.layers:
        block.up.weight.requires_grad_(False)
    return measure(model, sgd(trainable(model)), loss_from_logits, microbatches(2))


def with_bitsandbytes(logdir, storage):
    model = quantised_model(storage)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = sgd(trainable(model))
    with shardscope.watch(wrapped, optimizer, logdir=logdir, strict=True):
        train(wrapped, optimizer, loss_from_logits, microbatches(1, dist.get_rank(), 2))
    return dequantised_weights(model)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_packed_bits_are_not_read_as_values(pool, tmp_path, storage):
    expected = pool(1, with_dequantised_weights, storage)[0].value
    outcomes = pool(2, with_bitsandbytes, tmp_path, storage)
    assert_same_weights(outcomes, expected)
    assert_conforms("bitsandbytes", "Linear4bit", tmp_path, expected.steps, outcomes)


@pytest.mark.parametrize("run", [with_fairscale, with_colossalai])
def test_a_long_healthy_run_raises_no_alert(pool, tmp_path, run):
    pool(2, for_long, run, tmp_path)
    assert_long_run_is_quiet(tmp_path)
