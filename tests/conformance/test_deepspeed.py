"""DeepSpeed: ZeRO, mixed precision, pipelines, AutoTP and experts, and inside the trainers.

DeepSpeed clips inside its step and without torch's functions, so the gradients that are logged are
the unclipped ones.
"""

import copy
import os
import re
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from one_process import (
    SGD_RATE,
    STEPS,
    VOCABULARY,
    Block,
    Expected,
    TinyModel,
    adam,
    assert_same_weights,
    cross_entropy,
    fill_by_name,
    for_long,
    hugging_face_model,
    loss_from_labels,
    loss_from_logits,
    measure,
    microbatches,
    set_launcher_variables,
    sgd,
    trainable,
    update,
    whole_weights,
)
from torch import nn

import shardscope
from support.conformance import assert_conforms, assert_long_run_is_quiet
from support.manual import run_block
from support.ranks import Ranks
from support.reference import Reference, assert_matches, read_scalars

STAGES = [0, 1, 2, 3]
STATE = ("exp_avg",)
KINDS_WITH_STATE = ("activation", "activation_grad", "weight", "weight_grad", "update", *STATE)
CLIP = 0.1


@pytest.fixture(scope="module")
def pool():
    ranks = Ranks(
        "deepspeed_on_cpu",
        "deepspeed.runtime.zero.muon.muon_optimizer",  # Or each rank spends seconds importing it.
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
        "shardscope.integrations.huggingface",
        "shardscope.integrations.lightning",
    )
    yield ranks
    ranks.close()


def start_deepspeed():
    import deepspeed

    set_launcher_variables()
    deepspeed.init_distributed("gloo")


def configuration(stage, accumulation=1, **more):
    zero = {"stage": stage, "reduce_bucket_size": 200, "allgather_bucket_size": 200}
    if stage == 3:
        # By default, weights as small as these would stay gathered on every rank.
        zero["stage3_param_persistence_threshold"] = 10
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        **more,
    }


def initialize(model, optimizer, config):
    import deepspeed

    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, optimizer


def train_engine(engine, loss_of, batches):
    for step in batches:
        for tokens in step:
            engine.backward(loss_of(engine, tokens))
            engine.step()


def own_microbatches(accumulation=1):
    """This rank's tokens, where every rank is a replica."""
    return microbatches(accumulation, dist.get_rank(), dist.get_world_size())


def gathered_weights(model):
    from deepspeed import zero

    with zero.GatheredParameters(list(model.parameters())):
        return whole_weights(model)


# ZeRO


def partly_frozen_model():
    model = TinyModel()
    model.layers[0].up.weight.requires_grad_(False)
    return model


def with_zero(logdir, config, build=partly_frozen_model, **options):
    start_deepspeed()
    model = build()
    engine, optimizer = initialize(model, adam(trainable(model)), config)
    batches = own_microbatches(config["gradient_accumulation_steps"])
    with shardscope.watch(engine, optimizer, logdir=logdir, strict=True, **options):
        train_engine(engine, loss_from_logits, batches)
    return gathered_weights(model)


def without_zero(count, build=partly_frozen_model, **options):
    model = build()
    return measure(model, adam(trainable(model)), loss_from_logits, microbatches(count), **options)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("size", "accumulation"), [(3, 1), (2, 2)])
def test_zero_with_uneven_shards_and_a_frozen_weight(pool, tmp_path, stage, size, accumulation):
    expected = without_zero(size * accumulation)
    outcomes = pool(size, with_zero, tmp_path, configuration(stage, accumulation))
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "ZeRO 0 to 3", tmp_path, expected.steps, outcomes)


@pytest.mark.parametrize("stage", STAGES)
def test_zero_with_updates_and_optimizer_state(pool, tmp_path, stage):
    expected = without_zero(3, TinyModel, state=STATE)
    outcomes = pool(3, with_zero, tmp_path, configuration(stage), TinyModel, kinds=KINDS_WITH_STATE)
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "ZeRO 0 to 3", tmp_path, expected.steps, outcomes)


@pytest.mark.parametrize("stage", STAGES)
def test_zero_logs_the_gradients_before_clipping(pool, tmp_path, stage):
    expected = without_zero(2, clip=CLIP)
    outcomes = pool(2, with_zero, tmp_path, configuration(stage, gradient_clipping=CLIP))
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "ZeRO 0 to 3", tmp_path, expected.steps, outcomes)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_with_an_offloaded_optimizer(pool, tmp_path, stage):
    config = configuration(stage, accumulation=2, zero_force_ds_cpu_optimizer=False)
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    expected = without_zero(4, TinyModel, state=STATE)
    outcomes = pool(2, with_zero, tmp_path, config, TinyModel, kinds=KINDS_WITH_STATE)
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "ZeRO 0 to 3", tmp_path, expected.steps, outcomes)


def with_other_arguments(logdir, stage, given):
    start_deepspeed()
    model = partly_frozen_model()
    own_optimizer = adam(trainable(model))
    engine, _ = initialize(model, own_optimizer, configuration(stage))
    arguments = {"engine": [engine], "own optimizer": [engine, own_optimizer], "module": [model]}
    monitor = None
    if given is not None:
        monitor = shardscope.watch(*arguments[given], logdir=logdir, strict=True)
    for [tokens] in own_microbatches():
        engine.backward(loss_from_logits(engine, tokens))
        if given == "module":
            monitor.step()
        engine.step()
    if monitor is not None:
        monitor.close()
    return gathered_weights(model)


@pytest.mark.parametrize(("stage", "given"), [(2, "engine"), (3, "own optimizer")])
def test_the_engine_stands_for_its_optimizer_and_trains_bitwise_the_same(
    pool, tmp_path, stage, given
):
    outcomes = pool(2, with_other_arguments, tmp_path, stage, given)
    assert_conforms("deepspeed", "ZeRO 0 to 3", tmp_path, without_zero(2).steps, outcomes)
    bare = pool(2, with_other_arguments, tmp_path, stage, None)
    torch.testing.assert_close(outcomes[0].value, bare[0].value, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 3])
def test_without_the_engine_gradients_are_left_out_with_a_reason(pool, tmp_path, stage):
    [warning] = pool(2, with_other_arguments, tmp_path, stage, "module")[0].warnings
    assert "pass watch() the engine" in warning and "model/weight_grad.norm" in warning
    assert_matches(
        read_scalars(tmp_path), without_zero(2).steps, without=lambda kind, _: kind == "weight_grad"
    )


# Mixed precision


def with_master_weights(dtype, loss_scales, stage):
    """The model runs in ``dtype``, and the optimizer updates an fp32 copy of its weights.

    ``loss_scales`` has the scale of each step, and then that of the step after the last.
    """
    model = TinyModel().to(dtype)
    masters = dict(copy.deepcopy(model).float().named_parameters())
    reference, optimizer = Reference(model), adam(masters.values())
    if stage == 0:
        # DeepSpeed allocates the state with a step on zero gradients, which Adam counts.
        for master in masters.values():
            master.grad = torch.zeros_like(master)
        optimizer.step()
    for step, (scale, next_scale) in zip(microbatches(4), pairwise(loss_scales), strict=True):
        for master in masters.values():
            master.grad = torch.zeros_like(master)
        for tokens in step:
            model.zero_grad()
            (loss_from_logits(model, tokens) * scale / len(step)).backward()
            for name, weight in model.named_parameters():
                masters[name].grad += weight.grad.float() / scale
        for name, weight in model.named_parameters():
            reference.add("weight", name, weight)
            reference.add("weight_grad", name, masters[name].grad)
            # DeepSpeed raises its scale first and then divides by it, so the optimizer gets only
            # half of the gradient in a step after which the scale doubles.
            masters[name].grad *= scale / next_scale
        update(reference, optimizer, masters, STATE)
        reference.end_step(divisors={"activation_grad": scale})
        model.load_state_dict(masters)
    return Expected(reference.steps, whole_weights(model))


def check_mixed_precision(pool, logdir, config, dtype, loss_scales=(1, 1, 1, 1)):
    """DeepSpeed adds gradients up in ``dtype``, so the runs differ by a few of its roundings."""
    rounding = torch.finfo(dtype).eps
    expected = with_master_weights(dtype, loss_scales, config["zero_optimization"]["stage"])
    outcomes = pool(2, with_zero, logdir, config, TinyModel, kinds=KINDS_WITH_STATE)
    assert_same_weights(outcomes, expected, tolerance=rounding)
    assert_conforms(
        "deepspeed", "bf16 and fp16", logdir, expected.steps, outcomes, tolerance=4 * rounding
    )


@pytest.mark.parametrize("stage", STAGES)
def test_bf16(pool, tmp_path, stage):
    config = configuration(stage, accumulation=2, bf16={"enabled": True})
    check_mixed_precision(pool, tmp_path, config, torch.bfloat16)


def test_bf16_with_gradients_accumulated_in_fp32(pool, tmp_path):
    """With ZeRO-1, this setting selects an optimizer class of its own."""
    data_types = {"grad_accum_dtype": "fp32"}
    config = configuration(1, accumulation=2, bf16={"enabled": True}, data_types=data_types)
    check_mixed_precision(pool, tmp_path, config, torch.bfloat16)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_fp16_with_a_loss_scale_that_grows(pool, tmp_path, stage):
    """Stage 0 has no reference: it divides the gradients by a scale that it never applied."""
    fp16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}
    config = configuration(stage, accumulation=2, fp16=fp16)
    check_mixed_precision(pool, tmp_path, config, torch.float16, loss_scales=(256, 256, 512, 1024))


@pytest.mark.parametrize("stage", [2, 3])
def test_an_overflow_is_a_step_with_a_handled_alert(pool, tmp_path, stage):
    fp16 = {"enabled": True, "initial_scale_power": 24, "hysteresis": 1}
    outcomes = pool(2, with_zero, tmp_path, configuration(stage, fp16=fp16))
    run = shardscope.load(tmp_path)
    assert run.steps.tolist() == [1, 2, 3] and not outcomes[0].warnings
    assert [(alert.step, alert.handled) for alert in run.alerts] == [(1, True)]


def test_fp16_without_zero_has_the_losss_own_gradients(pool, tmp_path):
    """This DeepSpeed never applies its scale there, so only the first step has a reference."""
    pool(2, with_zero, tmp_path, configuration(0, fp16={"enabled": True, "loss_scale": 128}))
    first_step = {1: read_scalars(tmp_path)[1]}
    assert_matches(first_step, {1: without_zero(2).steps[1]}, tolerance=2**-7)


# Pipelines


def project_to_vocabulary(embedding, x):
    return nn.functional.linear(x, embedding.weight)


def pipeline_module(stages, tied):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    if tied:
        first = TiedLayerSpec("embed", nn.Embedding, VOCABULARY, 7)
        last = TiedLayerSpec("embed", nn.Embedding, VOCABULARY, 7, forward_fn=project_to_vocabulary)
    else:
        first = LayerSpec(nn.Embedding, VOCABULARY, 7)
        last = LayerSpec(nn.Linear, 7, VOCABULARY)
    layers = [first, *[LayerSpec(Block) for _ in range(4)], last]
    model = PipelineModule(layers, stages, loss_fn=cross_entropy, partition_method="uniform")
    fill_by_name(model.named_parameters())
    return model


def with_pipeline(logdir, stages, tied, zero_stage):
    start_deepspeed()
    model = pipeline_module(stages, tied)
    config = configuration(zero_stage, accumulation=2)
    engine, optimizer = initialize(model, adam(model.parameters()), config)
    batches = microbatches(2, engine.grid.get_data_parallel_id(), engine.dp_world_size)
    with shardscope.watch(engine, optimizer, logdir=logdir, strict=True):
        for step in batches:
            engine.train_batch((tokens, tokens) for tokens in step)
    return whole_weights(model)


def with_one_stage(count, tied):
    start_deepspeed()
    model = pipeline_module(1, tied)
    return measure(model, adam(model.parameters()), loss_from_logits, microbatches(count))


@pytest.mark.parametrize(
    ("stages", "replicas", "tied", "zero_stage"),
    [(2, 1, False, 0), (3, 1, True, 0), (2, 2, True, 0), (2, 2, True, 1)],
)
def test_pipeline_module(pool, tmp_path, stages, replicas, tied, zero_stage):
    expected = pool(1, with_one_stage, 2 * replicas, tied)[0].value
    outcomes = pool(stages * replicas, with_pipeline, tmp_path, stages, tied, zero_stage)
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "PipelineModule", tmp_path, expected.steps, outcomes)


# AutoTP


def with_auto_tp(logdir, zero_stage):
    from deepspeed.module_inject.layers import GatherReplacedLayerParams

    start_deepspeed()
    model = hugging_face_model("llama")
    config = configuration(zero_stage, tensor_parallel={"autotp_size": 2})
    engine, optimizer = initialize(model, sgd(model.parameters()), config)
    batches = microbatches(1, dist.get_rank() // 2, dist.get_world_size() // 2)
    with shardscope.watch(engine, optimizer, logdir=logdir, strict=True):
        train_engine(engine, loss_from_labels, batches)
    weights = {}
    for prefix, module in model.named_modules():
        own = dict(module.named_parameters(prefix, recurse=False))
        if own:
            with GatherReplacedLayerParams(list(own.values()), module):
                weights.update({name: weight.detach().clone() for name, weight in own.items()})
    return weights


def whole_llama(count, **options):
    model = hugging_face_model("llama")
    return measure(model, sgd(model.parameters()), loss_from_labels, microbatches(count), **options)


@pytest.mark.parametrize(("replicas", "zero_stage"), [(1, 0), (2, 2)])
def test_auto_tp(pool, tmp_path, replicas, zero_stage):
    expected = pool(1, whole_llama, replicas)[0].value
    outcomes = pool(2 * replicas, with_auto_tp, tmp_path, zero_stage)
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "AutoTP", tmp_path, expected.steps, outcomes)


# Mixture of experts


class ExpertModel(nn.Module):
    """Four experts. Each pads its tokens with zeros to a fixed capacity, in one process too."""

    def __init__(self, ep_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 7)
        self.moe = MoE(7, Block(), num_experts=4, ep_size=ep_size, capacity_factor=4, use_rts=False)
        self.head = nn.Linear(7, VOCABULARY)
        self.first_expert = dist.get_rank() % ep_size * self.moe.num_local_experts
        fill_by_name((self.global_name(name), weight) for name, weight in self.named_parameters())

    def global_name(self, name):
        """DeepSpeed numbers the experts of each rank from 0."""
        number = r"(?<=deepspeed_experts\.)\d+"
        return re.sub(number, lambda match: str(self.first_expert + int(match[0])), name)

    def forward(self, tokens):
        x = self.embed(tokens)
        routed, balance_loss, _ = self.moe(x)
        return cross_entropy(self.head(x + routed), tokens) + 0.1 * balance_loss


def own_loss(model, tokens):
    return model(tokens)


def with_experts(logdir, zero_stage):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    start_deepspeed()
    model = ExpertModel(ep_size=2)
    groups = split({"name": "all", "params": list(model.parameters())})
    engine, optimizer = initialize(model, adam(groups), configuration(zero_stage))
    with shardscope.watch(engine, optimizer, logdir=logdir, strict=True):
        train_engine(engine, own_loss, own_microbatches())
    return {model.global_name(name): weight for name, weight in whole_weights(model).items()}


def with_all_experts(count):
    start_deepspeed()
    model = ExpertModel(ep_size=1)
    return measure(model, adam(model.parameters()), own_loss, microbatches(count))


@pytest.mark.parametrize(("size", "zero_stage"), [(2, 0), (4, 0), (4, 2)])
def test_experts_get_their_global_numbers(pool, tmp_path, size, zero_stage):
    expected = pool(1, with_all_experts, size)[0].value
    outcomes = pool(size, with_experts, tmp_path, zero_stage)
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "MoE", tmp_path, expected.steps, outcomes)


# The trainers


def check_engine(engine, stage, expected_norm):
    """Clipping hides the gradients' scale from the final weights, so their norm is compared too."""
    assert engine.zero_optimization_stage() == stage
    if stage:  # Without ZeRO, the engine does not keep it.
        assert float(engine.get_global_grad_norm()) == pytest.approx(expected_norm, rel=1e-5)


def with_hugging_face(logdir, stage, expected_norm):
    from accelerate import DistributedType, PartialState
    from transformers import Trainer, TrainingArguments

    from shardscope.integrations.huggingface import ShardscopeCallback

    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    start_deepspeed()
    # Without a GPU, Accelerate would take each of DeepSpeed's ranks for a run of its own.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    # Built first: once the arguments name ZeRO-3, a new model draws other initial weights.
    model = hugging_face_model("llama")
    model.accepts_loss_kwargs = False  # Each microbatch's loss is then its own mean.
    arguments = TrainingArguments(
        str(logdir / "trainer"),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=SGD_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        deepspeed=configuration(stage, accumulation=2, gradient_clipping=CLIP),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    sequences = microbatches(4).flatten(end_dim=2)
    trainer = InOrder(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in sequences],
        callbacks=[ShardscopeCallback(logdir=logdir, strict=True)],
    )
    trainer.train()
    check_engine(trainer.model_wrapped, stage, expected_norm)
    return gathered_weights(model)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_zero_in_the_hugging_face_trainer(pool, tmp_path, stage):
    expected = pool(1, whole_llama, 4, clip=CLIP)[0].value
    outcomes = pool(2, with_hugging_face, tmp_path, stage, expected.unclipped[STEPS])
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "ZeRO in the trainers", tmp_path, expected.steps, outcomes)


def lightning_module():
    from lightning.pytorch import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = TinyModel()

        def forward(self, tokens):
            return self.model(tokens)

        def training_step(self, tokens):
            return loss_from_logits(self, tokens)

        def configure_optimizers(self):
            return adam(self.parameters())

    return Module()


def without_lightning():
    """Lightning and DeepSpeed each divide the loss by the two microbatches that they accumulate."""

    def halved_loss(module, tokens):
        return module.training_step(tokens) / 2

    module = lightning_module()
    return measure(module, module.configure_optimizers(), halved_loss, microbatches(4), clip=CLIP)


def with_lightning(logdir, stage, expected_norm):
    from lightning.pytorch import Trainer
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DeepSpeedStrategy

    from shardscope.integrations.lightning import ShardscopeCallback

    start_deepspeed()
    config = configuration(stage, gradient_clipping=CLIP)
    del config["gradient_accumulation_steps"]  # Lightning sets it.
    strategy = DeepSpeedStrategy(
        config=config,
        parallel_devices=[torch.device("cpu", 0), torch.device("cpu", 1)],
        cluster_environment=TorchElasticEnvironment(),
    )
    trainer = Trainer(
        default_root_dir=logdir / "trainer",
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[ShardscopeCallback(logdir=logdir, strict=True)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = lightning_module()
    # The strategy accepts only the class that has this name.
    with mock.patch("lightning.pytorch.strategies.deepspeed.CUDAAccelerator", CPUAccelerator):
        trainer.fit(module, own_microbatches(2).flatten(end_dim=1))
    check_engine(trainer.strategy.model, stage, expected_norm)
    return gathered_weights(module)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_in_lightning(pool, tmp_path, stage):
    expected = pool(1, without_lightning)[0].value
    outcomes = pool(2, with_lightning, tmp_path, stage, expected.unclipped[STEPS])
    assert_same_weights(outcomes, expected)
    assert_conforms("deepspeed", "ZeRO in the trainers", tmp_path, expected.steps, outcomes)


# Alerts


@pytest.mark.parametrize(("stage", "is_bf16"), [(2, True), (3, False)])
def test_a_long_healthy_run_raises_no_alert(pool, tmp_path, stage, is_bf16):
    config = configuration(stage, gradient_clipping=1.0, bf16={"enabled": is_bf16})
    pool(2, for_long, with_zero, tmp_path, config)
    assert_long_run_is_quiet(tmp_path)


def model_with_a_scaled_gradient():
    model = TinyModel()
    model.layers[1].up.weight.register_hook(lambda gradient: 3 * gradient)
    return model


@pytest.mark.parametrize("stage", STAGES)
def test_a_scaled_gradient_is_found_among_zeros_pieces(pool, tmp_path, stage):
    pool(3, with_zero, tmp_path, configuration(stage), model_with_a_scaled_gradient)
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.rule, alert.name) == ("gradient_mismatch", "layers.1.up.weight")
    assert "is 3 times" in alert.message


def follow_the_manual(folder):
    import deepspeed

    os.chdir(folder)
    start_deepspeed()
    model = TinyModel()
    names = {"model": model, "optimizer": adam(trainable(model)), "config": configuration(2)}
    names = run_block("deepspeed.initialize", deepspeed=deepspeed, **names)
    with names["monitor"]:
        train_engine(names["engine"], loss_from_logits, own_microbatches())


def test_the_manuals_recipe_runs(pool, tmp_path):
    pool(2, follow_the_manual, tmp_path)
    assert len(shardscope.load(tmp_path / "runs" / "gpt").steps) == STEPS
