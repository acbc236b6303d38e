"""torchtitan 0.4's ``train()`` under ``watch_trainer``, against the unsharded model."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from trainers import (
    LONGER_RUN,
    STOP_STEP,
    STOPPING,
    assert_is_quiet,
    assert_same_losses,
    assert_same_stages,
)

import shardscope
from shardscope.integrations.torchtitan import watch_trainer
from support.attention import assert_same_members
from support.conformance import assert_conforms
from support.frameworks import ALL_KINDS
from support.manual import run_block
from support.ranks import Ranks
from support.reference import assert_bitwise_equal, assert_matches, read_statistics

LOW_NORM, UNREACHED_NORM = 0.1, 1000.0
ADAM_STATE = ("exp_avg", "exp_avg_sq")
MOE = "qwen3_moe"


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to train. The loss and the recomputation default to torchtitan's own choices."""

    model: str = "llama3"
    replicas: int = 1
    fsdp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    """Experts are spread over the ranks of ``fsdp`` and ``tp``, so this adds no ranks."""
    sequence_parallel: bool = True
    schedule: str = "1F1B"
    remat: str = "default"
    chunked_loss: bool = True
    max_norm: float = UNREACHED_NORM
    state: tuple = ()
    """The optimizer's state to watch. With any, the updates are watched too."""
    steps: int = 3
    save_every: int = 0

    @property
    def world_size(self):
        return self.replicas * self.fsdp * self.tp * self.cp * self.pp

    @property
    def line(self):
        """Its line in the table of stacks."""
        if self.cp > 1:
            return "CP"
        if self.model == "deepseek_v3":
            return "DeepSeek V3 under TP" + ("" if self.sequence_parallel else " without SP")
        if self.tp == 1:
            return "FSDP, HSDP, PP and EP"
        return "TP with the chunked loss" if self.chunked_loss else "TP with the plain loss"


CASES = {
    "one rank": Case(),
    "FSDP": Case(fsdp=2, max_norm=LOW_NORM, state=ADAM_STATE),
    "HSDP": Case(replicas=2, fsdp=2, remat="full"),
    "TP": Case(tp=2),
    "TP without recomputation": Case(tp=2, remat="none", chunked_loss=False),
    "TP without sequence parallelism": Case(tp=2, sequence_parallel=False, remat="full"),
    "FSDP and TP": Case(fsdp=2, tp=2, remat="full"),
    "CP": Case(cp=2),
    "PP": Case(pp=2, max_norm=LOW_NORM),
    "Interleaved PP and FSDP": Case(pp=2, fsdp=2, schedule="Interleaved1F1B", state=ADAM_STATE),
    "V-shaped PP": Case(pp=2, schedule="ZBVZeroBubble", chunked_loss=False, remat="none"),
    "EP": Case(MOE, fsdp=2, ep=2, max_norm=LOW_NORM),
    "TP with EP": Case(MOE, tp=2, ep=2),
    "FSDP and TP with EP": Case(MOE, fsdp=2, tp=2, ep=2, remat="full"),
    "DeepSeek": Case("deepseek_v3", tp=2, ep=2),
    "DeepSeek without sequence parallelism": Case(
        "deepseek_v3", tp=2, ep=2, sequence_parallel=False
    ),
}


@pytest.fixture(scope="module")
def titan_ranks():
    """Apart from the others, because running torchtitan on a CPU patches it for good."""
    pool = Ranks("titan_4")
    yield pool
    pool.close()


def train_unsharded(case):
    import titan_4

    return titan_4.train_unsharded(case)


def train(case, folder, is_watched=True):
    """Train on this rank, and return the final weights of its stages."""
    import titan_4

    trainer = titan_4.build_trainer(case, folder)
    if is_watched:
        kinds = [*ALL_KINDS, "update", *case.state] if case.state else ALL_KINDS
        watch_trainer(trainer, kinds=kinds, strict=True)
    trainer.train()
    return titan_4.whole_weights(trainer)


@pytest.mark.parametrize("name", CASES)
def test_the_one_line_logs_what_one_process_would(titan_ranks, tmp_path, name):
    case, logdir = CASES[name], tmp_path / "tb" / "shardscope"
    expected, norms, losses, weights = titan_ranks(1, train_unsharded, case)[0].value
    for norm in norms.values():
        assert 2 * LOW_NORM < norm < UNREACHED_NORM

    outcomes = titan_ranks(case.world_size, train, case, tmp_path)

    assert_same_stages(outcomes, weights)
    assert_same_losses(logdir, losses)
    assert_conforms("torchtitan", case.line, logdir, expected, outcomes, unclipped=norms)


@pytest.mark.parametrize("name", ["TP with EP", "PP"])
def test_watching_changes_no_bit_of_training(titan_ranks, tmp_path, name):
    case = CASES[name]
    watched = titan_ranks(case.world_size, train, case, tmp_path)
    plain = titan_ranks(case.world_size, train, case, tmp_path, is_watched=False)
    assert_bitwise_equal(watched, plain)


def train_with_padding(case, folder):
    """Each expert gets two more tokens of zeros, as from the dispatcher for quantised experts."""
    import titan_4

    trainer = titan_4.build_trainer(case, folder)
    [model] = trainer.engine.model_parts
    dispatchers = [m.token_dispatcher for m in model.modules() if hasattr(m, "token_dispatcher")]

    class PaddingDispatcher(type(dispatchers[0])):
        def dispatch(self, *args):
            tokens, counts, metadata = super().dispatch(*args)
            parts = [F.pad(part, (0, 0, 0, 2)) for part in tokens.split(counts.tolist())]
            return torch.cat(parts), counts + 2, (metadata, (counts + 2).tolist())

        def combine(self, outputs, metadata, *args):
            parts = [part[:-2] for part in outputs.split(metadata[1])]
            return super().combine(torch.cat(parts), metadata[0], *args)

    for dispatcher in dispatchers:
        dispatcher.__class__ = PaddingDispatcher
    watch_trainer(trainer, kinds=ALL_KINDS, strict=True)
    trainer.train()


def test_a_dispatchers_padding_is_in_no_value(titan_ranks, tmp_path):
    case, logdir = Case(MOE, fsdp=2, ep=2, remat="none"), tmp_path / "tb" / "shardscope"
    expected = titan_ranks(1, train_unsharded, case)[0].value[0]
    titan_ranks(2, train_with_padding, case, tmp_path)
    assert_same_members(logdir, expected)
    for row in shardscope.load(logdir).rows:
        is_inside = row.kind.startswith("activation") and ".routed_experts.w" in row.name
        assert not is_inside or "padding" in row.reason


def test_a_resumed_run_goes_on_with_the_trainers_numbers(titan_ranks, tmp_path):
    case, logdir = Case(fsdp=2, steps=4, save_every=2), tmp_path / "tb" / "shardscope"
    expected, norms, losses, weights = titan_ranks(1, train_unsharded, case)[0].value

    titan_ranks(2, train, dataclasses.replace(case, steps=2), tmp_path, is_watched=False)
    outcomes = titan_ranks(2, train, case, tmp_path)

    for step in (1, 2):
        del expected[step], norms[step], losses[step]
    assert_same_stages(outcomes, weights)
    assert_same_losses(logdir, losses)
    assert_conforms("torchtitan", case.line, logdir, expected, outcomes, unclipped=norms)


def count_steps(case, folder, options):
    import titan_4

    trainer = titan_4.build_trainer(case, folder)
    watch_trainer(trainer, logdir=folder / "replaced")
    watcher = watch_trainer(trainer, **options)
    trainer.train()
    return trainer.engine.num_completed_steps, watcher.monitor is not None


@pytest.mark.parametrize("axis", ["fsdp", "pp"])
def test_stop_on_stops_all_ranks_at_one_step_and_saves_nothing(titan_ranks, tmp_path, axis):
    case = Case(**{axis: 2}, steps=8, save_every=3)

    outcomes = titan_ranks(2, count_steps, case, tmp_path, STOPPING)

    assert [outcome.value for outcome in outcomes] == [(STOP_STEP, True)] * 2
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == ["step-3"]
    run = shardscope.load(tmp_path / "tb" / "shardscope")
    assert list(run.steps) == list(range(1, STOP_STEP + 1))
    assert not (tmp_path / "replaced").exists()


def train_unsupported(case, folder, what):
    import titan_4

    trainer = titan_4.build_trainer(case, folder)
    if what == "DataParallel":
        trainer.engine.model_parts[0].spare = torch.nn.DataParallel(torch.nn.Identity())
    else:
        trainer.config.debug.spmd_typechecking = True
    watcher = watch_trainer(trainer, **STOPPING)
    trainer.train()
    return trainer.engine.num_completed_steps, watcher.monitor


@pytest.mark.parametrize("what", ["DataParallel", "spmd_typechecking"])
def test_a_model_that_cannot_be_watched_trains_on(titan_ranks, tmp_path, what):
    outcomes = titan_ranks(2, train_unsupported, Case(tp=2, steps=5), tmp_path, what)

    assert [outcome.value for outcome in outcomes] == [(5, None)] * 2
    [warning] = [text for outcome in outcomes for text in outcome.warnings]
    assert "nothing is watched, and training goes on" in warning and what in warning


def pass_the_config(folder):
    import titan_4

    with pytest.raises(TypeError, match=r"as config.build\(\) returns it.*Trainer.Config"):
        watch_trainer(titan_4.trainer_config(Case(), folder))


def test_a_config_in_place_of_the_trainer_is_refused(titan_ranks, tmp_path):
    titan_ranks(1, pass_the_config, tmp_path)


def attend_to_documents(*args):
    import titan_4

    return titan_4.attend_to_documents(*args)


@pytest.mark.parametrize(
    ("backend", "dtype", "has_sinks"),
    [
        ("sliding", torch.float32, False),
        ("varlen", torch.float32, False),
        ("varlen", torch.float16, False),
        ("varlen", torch.bfloat16, True),
    ],
)
def test_attention_within_documents(titan_ranks, tmp_path, backend, dtype, has_sinks):
    [outcome] = titan_ranks(1, attend_to_documents, tmp_path, backend, dtype, has_sinks)

    def is_unknown(kind, name):
        return has_sinks and kind == "attention_entropy"

    assert_matches(read_statistics(tmp_path), outcome.value, without=is_unknown)
    assert ["has sinks" in text for text in outcome.warnings] == [True] * has_sinks


def test_a_longer_healthy_run_raises_no_alert(titan_ranks, tmp_path):
    """It is long enough for the rules that need a history, and for the later checks."""
    case = Case(MOE, fsdp=2, ep=2, max_norm=1.0, steps=LONGER_RUN)
    titan_ranks(case.world_size, train, case, tmp_path)
    assert_is_quiet(tmp_path / "tb" / "shardscope")


def follow_the_manual(folder):
    import titan_4

    run_block("watch_trainer(trainer)", trainer=titan_4.build_trainer(Case(), folder))


def test_the_manuals_recipe_runs(titan_ranks, tmp_path):
    titan_ranks(1, follow_the_manual, tmp_path)
    assert shardscope.load(tmp_path / "tb" / "shardscope").steps.tolist() == [1, 2, 3]
