"""transformers 4 with ``tp_plan="auto"``.

That version has to be first on ``PYTHONPATH``, with the ``huggingface_hub`` that it needs. If a
newer one is installed too, pass ``-p no:huggingface_hub``: the older has no pytest plugin.
"""

import importlib.metadata

import pytest
import torch
import torch.distributed as dist
from one_process import (
    assert_same_weights,
    gather_shards,
    hugging_face_model,
    loss_from_labels,
    measure,
    microbatches,
    set_launcher_variables,
    sgd,
    train,
    whole_weights,
)

import shardscope
from support.conformance import assert_conforms
from support.frameworks import ALL_KINDS
from support.ranks import Ranks
from support.reference import ReferenceStep
from test_eager_attention import *  # noqa: F403  Each version has variants of its own.

pytestmark = pytest.mark.skipif(
    not importlib.metadata.version("transformers").startswith("4."), reason="needs transformers 4"
)

EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 4,
}
MODELS = {
    "llama": {},
    "glm4_moe": EXPERTS,
    "dots1": EXPERTS,
    "deepseek_v3": EXPERTS | LATENT_ATTENTION,
}


@pytest.fixture(scope="module")
def pool():
    ranks = Ranks(*[f"transformers.models.{name}.modeling_{name}" for name in MODELS])
    yield ranks
    ranks.close()


def optimizer_for(model, learning):
    if learning:
        return sgd(model.parameters())
    return torch.optim.SGD(model.parameters(), lr=0.0, foreach=False)


def save_and_train_whole(folder, model_type, learning=True):
    model = hugging_face_model(model_type, **MODELS[model_type])
    model.save_pretrained(folder / "model")
    # Loading with a plan turns the routers' buffers into parameters, so the reference does too.
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = torch.nn.Parameter(module.e_score_correction_bias)
    optimizer = optimizer_for(model, learning)
    return measure(model, optimizer, loss_from_labels, microbatches(2), attention=True)


def load_and_train_sharded(folder, learning=True, **options):
    from transformers import AutoModelForCausalLM

    set_launcher_variables()
    model = AutoModelForCausalLM.from_pretrained(folder / "model", tp_plan="auto").train()
    optimizer = optimizer_for(model, learning)
    with shardscope.watch(model, optimizer, logdir=folder / "run", strict=True, **options):
        train(model, optimizer, loss_from_labels, microbatches(2))
    # Some plans keep their shards in plain tensors.
    whole = AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()
    return gather_shards(whole_weights(model), whole, dist.group.WORLD)


@pytest.mark.parametrize(
    ("case", "model_type"), [("TP", "llama"), ("TP with whole shared experts", "glm4_moe")]
)
def test_plans_made_of_dtensors(pool, tmp_path, case, model_type):
    expected = pool(1, save_and_train_whole, tmp_path, model_type)[0].value
    outcomes = pool(2, load_and_train_sharded, tmp_path, kinds=ALL_KINDS)
    assert_same_weights(outcomes, expected)
    assert_conforms("transformers", case, tmp_path / "run", expected.steps, outcomes)


@pytest.mark.parametrize("model_type", ["dots1", "deepseek_v3"])
def test_plans_that_sum_the_experts_once(pool, tmp_path, model_type):
    """These plans all-reduce an MLP's output, but not the gradient of its input.

    So their gradients are not those of the whole model, and only the forward pass has a reference.
    The learning rate is 0, and no gradient is asked for.
    """
    kinds = [kind for kind in ALL_KINDS if not kind.endswith("_grad")]
    expected = pool(1, save_and_train_whole, tmp_path, model_type, learning=False)[0].value
    outcomes = pool(2, load_and_train_sharded, tmp_path, learning=False, kinds=kinds)
    assert_same_weights(outcomes, expected)
    steps = {}
    for step, tensors in expected.steps.items():
        asked_for = {key: tensor for key, tensor in tensors.items() if key[0] in kinds}
        steps[step] = ReferenceStep(asked_for, tensors.members)
    case = "TP with split shared experts, forward only"
    assert_conforms("transformers", case, tmp_path / "run", steps, outcomes)
