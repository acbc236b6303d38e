"""torchtitan's trainer, watched with the one call, against the unsharded model in one process."""

import dataclasses

import pytest
from trainers import assert_same_losses, assert_same_stages

from support.conformance import assert_conforms, assert_long_run_is_quiet, long_text
from support.ranks import Ranks
from support.reference import assert_matches, read_statistics

LOW_NORM, UNREACHED_NORM = 0.1, 1000.0
ADAM_STATE = ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to train. The loss and the checkpointing default to torchtitan's own choices."""

    model: str = "llama3"
    replicas: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1
    passes_schedule: bool = False
    ep: int = 1
    """Experts are spread over the ranks of ``fsdp`` and ``tp``, so this adds no ranks."""
    schedule: str = "1F1B"
    backend: str = "partial_dtensor"
    checkpointing: bool = True
    chunked_loss: bool = True
    max_norm: float = UNREACHED_NORM
    state: tuple = ()
    """The optimizer's state to watch. With any, the updates are watched too."""

    @property
    def world_size(self):
        return self.replicas * self.fsdp * self.tp * self.pp

    @property
    def line(self):
        """Its line in the table of stacks."""
        if self.tp == 1:
            return "FSDP, HSDP, PP and EP"
        if self.model == MOE and self.ep == 1:
            return "MoE under TP without EP"
        return "TP with the chunked loss" if self.chunked_loss else "TP with the plain loss"


MOE = "qwen3_moe"
CASES = {
    "FSDP": Case(fsdp=2),
    "HSDP": Case(replicas=2, fsdp=2),
    "TP without checkpointing": Case(tp=2, checkpointing=False, chunked_loss=False),
    "TP with selective checkpointing": Case(tp=2),
    "FSDP and TP": Case(fsdp=2, tp=2),
    "PP with the plain loss": Case(pp=2, chunked_loss=False, passes_schedule=True),
    "PP with the chunked loss": Case(pp=2),
    "Interleaved PP and FSDP": Case(pp=2, fsdp=2, schedule="Interleaved1F1B"),
    "V-shaped PP": Case(
        pp=2,
        schedule="ZBVZeroBubble",
        passes_schedule=True,
        chunked_loss=False,
        checkpointing=False,
    ),
    "EP": Case(MOE, fsdp=2, ep=2),
    "MoE under TP": Case(MOE, tp=2, checkpointing=False),
    "MoE under FSDP and TP": Case(MOE, fsdp=2, tp=2),
    "FSDP and TP with EP": Case(MOE, fsdp=2, tp=2, ep=2),
    "Clipping under FSDP": Case(fsdp=2, max_norm=LOW_NORM),
    "Clipping under PP and EP": Case(MOE, pp=2, fsdp=2, ep=2, max_norm=LOW_NORM),
    "Optimizer state under FSDP": Case(fsdp=2, state=ADAM_STATE),
    "Optimizer state under interleaved PP": Case(
        pp=2, schedule="Interleaved1F1B", chunked_loss=False, state=ADAM_STATE
    ),
    "full_dtensor with FSDP": Case(fsdp=2, backend="full_dtensor"),
    "full_dtensor with FSDP and TP": Case(fsdp=2, tp=2, backend="full_dtensor"),
    "full_dtensor with EP": Case(MOE, fsdp=2, ep=2, backend="full_dtensor"),
}


@pytest.fixture(scope="module")
def titan_ranks():
    """Apart from the others, because running torchtitan on a CPU patches it for good."""
    pool = Ranks("titan")
    yield pool
    pool.close()


def train_unsharded(case):
    import titan

    return titan.train_unsharded(case)


def train_watched(case, folder, logdir):
    import titan

    return titan.train_watched(case, folder, logdir)


@pytest.mark.parametrize("name", CASES)
def test_the_one_call_logs_what_one_process_would(titan_ranks, tmp_path, name):
    case, logdir = CASES[name], tmp_path / "logs"
    expected, norms, _, weights = titan_ranks(1, train_unsharded, case)[0].value
    for norm in norms.values():
        assert 2 * LOW_NORM < norm < UNREACHED_NORM

    outcomes = titan_ranks(case.world_size, train_watched, case, tmp_path / "outputs", logdir)

    assert_same_stages(outcomes, weights)
    # The trainer calls torch's clipping at every step, whether or not the norm is above the limit.
    assert_conforms("torchtitan", case.line, logdir, expected, outcomes, unclipped=norms)


def attend_to_documents(*args):
    import titan

    return titan.attend_to_documents(*args)


@pytest.mark.parametrize(
    ("backend", "has_sinks"), [("flex", False), ("flex", True), ("varlen", False)]
)
def test_attention_within_documents(titan_ranks, tmp_path, backend, has_sinks):
    [outcome] = titan_ranks(1, attend_to_documents, tmp_path, backend, has_sinks)

    def is_unknown(kind, name):
        return has_sinks and kind == "attention_entropy"

    assert_matches(read_statistics(tmp_path), outcome.value, without=is_unknown)
    assert ["has sinks" in text for text in outcome.warnings] == [True] * has_sinks


def train_for_long(case, folder, logdir):
    import titan

    titan.TOKENS = long_text(*titan.TOKENS.shape[1:]) % titan.VOCABULARY
    titan.STEPS = len(titan.TOKENS)
    titan.train_watched(case, folder, logdir)


def test_a_long_healthy_run_raises_no_alert(titan_ranks, tmp_path):
    case = Case(MOE, fsdp=2, ep=2, checkpointing=False, chunked_loss=False, max_norm=1.0)
    titan_ranks(case.world_size, train_for_long, case, tmp_path / "outputs", tmp_path / "logs")
    assert_long_run_is_quiet(tmp_path / "logs")


def train_under_watch_trainer(*args):
    import titan

    return titan.train_under_watch_trainer(*args)


@pytest.mark.parametrize("name", ["full_dtensor with FSDP and TP", "V-shaped PP", "FSDP"])
def test_watch_trainer_adds_the_loss(titan_ranks, tmp_path, name):
    case, logdir = CASES[name], tmp_path / "tb" / "shardscope"
    expected, norms, losses, weights = titan_ranks(1, train_unsharded, case)[0].value

    outcomes = titan_ranks(case.world_size, train_under_watch_trainer, case, tmp_path)

    assert_same_stages(outcomes, weights)
    assert_same_losses(logdir, losses)
    assert_conforms("torchtitan", case.line, logdir, expected, outcomes, unclipped=norms)
