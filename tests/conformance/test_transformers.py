"""The parallelism that transformers 5 applies as it loads a model."""

import pytest
import torch.distributed as dist
from one_process import (
    assert_same_weights,
    for_long,
    hugging_face_model,
    loss_from_labels,
    measure,
    microbatches,
    set_launcher_variables,
    sgd,
    train,
    trainable,
    whole_weights,
)

import shardscope
from support.conformance import assert_conforms, assert_long_run_is_quiet
from support.frameworks import ALL_KINDS
from support.ranks import Ranks

EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
MODELS = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
}


@pytest.fixture(scope="module")
def pool():
    models = [f"transformers.models.{name}.modeling_{name}" for name in MODELS]
    ranks = Ranks("torch.distributed.fsdp", "peft", *models)
    yield ranks
    ranks.close()


def save_and_train_whole(folder, model_type, count, lora):
    from peft import LoraConfig, get_peft_model

    model = hugging_face_model(model_type, **MODELS[model_type])
    model.save_pretrained(folder / "model")
    if lora:
        # By default `lora_B` starts at zero, and `lora_A` gets no gradient in the first step.
        targets = ["q_proj", "o_proj", "up_proj", "down_proj"]
        config = LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
        model = get_peft_model(model, config)
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        # `lora_dropout` returns its input, whose gradient is that of all its uses. The reference
        # would see only one use if that input were a view, as it is for `o_proj`.
        for layer in model.get_base_model().model.layers:
            layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0].clone())
    return measure(
        model, sgd(trainable(model)), loss_from_labels, microbatches(count), attention=True
    )


def load_and_train_sharded(folder, model_type, accumulation, lora, parallelism):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    set_launcher_variables()
    config = DistributedConfig(**parallelism)
    options = {"experts_implementation": "grouped_mm"} if model_type == "mixtral" else {}
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", distributed_config=config, **options
    )
    if lora:
        model = PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    model.train()
    optimizer = sgd(trainable(model))
    batches = microbatches(accumulation, dist.get_rank() // config.tp_size, config.fsdp_size)
    with shardscope.watch(model, optimizer, logdir=folder / "run", kinds=ALL_KINDS, strict=True):
        train(model, optimizer, loss_from_labels, batches)
    return whole_weights(model)


@pytest.fixture
def check(pool, tmp_path):
    """Trains a model whole, and with the given options of ``DistributedConfig``, and compares."""

    def run(case, model_type, accumulation=1, lora=False, **parallelism):
        replicas = parallelism.get("fsdp_size", 1)
        size = replicas * parallelism.get("tp_size", 1)
        count = replicas * accumulation
        expected = pool(1, save_and_train_whole, tmp_path, model_type, count, lora)[0].value
        outcomes = pool(
            size, load_and_train_sharded, tmp_path, model_type, accumulation, lora, parallelism
        )
        assert_same_weights(outcomes, expected)
        assert_conforms("transformers", case, tmp_path / "run", expected.steps, outcomes)

    return run


@pytest.mark.parametrize(("model_type", "accumulation"), [("llama", 2), ("qwen3", 1)])
def test_tensor_parallelism(check, model_type, accumulation):
    """Qwen3 cannot accumulate: each microbatch all-reduces its head norms' whole ``.grad``."""
    check("TP, and FSDP × TP", model_type, accumulation, tp_size=2)


def test_fsdp_over_tensor_parallelism(check):
    check("TP, and FSDP × TP", "qwen3", accumulation=2, tp_size=2, fsdp_size=2)


def test_lora_under_tensor_parallelism(check):
    check("LoRA under TP", "llama", lora=True, tp_size=2)


def test_four_ranks_share_two_key_heads(check):
    plan = {
        "model.layers.*.self_attn.q_proj": "unit_colwise",
        "model.layers.*.self_attn.k_proj": "unit_colwise",
        "model.layers.*.self_attn.v_proj": "unit_colwise",
        "model.layers.*.self_attn.o_proj": "unit_rowwise",
    }
    check("More ranks than key heads", "llama", tp_size=4, tp_plan=plan)


@pytest.mark.parametrize("axis", ["tp_size", "fsdp_size"])
def test_expert_parallelism(check, axis):
    check("EP", "mixtral", ep_size=2, **{axis: 2})


def test_expert_parallelism_by_all_reduce(check):
    check("EP by all-reduce", "mixtral", tp_size=2, ep_size=2, ep_implementation="all_reduce")


@pytest.mark.parametrize("ep_size", [2, 4])
def test_experts_over_both_fsdp_and_tensor_parallelism(check, ep_size):
    """With ``ep_size=2``, FSDP splits each rank's experts again. With 4, each rank has one."""
    check("FSDP × TP with experts over both", "mixtral", tp_size=2, fsdp_size=2, ep_size=ep_size)


def test_a_long_healthy_run_raises_no_alert(pool, tmp_path):
    pool(1, save_and_train_whole, tmp_path, "llama", 1, True)
    pool(2, for_long, load_and_train_sharded, tmp_path, "llama", 1, True, {"tp_size": 2})
    assert_long_run_is_quiet(tmp_path / "run")
