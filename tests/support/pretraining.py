"""What the tests of Megatron-LM's loop share, outside their ranks."""

import importlib
import importlib.metadata

import pytest

import shardscope
from support.attention import ATTENTION, assert_same_loads, assert_same_members
from support.frameworks import ALL_KINDS
from support.reference import assert_matches, read_scalars

TP = "--tensor-model-parallel-size 2"
SP = f"{TP} --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
EP = "--expert-model-parallel-size 2"
MOE = "--num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall"
ROPE = "--position-embedding-type rope"
MLA = f"{ROPE} --multi-latent-attention --rope-type rope --qk-layernorm --q-lora-rank 16"
MLA += " --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8"
DISTRIBUTED = "--use-distributed-optimizer"
GATHER = f"{DISTRIBUTED} --overlap-grad-reduce --overlap-param-gather"
MUON = "--optimizer muon --bf16 --train-iters 1"  # The layer-wise optimizer has no fp32 mode.
MUON_STATE = ["momentum_buffer", "exp_avg"]


def is_0_21():
    return importlib.metadata.version("megatron-core").startswith("0.21")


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


def assert_like_one_process(pool, logdir, size, model, layout, without=None, **keywords):
    # Packed documents are attended to one by one, and in bf16 Megatron rounds its logits.
    attention = not keywords.get("packed") and "--bf16" not in model
    expected = pool(1, in_loop, "reference", model, attention=attention, **keywords)[0].value
    kinds = [kind for kind in ALL_KINDS if attention or kind not in (*ATTENTION, "expert_output")]
    if keywords.pop("inputs", False):
        kinds += ["input", "input_grad"]
    state = keywords.pop("state", ())
    if state:
        kinds += ["update", *state]
    options = {"kinds": kinds}
    outcomes = pool(
        size, in_loop, "watched", logdir, f"{model} {layout}", options=options, **keywords
    )
    assert_matches(own_scalars(logdir), expected, without=without, noise=1e-7)
    assert_same_loads(logdir, expected)
    assert_same_members(logdir, expected, without)
    assert_equals_megatrons_log(logdir, list(expected))
    assert not shardscope.load(logdir).alerts
    return outcomes


def assert_stopped_for_nan(outcomes, logdir, checkpoints):
    """A NaN began in step 4, and a checkpoint was due at every third step."""
    assert [outcome.value for outcome in outcomes] == [(6, 0)] * len(outcomes)
    run = shardscope.load(logdir)
    assert run.steps.tolist() == [1, 2, 3, 4, 5, 6] and run.unfinished is None
    [reason] = [text for text in warnings_of(outcomes) if "training stops" in text]
    assert str(run.alerts[0]) in reason and run.alerts[0].step == 4
    assert [folder.name for folder in checkpoints.glob("iter_*")] == ["iter_0000003"]
    assert (checkpoints / "latest_checkpointed_iteration.txt").read_text().strip() == "3"
