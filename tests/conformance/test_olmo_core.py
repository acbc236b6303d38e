"""OLMo-core's ``fit()`` with ``ShardscopeCallback``, against the unsharded model."""

import dataclasses
import json
import logging
import queue

import pytest
from one_process import assert_same_weights, whole_weights
from trainers import (
    LONGER_RUN,
    STOP_STEP,
    STOPPING,
    assert_is_quiet,
    assert_same_losses,
)

import shardscope
from support.conformance import assert_conforms
from support.frameworks import ALL_KINDS
from support.manual import run_block
from support.ranks import Ranks
from support.reference import assert_bitwise_equal


@dataclasses.dataclass(frozen=True)
class Case:
    replicas: int = 2
    data_parallel: str = "fsdp"
    tp: int = 1
    cp: int = 1
    pp: int = 1
    skips_steps: bool = False
    """Whether the optimizer is ``SkipStepAdamW``, for which the trainer reduces the loss early."""
    steps: int = 3
    save_every: int = 0
    saves_at_start: bool = True
    """Such a checkpoint steps the optimizer with a rate of 0, which the reference does not."""

    @property
    def world_size(self):
        return self.replicas * self.tp * self.cp * self.pp

    @property
    def line(self):
        """Its line in the table of stacks."""
        if self.cp > 1:
            return "Ulysses"
        return "TP" if self.tp > 1 else "DDP, FSDP and HSDP"


CASES = {
    "DDP": Case(data_parallel="ddp"),
    "FSDP": Case(skips_steps=True),
    "HSDP": Case(replicas=4, data_parallel="hsdp"),
    "TP": Case(replicas=1, tp=2),
    "FSDP and TP": Case(tp=2, skips_steps=True),
    "Ulysses": Case(replicas=1, cp=2),
}


@pytest.fixture(scope="module")
def olmo_ranks():
    pool = Ranks("olmo", "shardscope.integrations.olmo_core")
    yield pool
    pool.close()


def train_unsharded(case):
    import olmo

    return olmo.train_unsharded(case)


def train(case, folder, is_watched=True):
    """Train on this rank, with the callback in the config, and return the final weights."""
    import olmo

    from shardscope.integrations.olmo_core import ShardscopeCallback

    config = olmo.trainer_config(case, folder)
    if is_watched:
        config.add_callback("shardscope", ShardscopeCallback(kinds=ALL_KINDS, strict=True))
    trainer = olmo.build_trainer(case, config)
    trainer.fit()
    return whole_weights(trainer.train_module.model)


@pytest.mark.parametrize("name", CASES)
def test_the_one_line_logs_what_one_process_would(olmo_ranks, tmp_path, name):
    case, logdir = CASES[name], tmp_path / "shardscope"
    expected, losses = olmo_ranks(1, train_unsharded, case)[0].value

    outcomes = olmo_ranks(case.world_size, train, case, tmp_path)

    assert_same_weights(outcomes, expected)
    assert_same_losses(logdir, losses)
    assert_conforms(
        "ai2-olmo-core", case.line, logdir, expected.steps, outcomes, unclipped=expected.unclipped
    )


def test_watching_changes_no_bit_of_training(olmo_ranks, tmp_path):
    case = CASES["TP"]
    watched = olmo_ranks(case.world_size, train, case, tmp_path)
    plain = olmo_ranks(case.world_size, train, case, tmp_path, is_watched=False)
    assert_bitwise_equal(watched, plain)


def test_a_resumed_run_goes_on_with_the_trainers_numbers(olmo_ranks, tmp_path):
    case, logdir = Case(steps=4, save_every=2, saves_at_start=False), tmp_path / "shardscope"
    expected, losses = olmo_ranks(1, train_unsharded, case)[0].value

    olmo_ranks(2, train, dataclasses.replace(case, steps=2), tmp_path, is_watched=False)
    outcomes = olmo_ranks(2, train, case, tmp_path)

    for step in (1, 2):
        del expected.steps[step], expected.unclipped[step], losses[step]
    assert_same_weights(outcomes, expected)
    assert_same_losses(logdir, losses)
    assert_conforms(
        "ai2-olmo-core", case.line, logdir, expected.steps, outcomes, unclipped=expected.unclipped
    )


def add_to_built_trainer(case, folder, options, settings=None, hides_optimizer=False):
    import olmo

    from shardscope.integrations.olmo_core import ShardscopeCallback

    config = olmo.trainer_config(case, folder).replace(**settings or {})
    trainer = olmo.build_trainer(case, config)
    if hides_optimizer:
        trainer.train_module.optim = olmo.OwnOptimizer(trainer.train_module.optim)
    callback = ShardscopeCallback(**options)
    trainer.add_callback("shardscope", callback)
    trainer.fit()
    return trainer.global_step, callback.monitor is not None


def test_stop_on_stops_all_ranks_at_one_step_and_saves_nothing(olmo_ranks, tmp_path):
    case = Case(steps=8, save_every=3)

    outcomes = olmo_ranks(2, add_to_built_trainer, case, tmp_path, STOPPING)

    assert [outcome.value for outcome in outcomes] == [(STOP_STEP, True)] * 2
    assert sorted(path.name for path in tmp_path.glob("step*")) == ["step0", "step3"]
    run = shardscope.load(tmp_path / "shardscope")
    assert list(run.steps) == list(range(1, STOP_STEP + 1))
    assert [alert.rule for alert in run.alerts] == ["planted"]


def skip_the_second_step(case, folder):
    from olmo_core.train.common import StepSkipRange

    add_to_built_trainer(case, folder, {}, {"steps_to_skip": [StepSkipRange(2, 3)]})


def test_steps_that_the_trainer_skips_keep_their_numbers(olmo_ranks, tmp_path):
    outcomes = olmo_ranks(2, skip_the_second_step, Case(steps=4), tmp_path)

    run = shardscope.load(tmp_path / "shardscope")
    assert list(run.steps) == [1, 3, 4]
    assert not run.alerts and not outcomes[0].warnings


def test_an_optimizer_that_cannot_be_watched_trains_on(olmo_ranks, tmp_path):
    outcomes = olmo_ranks(
        2, add_to_built_trainer, Case(steps=6), tmp_path, STOPPING, hides_optimizer=True
    )

    assert [outcome.value for outcome in outcomes] == [(6, False)] * 2
    [warning] = [text for outcome in outcomes for text in outcome.warnings]
    assert "nothing is watched, and training goes on" in warning


def begin_with_a_pipeline(folder):
    """OLMo-core's pipeline schedules need a GPU, so this only calls the callback as fit() would."""
    import olmo

    from shardscope.integrations.olmo_core import ShardscopeCallback

    case, callback = Case(replicas=1, pp=2), ShardscopeCallback(**STOPPING)
    trainer = olmo.build_trainer(case, olmo.trainer_config(case, folder))
    trainer.add_callback("shardscope", callback)
    for event in (callback.pre_train, callback.pre_optim_step, callback.post_step, callback.close):
        event()
    return callback.monitor


def test_a_pipeline_is_not_watched_and_nothing_raises(olmo_ranks, tmp_path):
    outcomes = olmo_ranks(2, begin_with_a_pipeline, tmp_path)

    assert [outcome.value for outcome in outcomes] == [None] * 2
    [warning] = [text for outcome in outcomes for text in outcome.warnings]
    assert "TransformerPipelineTrainModule is not supported" in warning


def test_a_bucket_that_fsspec_lacks_moves_the_run_to_the_work_folder(olmo_ranks, tmp_path):
    case, settings = Case(replicas=1), {"save_folder": "weka://run", "work_dir": str(tmp_path)}

    [outcome] = olmo_ranks(1, add_to_built_trainer, case, tmp_path, {}, settings)

    assert list(shardscope.load(tmp_path / "shardscope").steps) == [1, 2, 3]
    [warning] = outcome.warnings
    assert str(tmp_path / "shardscope") in warning


SECRET = "hunter2"


def train_from_merged_config(case, folder):
    """What OLMo-core's scripts do with a config. Returns all text that it gave on the way."""
    import olmo
    from olmo_core.train.callbacks import ConfigSaverCallback

    from shardscope.integrations.olmo_core import ShardscopeCallback

    texts, handler = [], logging.Handler()
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("olmo_core").addHandler(handler)
    logging.getLogger("olmo_core").setLevel(logging.DEBUG)

    reports = queue.Queue()  # It holds a lock, so it cannot be copied.
    callback = ShardscopeCallback(logdir=str(folder / SECRET), on_report=reports.put)
    config = (
        olmo.trainer_config(case, folder / "saved")
        .with_callback("shardscope", callback)
        .with_callback("config_saver", ConfigSaverCallback())
        .merge(["max_duration.value=2"])
    )
    trainer = olmo.build_trainer(case, config)
    trainer.callbacks["config_saver"].config = config.as_config_dict()
    trainer.fit()

    saved = json.loads((folder / "saved" / "step2" / "config.json").read_text())
    assert isinstance(type(config).from_dict(saved).callbacks["shardscope"], ShardscopeCallback)
    assert reports.qsize() == 2
    return [*texts, repr(config), repr(trainer), repr(config.as_dict(json_safe=True))]


def test_options_survive_a_configs_copies_and_are_written_nowhere(olmo_ranks, tmp_path):
    [outcome] = olmo_ranks(1, train_from_merged_config, Case(replicas=1, save_every=2), tmp_path)

    assert list(shardscope.load(tmp_path / SECRET).steps) == [1, 2]
    assert not any(SECRET in text for text in outcome.value)
    for path in (tmp_path / "saved").rglob("*"):
        assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path


def test_a_longer_healthy_run_raises_no_alert(olmo_ranks, tmp_path):
    """It is long enough for the rules that need a history, and for the later checks."""
    olmo_ranks(2, train, Case(skips_steps=True, steps=LONGER_RUN), tmp_path)
    assert_is_quiet(tmp_path / "shardscope")


def follow_the_manual(folder):
    import olmo

    case = Case(replicas=1)
    names = run_block("integrations.olmo_core", trainer_config=olmo.trainer_config(case, folder))
    olmo.build_trainer(case, names["trainer_config"]).fit()


def test_the_manuals_recipe_runs(olmo_ranks, tmp_path):
    olmo_ranks(1, follow_the_manual, tmp_path)
    assert shardscope.load(tmp_path / "shardscope").steps.tolist() == [1, 2, 3]
