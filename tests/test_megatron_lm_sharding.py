"""Megatron's ways to shard weights among data-parallel ranks are exact, or refused by name."""

import importlib

import pytest
import torch

from support.pretraining import (
    DISTRIBUTED,
    EP,
    GATHER,
    MOE,
    MUON,
    MUON_STATE,
    PP,
    ROPE,
    SP,
    TP,
    assert_equals_megatrons_log,
    assert_like_one_process,
    in_loop,
    is_0_21,
    own_scalars,
    warnings_of,
)
from support.reference import assert_bitwise_equal, assert_matches, read_scalars

pytestmark = pytest.mark.megatron_lm

SHARDS = "--tensor-parallel-num-weight-shards"
EXPERT_SHARDS = "--expert-tensor-parallel-num-weight-shards"
# Megatron pads these weights. Of some of them, the last of four ranks holds only padding.
TIED = "--hidden-size 40 --ffn-hidden-size 72"
UNTIED = "--untie-embeddings-and-output-weights"
PADDED = f"{TIED} {UNTIED}"
CP = "--context-parallel-size 2"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
EVALUATING = "--eval-interval 1 --eval-iters 1"
TORCH_FSDP = "--use-torch-fsdp2"
MEGATRON_FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --no-gradient-reduce-div-fusion"
MEGATRON_FSDP += " --data-parallel-sharding-strategy optim_grads_params --clip-grad 0"

CASES = {
    "four shards": (4, PADDED, f"{SHARDS} 4"),
    "shards, distributed optimizer": (4, PADDED, f"{SHARDS} 2 {GATHER}"),
    "shards, sp": (4, PADDED, f"{SP} {SHARDS} 4"),
    "torch's FSDP2, experts": (2, f"{UNTIED} {MOE} {EVALUATING}", TORCH_FSDP),
    "torch's FSDP2, tp": (4, UNTIED, f"{TORCH_FSDP} {TP}"),
}
FROM_0_21 = {
    "shards, tied across stages": (4, TIED, f"{PP} {SHARDS} 2"),
    "shards, recomputed": (2, PADDED, f"{SHARDS} 2 {RECOMPUTED} --calculate-per-token-loss"),
    "shards, extra head": (2, f"{PADDED} {ROPE} --mtp-num-layers 1", f"{SHARDS} 2"),
    "shards, whole experts": (4, f"{PADDED} {MOE}", f"{SHARDS} 2 {EP} {DISTRIBUTED}"),
    "shards, of experts too": (4, f"{PADDED} {MOE}", f"{SHARDS} 4 {EXPERT_SHARDS} 2 {EP}"),
    "shards, of experts alone": (4, f"{PADDED} {MOE}", f"{EXPERT_SHARDS} 2 {DISTRIBUTED}"),
}
ALWAYS_RUN = ("shards, distributed optimizer", "shards, of experts too", "torch's FSDP2, experts")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "case", [case if case in ALWAYS_RUN else exhaustive(case) for case in CASES | FROM_0_21]
)
def test_every_row_equals_the_one_process_value(pretrain_ranks, tmp_path, case):
    if case in FROM_0_21 and not is_0_21():
        pytest.skip("Megatron trains it correctly from 0.21 on")
    settings = (CASES | FROM_0_21)[case]
    outcomes = assert_like_one_process(pretrain_ranks, tmp_path, *settings, state=["exp_avg"])
    assert not warnings_of(outcomes)


@pytest.mark.parametrize(
    "layout",
    [
        exhaustive(f"{SHARDS} 2 {CP} {DISTRIBUTED}"),
        f"{SHARDS} 2 --tensor-parallel-num-sequence-shards 2 {DISTRIBUTED}",
        exhaustive(f"{TORCH_FSDP} {CP}"),
    ],
)
def test_with_sequences_that_are_split_among_ranks(pretrain_ranks, tmp_path, layout):
    if "sequence-shards" in layout and not is_0_21():
        pytest.skip("Megatron has them from 0.21 on")

    def is_in_megatrons_attention(kind, name):
        return "core_attention." in name  # That attention cannot split a sequence.

    outcomes = assert_like_one_process(
        pretrain_ranks, tmp_path, 4, PADDED, layout, is_in_megatrons_attention, state=["exp_avg"]
    )
    assert not warnings_of(outcomes)


@pytest.mark.exhaustive
def test_torchs_fsdp2_in_bf16(pretrain_ranks, tmp_path):
    """It adds gradients up in bf16, so only one microbatch on one rank rounds as one process."""
    model = f"{UNTIED} --bf16 --train-iters 1"
    alone = f"{model} --global-batch-size 2"
    assert_like_one_process(pretrain_ranks, tmp_path / "1", 1, alone, TORCH_FSDP, state=["exp_avg"])
    outcomes = pretrain_ranks(2, in_loop, "watched", tmp_path / "2", f"{model} {TORCH_FSDP}")
    assert_equals_megatrons_log(tmp_path / "2", [1])
    assert not warnings_of(outcomes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["duplicated", "layer_sharded"])
def test_shards_under_muons_layer_wise_optimizer(pretrain_ranks, tmp_path, mode):
    if not is_0_21():
        pytest.skip("Megatron has these options from 0.21 on")
    model = f"{MUON} {PADDED} --muon-no-split-qkv --muon-tp-mode duplicated"
    layout = f"{SHARDS} 2 {DISTRIBUTED} --muon-tp-mode {mode}"
    outcomes = assert_like_one_process(pretrain_ranks, tmp_path, 4, model, layout, state=MUON_STATE)
    assert not warnings_of(outcomes)


@pytest.mark.parametrize("layout", [f"{SHARDS} 2", exhaustive(TORCH_FSDP)])
def test_a_given_group_is_accepted_and_training_is_bitwise_the_same(
    pretrain_ranks, tmp_path, layout
):
    flags = f"{PADDED} {layout}"
    watched = pretrain_ranks(2, in_loop, "leniently_watched", tmp_path, flags, {"dp_degree": 2})
    assert_bitwise_equal(watched, pretrain_ranks(2, in_loop, "unwatched", flags))
    expected = pretrain_ranks(1, in_loop, "reference", PADDED)[0].value
    assert_matches(own_scalars(tmp_path), expected, noise=1e-7)
    assert not warnings_of(watched)


def test_without_the_optimizer_the_gradients_of_shards_are_left_out(pretrain_ranks, tmp_path):
    flags = f"{PADDED} {SHARDS} 2"
    outcomes = pretrain_ranks(2, in_loop, "watched_without_the_optimizer", tmp_path, flags)
    [warning] = warnings_of(outcomes)
    assert "read through Megatron's optimizer; pass it to watch()" in warning

    def is_of_a_shard(kind, name):
        is_split = any(part in name for part in ("linear", "word_embeddings", "output_layer"))
        return kind == "weight_grad" and is_split and name.endswith(".weight")

    expected = pretrain_ranks(1, in_loop, "reference", PADDED)[0].value
    assert_matches(own_scalars(tmp_path), expected, without=is_of_a_shard, noise=1e-7)


def test_shards_whose_groups_the_model_does_not_show_are_refused(pretrain_ranks, tmp_path):
    flags = f"{PADDED} {SHARDS} 2 {DISTRIBUTED}"
    outcomes = pretrain_ranks(4, in_loop, "watched_inside_another_module", tmp_path, flags)
    for [refusal] in (outcome.value for outcome in outcomes):
        assert SHARDS in refusal and "outermost module's pg_collection" in refusal
    logged = read_scalars(tmp_path)[1]
    assert logged["model/weight_grad.norm"] == pytest.approx(logged["grad-norm"], rel=1e-5)


@pytest.mark.parametrize(
    ("version", "degrees"), [exhaustive(1, None), (1, {"dp_degree": 2}), (2, None)]
)
def test_megatron_fsdp_costs_the_charts_and_not_the_job(pretrain_ranks, tmp_path, version, degrees):
    if version == 2 and not is_0_21():
        pytest.skip("Megatron has it from 0.21 on")
    flags = MEGATRON_FSDP if version == 1 else f"{MEGATRON_FSDP} --megatron-fsdp-version 2"
    watched = pretrain_ranks(2, in_loop, "leniently_watched", tmp_path, flags, degrees)
    assert_bitwise_equal(watched, pretrain_ranks(2, in_loop, "unwatched", flags))
    [warning] = warnings_of(watched)
    assert "training goes on: Megatron-FSDP" in warning and "group=" not in warning
    assert not list(tmp_path.iterdir())
    earlier = pretrain_ranks(2, in_loop, "unwatched", f"{flags} --train-iters 1")
    assert not all(map(torch.equal, watched[0].value, earlier[0].value)), "it has not trained on"


def watch_standalone_fsdp(*args):
    importlib.import_module("support.megatron_sharding").watch_standalone_fsdp(*args)


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("degrees", [None, {"dp_degree": 2}])
def test_megatron_fsdp_alone_is_refused_by_name(pretrain_ranks, tmp_path, is_inner, degrees):
    for outcome in pretrain_ranks.outcomes(2, watch_standalone_fsdp, tmp_path, is_inner, degrees):
        error = outcome.error.splitlines()[-1]
        assert "UnsupportedLayout" in error and "MegatronFSDP" in error and "group=" not in error
