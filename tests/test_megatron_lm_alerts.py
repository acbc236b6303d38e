"""The alert rules in Megatron-LM's own loop: a real divergence, and runs that are sound."""

import numpy as np
import pytest

import shardscope
from shardscope.cli import main
from support.frameworks import ALL_KINDS
from support.pretraining import EP, MOE, TP, in_loop
from support.reference import read_scalars

pytestmark = pytest.mark.megatron_lm

USUAL = "--adam-eps 1e-8 --init-method-std 0.02 --global-batch-size 4 --micro-batch-size 4"
USUAL += " --log-interval 100"


@pytest.mark.parametrize("rate", ["--lr 2 --lr-warmup-iters 79", "--lr 2"])
def test_a_divergence_is_named_early(pretrain_ranks, tmp_path, capsys, rate):
    flags = f"{USUAL} --train-iters 80 --weight-decay 0 {rate}"
    pretrain_ranks(1, in_loop, "as_given", flags, tmp_path)
    run = shardscope.load(tmp_path, kinds="scalar")
    _, losses = run.series("model/loss")
    [alert] = [alert for alert in run.alerts if alert.rule == "trend"]
    assert "growing" in alert.message and alert.step <= 20
    assert np.median(losses[-5:]) > 2 * losses[0]

    capsys.readouterr()
    assert main(["report", str(tmp_path)]) == 0
    verdict = capsys.readouterr().out.split("\n\n")[0]
    assert verdict.startswith("Verdict: the model is diverging") and "loss has risen" in verdict


def without_zero_grad(chunks, optimizer):
    """In fp32, ``grad`` then stays ``main_grad``, and the next microbatch is added to itself."""
    optimizer.zero_grad = lambda: None


def test_a_microbatch_that_counts_twice_is_named(pretrain_ranks, tmp_path):
    sound, faulty, flags = tmp_path / "sound", tmp_path / "faulty", f"--train-iters 4 {TP}"
    pretrain_ranks(2, in_loop, "watched", sound, flags)
    pretrain_ranks(2, in_loop, "watched", faulty, flags, prepare=without_zero_grad)
    right, wrong = (read_scalars(logdir)[2]["grad-norm"] for logdir in (sound, faulty))
    assert wrong > 1.1 * right  # By Megatron's own log.
    assert shardscope.load(sound).alerts == ()
    [alert] = shardscope.load(faulty).alerts
    assert alert.rule == "gradient_mismatch" and "counted twice" in alert.message


def test_a_sound_run_that_is_resumed_in_another_layout_raises_nothing(pretrain_ranks, tmp_path):
    flags = f"{USUAL} --train-iters 300 --lr 3e-3 --lr-warmup-iters 40 --lr-decay-style cosine"
    flags += f" --save {tmp_path / 'saved'} --load {tmp_path / 'saved'} --save-interval 1000"
    flags += " --ckpt-format torch_dist"
    logdir = tmp_path / "run"
    pretrain_ranks.outcomes(1, in_loop, "as_given", f"{flags} --exit-interval 260", logdir)
    pretrain_ranks(2, in_loop, "as_given", f"{flags} {TP}", logdir)
    run = shardscope.load(logdir, kinds="scalar")
    _, losses = run.series("model/loss")
    assert [attempt.first_step for attempt in run.attempts.values()] == [1, 261]
    assert run.alerts == () and losses[-1] < losses[0] / 2


def test_growing_logits_and_dead_experts_are_named(pretrain_ranks, tmp_path):
    flags = f"{USUAL} {MOE} {EP} --num-experts 8 --global-batch-size 8 --train-iters 30 --lr 0.5"
    flags += " --moe-router-topk 1 --moe-router-pre-softmax"
    options = {"kinds": ALL_KINDS, "every": {"attention_logit": 2}}
    pretrain_ranks(2, in_loop, "watched", tmp_path, flags, options=options)
    run = shardscope.load(tmp_path)
    first = {alert.rule: alert for alert in reversed(run.alerts)}
    layer, router = first["attention_logit"].name, first["dead_experts"].name
    assert layer.endswith("core_attention") and router.endswith("mlp.router")
    _, logits = run.series(f"attention_logit.max/{layer}")
    assert logits[0] < 1 and logits[-1] > 30
    loads = run.expert_loads[router]
    assert loads[0].all() and (loads[-1] == 0).sum() >= 6
