"""The options that production runs use give the one-process numbers, under Megatron-LM's loop."""

import re

import pytest
import torch

from support.pretraining import (
    DISTRIBUTED,
    EP,
    GATHER,
    MLA,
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

pytestmark = pytest.mark.megatron_lm

SHARED = f"{MOE} --moe-shared-expert-intermediate-size 32"
BALANCED = f"{MOE} --moe-router-enable-expert-bias --moe-router-score-function sigmoid"
MTP = f"{ROPE} --mtp-num-layers 2"
HYBRID = f"{MOE} --spec support.megatron_lm HYBRID_SPEC --num-layers 4 --hybrid-layer-pattern"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
OVERLAP = f"{EP} --overlap-moe-expert-parallel-comm"

CASES = {
    "latent attention, pp": (2, MLA, PP),
    "shared experts, ep": (2, SHARED, EP),
    "shared experts, ep and sp": (4, SHARED, f"{EP} {SP} --expert-tensor-parallel-size 1"),
    "balancing bias, ep and pp": (4, BALANCED, f"{EP} {PP}"),
    "balancing bias, sp": (2, BALANCED, f"{EP} {SP} --expert-tensor-parallel-size 1"),
    "gathered parameters": (2, "--train-iters 3", GATHER),
    "hybrid, pp": (2, f"{HYBRID} *-*E", f"{PP} --hybrid-layer-pattern *|-*E"),
    "hybrid, ep and sp": (2, f"{HYBRID} *-*E", f"{EP} {SP} --expert-tensor-parallel-size 1"),
    "extra heads, one process": (1, MTP, ""),
    "extra heads, tp": (2, MTP, TP),
    "extra heads, sp": (2, MTP, SP),
    "extra heads, pp": (2, MTP, PP),
}


@pytest.mark.parametrize("case", CASES)
def test_every_row_equals_the_one_process_value(pretrain_ranks, tmp_path, case):
    assert not warnings_of(assert_like_one_process(pretrain_ranks, tmp_path, *CASES[case]))


@pytest.mark.parametrize("layout", ["", SP, PP])
def test_packed_sequences_with_a_loss_over_unequal_numbers_of_tokens(
    pretrain_ranks, tmp_path, layout
):
    model = f"{ROPE} --micro-batch-size 1"
    outcomes = assert_like_one_process(pretrain_ranks, tmp_path, 2, model, layout, packed=True)
    assert not warnings_of(outcomes)


def test_extra_heads_that_are_backpropagated_within_the_forward_pass(pretrain_ranks, tmp_path):
    if not is_0_21():
        pytest.skip("Megatron has it from 0.21 on")
    model = f"{MTP} --mtp-loss-early-backward"
    assert not warnings_of(assert_like_one_process(pretrain_ranks, tmp_path, 2, model, TP))


OVERLAPPED = {
    "alone": (2, MOE, ""),
    "after a dense layer": (
        2,
        f"{MOE} --moe-layer-freq [0,1] --eval-interval 1 --eval-iters 1",
        "",
    ),
    "shared experts": (2, SHARED, ""),
    "sp": (2, MOE, f"{SP} --expert-tensor-parallel-size 1"),
    "interleaved": (4, f"{MOE} --num-layers 4", INTERLEAVED),
    "an extra head": (2, f"{MOE} {ROPE} --mtp-num-layers 1", ""),
    "recomputed": (
        2,
        MOE,
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ),
}


@pytest.mark.parametrize("case", OVERLAPPED)
def test_overlapped_expert_communication_loses_no_row(pretrain_ranks, tmp_path, case):
    if case == "recomputed" and not is_0_21():
        pytest.skip("Megatron allows it from 0.21 on")
    size, model, layout = OVERLAPPED[case]
    is_fused = case == "shared experts" and is_0_21()

    def is_never_formed(kind, name):
        if (kind, name) == ("input_grad", "mtp"):
            return True
        if kind.startswith("input"):
            return re.fullmatch(r"mtp.layers.0(.mtp_model_layer)?", name)
        return is_fused and kind == "activation" and name.endswith(".mlp")

    outcomes = assert_like_one_process(
        pretrain_ranks, tmp_path, size, model, f"{layout} {OVERLAP}", is_never_formed, inputs=True
    )
    warnings = warnings_of(outcomes)
    assert len(warnings) == (is_fused or case == "an extra head"), warnings
    assert all("never shows it as a tensor of its own" in text for text in warnings)
    assert "with experts as ep=2;" in outcomes[0].log[0][1]


def test_training_is_bitwise_the_same_with_overlapped_communication(pretrain_ranks, tmp_path):
    flags = f"{SHARED} {OVERLAP} {GATHER} --hidden-dropout 0.1"
    bare = pretrain_ranks(2, in_loop, "unwatched", flags)
    for one, other in zip(
        pretrain_ranks(2, in_loop, "watched", tmp_path, flags), bare, strict=True
    ):
        torch.testing.assert_close(one.value, other.value, rtol=0, atol=0)


def layer_wise(path):
    if path == "padded":
        return DISTRIBUTED
    flag = "--layer-wise-param-layout compact" if is_0_21() else "--no-use-layer-wise-param-layout"
    return f"{DISTRIBUTED} {flag}"


@pytest.mark.parametrize("path", ["padded", "compact"])
def test_muon_with_the_layer_wise_optimizer(pretrain_ranks, tmp_path, path):
    outcomes = assert_like_one_process(
        pretrain_ranks, tmp_path, 4, MUON, layer_wise(path), state=MUON_STATE
    )
    assert not warnings_of(outcomes)


def test_without_bf16_the_layer_wise_optimizer_fails_as_it_does_unwatched(pretrain_ranks, tmp_path):
    flags = f"--optimizer muon {DISTRIBUTED}"
    [unwatched] = pretrain_ranks.outcomes(1, in_loop, "as_given", flags)
    [watched] = pretrain_ranks.outcomes(1, in_loop, "as_given", flags, tmp_path)
    assert watched.error.splitlines()[-3:] == unwatched.error.splitlines()[-3:]


@pytest.mark.parametrize(
    ("size", "layout"), [(4, PP), (4, TP), (4, f"{MOE} {EP}"), (2, f"{MOE} {EP}")]
)
def test_the_layer_wise_optimizer_gives_plain_muons_rows(pretrain_ranks, tmp_path, size, layout):
    """These layouts round unlike one process in bf16, so each is held to itself."""
    options = {"kinds": ["weight", "weight_grad", "update", *MUON_STATE]}
    for name in ("plain", "padded", "compact"):
        flags = f"{MUON} {layout} {'' if name == 'plain' else layer_wise(name)}"
        outcomes = pretrain_ranks(size, in_loop, "watched", tmp_path / name, flags, options=options)
        assert not warnings_of(outcomes)
        assert_equals_megatrons_log(tmp_path / name, [1])
        plain, own = (own_scalars(tmp_path / run)[1] for run in ("plain", name))
        assert own == pytest.approx(plain, rel=1e-4, abs=1e-9)
