"""Megatron-LM's own training loop under the one call: `make test-megatron-lm`."""

import os
import pathlib
import subprocess
import sys

import pytest

import shardscope
from shardscope.cli import main
from support.reference import read_scalars

pytestmark = pytest.mark.megatron_lm

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "pretrain_tiny.py"
SHARED = "--train-iters 6 --eval-interval 2 --eval-iters 1 --adam-eps 1e-4"


def pretrain(logdir, flags):
    """Returns shardscope's warnings."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [*launch, SCRIPT, "--tensorboard-dir", logdir, *SHARED.split(), *flags.split()],
        env={**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    lines = [line for line in result.stdout.splitlines() if "shardscope" in line]
    return [line for line in lines if "shardscope: " in line and "To view:" not in line]


def assert_equals_megatrons_log(logdir, steps):
    """Both write to the same folder."""
    logged = read_scalars(logdir)
    theirs = {step: own["grad-norm"] for step, own in logged.items() if "grad-norm" in own}
    ours = {step: logged[step].get("model/weight_grad.norm") for step in theirs}
    assert list(theirs) == shardscope.load(logdir).steps.tolist() == steps
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_tensor_parallel_with_evaluation_and_a_checkpoint_resumed_as_a_pipeline(tmp_path, capsys):
    first, resumed, checkpoints = (tmp_path / name for name in ("tp", "pp", "checkpoints"))
    assert not pretrain(
        first, f"--tensor-model-parallel-size 2 --save {checkpoints} --save-interval 3"
    )
    assert not pretrain(
        resumed, f"--pipeline-model-parallel-size 2 --load {checkpoints} --ckpt-step 3"
    )
    assert_equals_megatrons_log(first, [1, 2, 3, 4, 5, 6])
    assert_equals_megatrons_log(resumed, [4, 5, 6])
    assert (shardscope.load(first).layout.tp, shardscope.load(resumed).layout.pp) == (2, 2)

    # Evaluation follows steps 2 and 4, and must not add to the steps after them.
    tokens = shardscope.load(first, names="(root)", kinds="activation", stats="count")
    assert tokens.values["count"].ravel().tolist() == [8 * 32] * 6
    assert main(["compare", str(first), str(resumed)]) == 0, capsys.readouterr().out


def test_skipped_iterations_keep_megatrons_numbers(tmp_path):
    assert not pretrain(tmp_path, "--use-distributed-optimizer --iterations-to-skip 3 4")
    assert_equals_megatrons_log(tmp_path, [1, 2, 5, 6])
