"""What the tests of Megatron-LM's loop share, outside their ranks."""

import importlib

import pytest

import shardscope
from support.reference import read_scalars

TP = "--tensor-model-parallel-size 2"
SP = f"{TP} --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
EP = "--expert-model-parallel-size 2"
MOE = "--num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall"
ROPE = "--position-embedding-type rope"
MLA = f"{ROPE} --multi-latent-attention --rope-type rope --qk-layernorm --q-lora-rank 16"
MLA += " --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8"


def in_loop(function, *args, **kwargs):
    """Calls a function of ``support.megatron_lm``, which only ranks may import."""
    return getattr(importlib.import_module("support.megatron_lm"), function)(*args, **kwargs)


def warnings_of(outcomes):
    return [text for outcome in outcomes for text in outcome.warnings]


def own_scalars(logdir):
    """Those that a reference has: not Megatron's own, nor the loss and the learning rate."""
    steps = {}
    for step, scalars in read_scalars(logdir).items():
        own = {tag: value for tag, value in scalars.items() if "." in tag.partition("/")[0]}
        own |= {tag: scalars[tag] for tag in scalars if tag.startswith("model/weight")}
        if own:
            steps[step] = own
    return steps


def assert_equals_megatrons_log(logdir, steps):
    logged = read_scalars(logdir)
    assert shardscope.load(logdir).steps.tolist() == steps
    pairs = {"grad-norm": "weight_grad.norm", "lm loss": "loss", "learning-rate": "learning_rate"}
    for theirs, ours in pairs.items():
        expected = {step: own[theirs] for step, own in logged.items() if theirs in own}
        assert list(expected) == steps
        assert {step: logged[step].get(f"model/{ours}") for step in steps} == pytest.approx(
            expected, rel=1e-5
        )
