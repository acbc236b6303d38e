"""TRL's trainers with the callback for transformers, against the same trainer in one process."""

import dataclasses
import re

import pytest
from one_process import assert_same_weights, whole_weights
from trainers import assert_same_losses

import shardscope
from support.conformance import assert_conforms
from support.ranks import Ranks
from support.reference import assert_bitwise_equal


@dataclasses.dataclass(frozen=True)
class Case:
    method: str
    lora: bool

    @property
    def ranks(self):
        """Several ranks would sample other completions than one process does."""
        return 1 if self.method == "GRPO" else 2


LOGGED = {"SFT": ["grad_norm"], "DPO": ["rewards/margins"], "GRPO": ["reward", "entropy"]}
CASES = {
    "SFT": Case("SFT", lora=False),
    "SFT with LoRA": Case("SFT", lora=True),
    "DPO": Case("DPO", lora=False),
    "DPO with LoRA": Case("DPO", lora=True),
    "GRPO": Case("GRPO", lora=False),
    "GRPO with LoRA": Case("GRPO", lora=True),
}


@pytest.fixture(scope="module")
def trl_ranks():
    trainers = [f"trl.trainer.{method}_trainer" for method in ("sft", "dpo", "grpo")]
    pool = Ranks("post_training", "transformers.models.qwen3.modeling_qwen3", *trainers)
    yield pool
    pool.close()


def train_unsharded(case, folder):
    import post_training

    return post_training.train_unsharded(case, folder)


def train(case, folder, is_watched=True):
    """Train on this rank with TRL's default checkpointing, and return the final weights."""
    import post_training

    from shardscope.integrations.huggingface import ShardscopeCallback

    trainer = post_training.build_trainer(case, folder, case.ranks, checkpointing=True)
    if is_watched:
        trainer.add_callback(ShardscopeCallback(strict=True))
    trainer.train()
    return whole_weights(trainer.model)


@pytest.mark.parametrize("name", CASES)
def test_the_callback_logs_what_one_process_would_and_changes_nothing(trl_ranks, tmp_path, name):
    case, logdir = CASES[name], tmp_path / "runs"
    expected, logs = trl_ranks(1, train_unsharded, case, tmp_path / "reference")[0].value

    outcomes = trl_ranks(case.ranks, train, case, tmp_path)

    assert_same_weights(outcomes, expected)
    assert_bitwise_equal(outcomes, trl_ranks(case.ranks, train, case, tmp_path, is_watched=False))
    # TRL's fused loss uses the head's weight without calling the head. Only generation calls it.
    [warning] = outcomes[0].warnings
    assert re.search(r"activations are missing: (base_model\.model\.)?lm_head\. ", warning)
    outcomes[0].log.clear()
    assert_same_losses(logdir, {step: entry["loss"] for step, entry in logs.items()})
    run = shardscope.load(logdir)
    for key in LOGGED[case.method]:
        stored = dict(zip(*run.series(f"model/{key}"), strict=True))
        in_one_process = {step: entry[key] for step, entry in logs.items()}
        assert stored == pytest.approx(in_one_process, rel=1e-3, abs=1e-5)
    assert_conforms("trl", "SFT, DPO and GRPO, full and LoRA", logdir, expected.steps, outcomes)
