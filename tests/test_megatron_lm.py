"""Megatron-LM's own training loop under the one call: `make test-megatron-lm`."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

import shardscope
from shardscope.cli import main
from support.manual import block_with
from support.pretraining import (
    MLA,
    MOE,
    PP,
    ROPE,
    SP,
    TP,
    assert_equals_megatrons_log,
    assert_stopped_for_nan,
    in_loop,
    own_scalars,
    warnings_of,
)
from support.reference import assert_matches

pytestmark = pytest.mark.megatron_lm

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
EVALUATING = "--train-iters 6 --eval-interval 2 --eval-iters 1 --lr-warmup-iters 4"


def tokens_in(logdir):
    run = shardscope.load(logdir, names="(root)", kinds="activation", stats="count")
    return run.values["count"].ravel().tolist()


def test_tensor_parallel_with_evaluation_and_a_checkpoint_resumed_as_a_pipeline(
    pretrain_ranks, tmp_path, capsys
):
    first, resumed, checkpoints = (tmp_path / name for name in ("tp", "pp", "checkpoints"))
    saving = f"{EVALUATING} {TP} --save {checkpoints} --save-interval 3"
    assert not warnings_of(pretrain_ranks(2, in_loop, "watched", first, saving))
    loading = f"{EVALUATING} {PP} --load {checkpoints} --ckpt-step 3"
    assert not warnings_of(pretrain_ranks(2, in_loop, "watched", resumed, loading))
    assert_equals_megatrons_log(first, [1, 2, 3, 4, 5, 6])
    assert_equals_megatrons_log(resumed, [4, 5, 6])
    assert (shardscope.load(first).layout.tp, shardscope.load(resumed).layout.pp) == (2, 2)

    # Evaluation follows steps 2 and 4, and must not add to the steps after them.
    assert tokens_in(first) == [8 * 32] * 6
    assert main(["compare", str(first), str(resumed)]) == 0, capsys.readouterr().out


def test_skipped_iterations_keep_megatrons_numbers(pretrain_ranks, tmp_path):
    flags = "--train-iters 7 --use-distributed-optimizer --iterations-to-skip 3 4"
    assert not warnings_of(pretrain_ranks(2, in_loop, "watched", tmp_path / "all", flags))
    assert_equals_megatrons_log(tmp_path / "all", [1, 2, 5, 6, 7])
    pretrain_ranks(2, in_loop, "watched", tmp_path / "some", flags, options={"every": 5})
    assert shardscope.load(tmp_path / "some").steps.tolist() == [1, 5]


def rerun_every_step(chunks, optimizer):
    from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine

    get_rerun_state_machine().set_mode(RerunMode.REPORT_DETERMINISM_STATS)
    calls = []
    chunks[0].register_forward_hook(lambda *_: calls.append(1))
    step = optimizer.step

    def checked_step():
        assert len(calls) == 2 * 4, "Megatron has not rerun the step"
        calls.clear()
        return step()

    optimizer.step = checked_step


def test_a_step_that_megatron_reruns_counts_once(pretrain_ranks, tmp_path):
    once, twice = tmp_path / "once", tmp_path / "twice"
    pretrain_ranks(2, in_loop, "watched", once, PP)
    assert not warnings_of(
        pretrain_ranks(2, in_loop, "watched", twice, PP, prepare=rerun_every_step)
    )
    assert_equals_megatrons_log(twice, [1, 2])
    assert tokens_in(twice) == [8 * 32] * 2
    assert main(["compare", "--tolerance", "0", str(once), str(twice)]) == 0


def test_an_in_process_restart_gets_a_new_monitor_and_one_curve(pretrain_ranks, tmp_path):
    checkpoints = tmp_path / "checkpoints"
    flags = f"--train-iters 5 {TP} --save {checkpoints} --load {checkpoints} --save-interval 2"
    outcomes = pretrain_ranks(2, in_loop, "restarted", tmp_path / "run", flags, fatal_step=4)
    threads_left, is_new, explanation = outcomes[0].value
    assert not threads_left and is_new and "Step 5" in explanation
    assert_equals_megatrons_log(tmp_path / "run", [1, 2, 3, 4, 5])
    assert any("step 4 was not finished" in text for _, text in outcomes[0].log)
    assert not warnings_of(outcomes) and shardscope.load(tmp_path / "run").unfinished is None


@pytest.mark.parametrize(("size", "layout"), [(1, ""), (4, f"{PP} --use-distributed-optimizer")])
def test_stop_on_ends_all_ranks_at_one_step_without_a_checkpoint(
    pretrain_ranks, tmp_path, size, layout
):
    logdir, checkpoints = tmp_path / "run", tmp_path / "checkpoints"
    flags = f"{layout} --train-iters 20 --save {checkpoints} --save-interval 3"
    outcomes = pretrain_ranks(size, in_loop, "with_nan", 4, logdir, flags, stop_on=["nonfinite"])
    assert_stopped_for_nan(outcomes, logdir, checkpoints)


def test_an_alert_of_another_rule_leaves_checkpoints_and_the_exit_to_megatron(
    pretrain_ranks, tmp_path
):
    logdir, checkpoints = tmp_path / "run", tmp_path / "checkpoints"
    flags = f"--train-iters 20 --exit-interval 7 --save {checkpoints} --save-interval 6"
    [outcome] = pretrain_ranks(1, in_loop, "with_nan", 4, logdir, flags, stop_on=["dead_experts"])
    assert outcome.value == (7, 0) and shardscope.load(logdir).alerts[0].rule == "nonfinite"
    saved = sorted(folder.name for folder in checkpoints.glob("iter_*"))
    assert saved == ["iter_0000006", "iter_0000007"]


PLANTED = f"""
import itertools, sys, torch, pretrain_tiny
pretrain_tiny.enable()
from megatron.core.transformer.mlp import MLP
forward, calls = MLP.forward, itertools.count()
def spoilt(*args, **kwargs):
    output, bias = forward(*args, **kwargs)
    is_fatal = torch.distributed.get_rank() == 0 and next(calls) == 2 * 4 + 2
    return output * torch.nan if is_fatal else output, bias
MLP.forward = spoilt
{block_with("watch_pretrain()")}
pretrain_tiny.main(sys.argv[1:])
"""


def torchrun(script, logdir, flags):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    path = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [*launch, script, "--tensorboard-dir", logdir, *flags.split()],
        env={**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1", "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(
    ("mode", "ending"), [("disabled", "rank 1 raised RuntimeError"), ("validate_results", "exited")]
)
def test_megatrons_nan_check_leaves_one_alert_for_the_stage_where_it_began(
    tmp_path, capsys, mode, ending
):
    script, logdir = tmp_path / "planted.py", tmp_path / "run"
    script.write_text(PLANTED)
    flags = f"{PP} --train-iters 6 --iterations-to-skip 3 4 --rerun-mode {mode}"
    result = torchrun(script, logdir, flags)
    assert result.returncode == 1 and "the loss is NaN" in result.stdout, result.stdout[-4000:]

    run = shardscope.load(logdir)
    [alert] = run.alerts
    assert (alert.step, alert.ranks, alert.microbatch) == (5, (0,), 2)
    assert (alert.kind, alert.name) == ("activation", "decoder.layers.0.mlp")
    assert run.steps.tolist() == [1, 2] and run.unfinished.unheard_ranks == ()
    assert result.stdout.count("is the first to hold") == 1
    assert str(alert) in result.stdout and ending in alert.message
    assert json.loads((logdir / "alerts.jsonl").read_text()) == alert.as_dict()
    assert main(["report", str(logdir)]) == 0 and str(alert) in capsys.readouterr().out


def test_the_example_runs_as_its_docstring_says(tmp_path):
    result = torchrun(EXAMPLES / "pretrain_tiny.py", tmp_path, TP)
    assert result.returncode == 0, result.stdout[-4000:]
    assert_equals_megatrons_log(tmp_path, [1, 2, 3])


def first_difference(pool, folder, capsys, model, *variants):
    """Between one process and each variant, which is a number of ranks and flags."""
    pool(1, in_loop, "watched", folder / "one", model)
    for number, (size, flags) in enumerate(variants):
        pool(size, in_loop, "watched", folder / str(number), f"{model} {flags}")
        main(["compare", str(folder / "one"), str(folder / str(number)), "--json"])
        yield json.loads(capsys.readouterr().out)["first"]


@pytest.mark.parametrize(
    ("embeddings", "error"),
    [(f"{ROPE} --init-method-std 0.012", 0.03), ("--init-method-std 0.02", 0.006)],
)
def test_compare_tells_rerouting_from_a_wrong_epsilon_in_bf16(
    pretrain_ranks, tmp_path, capsys, embeddings, error
):
    model = f"{MOE} {embeddings} --num-experts 8 --bf16 --train-iters 4"
    variants = [(2, SP), (2, f"{SP} --norm-epsilon 1e-6")]
    healthy, wrong = first_difference(pretrain_ranks, tmp_path, capsys, model, *variants)
    one, split = (
        shardscope.load(tmp_path / name, names="*experts*fc1", kinds="activation", stats="count")
        for name in ("one", "0")
    )
    assert (one.values["count"] != split.values["count"]).any(), "no token has been rerouted"
    assert healthy is None
    assert (wrong["step"], wrong["name"]) == (1, "decoder.layers.0.input_layernorm")
    assert wrong["error"] == pytest.approx(error, rel=0.15)


def test_compare_finds_the_missing_all_reduce_in_latent_attention(pretrain_ranks, tmp_path, capsys):
    """The example in docs/internals/compare.md. If this fails, Megatron may have fixed it."""
    for first in first_difference(pretrain_ranks, tmp_path, capsys, MLA, (2, TP), (2, SP)):
        assert (first["step"], first["kind"]) == (1, "activation_grad")
        assert first["name"] == "decoder.layers.1.self_attention.linear_kv_down_proj"


def reduce_the_shared_keys_gradient(chunks, optimizer):
    """What Megatron lacks. All heads use the rotary key, so its gradient is a sum over tp."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
    from megatron.core.transformer import multi_latent_attention as module

    rotate = module.apply_rotary_pos_emb

    def rotate_shared(tensor, *args, **kwargs):
        is_key = tensor.shape[-2] == 1
        shared = copy_to_tensor_model_parallel_region(tensor) if is_key else tensor
        return rotate(shared, *args, **kwargs)

    module.apply_rotary_pos_emb = rotate_shared


def test_with_that_all_reduce_every_row_is_the_one_process_value(pretrain_ranks, tmp_path):
    expected = pretrain_ranks(1, in_loop, "reference", MLA)[0].value
    outcomes = pretrain_ranks(
        2, in_loop, "watched", tmp_path, f"{MLA} {SP}", prepare=reduce_the_shared_keys_gradient
    )
    assert_matches(own_scalars(tmp_path), expected, noise=1e-7)
    assert not warnings_of(outcomes)
