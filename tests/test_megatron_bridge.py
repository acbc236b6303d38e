"""Megatron-Bridge's own ``pretrain()`` under the callback: `make test-megatron-bridge`."""

import importlib

import pytest

import shardscope
from support.attention import assert_same_loads
from support.frameworks import ALL_KINDS
from support.manual import run_block
from support.pretraining import PP as PP_FLAG
from support.pretraining import (
    assert_equals_megatrons_log,
    assert_stopped_for_nan,
    own_scalars,
    warnings_of,
)
from support.ranks import Ranks
from support.reference import assert_bitwise_equal, assert_matches

pytestmark = pytest.mark.megatron_lm

TP = {"model.tensor_model_parallel_size": 2}
SP = {**TP, "model.sequence_parallel": True}
PP = {"model.pipeline_model_parallel_size": 2}
DISTRIBUTED = {"optimizer.use_distributed_optimizer": True, "ddp.use_distributed_optimizer": True}
GATHER = {**DISTRIBUTED, "ddp.overlap_grad_reduce": True, "ddp.overlap_param_gather": True}
OWN_GROUPS = {"dist.use_decentralized_pg": True, "dist.use_gloo_process_groups": False}
MEGATRON_FSDP = DISTRIBUTED | {
    "ddp.use_megatron_fsdp": True,
    "ddp.data_parallel_sharding_strategy": "optim_grads_params",
    "ddp.gradient_reduce_div_fusion": False,
    "checkpoint.ckpt_format": "fsdp_dtensor",
}
MOE = {
    "model.num_moe_experts": 4,
    "model.add_bias_linear": False,
    "model.moe_router_load_balancing_type": "none",
    "model.moe_token_dispatcher_type": "alltoall",
}


@pytest.fixture(scope="module")
def bridge_ranks():
    pool = Ranks("support.megatron_bridge")
    yield pool
    pool.close()


def in_bridge(function, *args, **kwargs):
    """Calls a function of ``support.megatron_bridge``, which only ranks may import."""
    return getattr(importlib.import_module("support.megatron_bridge"), function)(*args, **kwargs)


def saving(folder, interval):
    return {
        "checkpoint.save": str(folder),
        "checkpoint.load": str(folder),
        "checkpoint.save_interval": interval,
    }


CASES = {
    "tp and pp": (4, {}, {**SP, **PP}),
    "gathered parameters": (2, {"train.train_iters": 3}, GATHER),
    "experts": (2, MOE, {"model.expert_model_parallel_size": 2}),
    "weight shards": (2, {}, {"model.tensor_parallel_num_weight_shards": 2}),
    "groups of its own": (4, {}, TP | OWN_GROUPS),
}


@pytest.mark.parametrize("case", CASES)
def test_every_row_equals_the_one_process_value(bridge_ranks, tmp_path, case):
    size, model, layout = CASES[case]
    state = ["exp_avg"]
    expected = bridge_ranks(1, in_bridge, "reference", model, attention=True, state=state)[0].value
    kinds = [*ALL_KINDS, "update", *state]
    outcomes = bridge_ranks(size, in_bridge, "watched", tmp_path, model | layout, kinds=kinds)
    assert_matches(own_scalars(tmp_path), expected, noise=1e-7)
    assert_same_loads(tmp_path, expected)
    assert_equals_megatrons_log(tmp_path, list(expected))
    assert not warnings_of(outcomes) and not shardscope.load(tmp_path).alerts


def test_training_is_bitwise_the_same(bridge_ranks, tmp_path):
    settings = {**GATHER, "model.hidden_dropout": 0.1, "train.train_iters": 4}
    bare = bridge_ranks(2, in_bridge, "unwatched", settings)
    watched = bridge_ranks(2, in_bridge, "watched", tmp_path, settings, stop_on=["nonfinite"])
    assert_bitwise_equal(watched, bare)


def test_megatron_fsdp_costs_the_charts_and_not_the_job(bridge_ranks, tmp_path):
    bare = bridge_ranks(2, in_bridge, "unwatched", MEGATRON_FSDP)
    options = {"strict": False, "stop_on": ["nonfinite"]}
    watched = bridge_ranks(2, in_bridge, "watched", tmp_path, MEGATRON_FSDP, **options)
    assert_bitwise_equal(watched, bare)
    [warning] = warnings_of(watched)
    assert "training goes on: Megatron-FSDP" in warning and not own_scalars(tmp_path)


def test_steps_are_bridges_with_evaluation_skipped_iterations_and_a_resume(bridge_ranks, tmp_path):
    settings = saving(tmp_path / "saved", 3) | {
        "train.train_iters": 7,
        "train.iterations_to_skip": [5],
        "scheduler.lr_warmup_iters": 6,
        "validation.eval_interval": 2,
        "validation.eval_iters": 1,
    }
    first, resumed = tmp_path / "first", tmp_path / "resumed"
    assert not warnings_of(bridge_ranks(2, in_bridge, "watched", first, settings | TP))
    settings |= {"checkpoint.ckpt_step": 3, "checkpoint.save": None}
    assert not warnings_of(bridge_ranks(2, in_bridge, "watched", resumed, settings | PP))
    assert_equals_megatrons_log(first, [1, 2, 3, 4, 6, 7])
    assert_equals_megatrons_log(resumed, [4, 6, 7])
    tokens = shardscope.load(first, names="(root)", kinds="activation", stats="count")
    assert tokens.values["count"].ravel().tolist() == [8 * 32] * 6


def test_a_restart_in_the_same_process_gets_a_new_monitor_and_one_curve(bridge_ranks, tmp_path):
    logdir = tmp_path / "run"
    settings = saving(tmp_path / "saved", 2) | TP | {"train.train_iters": 5}
    outcomes = bridge_ranks(2, in_bridge, "restarted", logdir, settings, fatal_step=4)
    assert [outcome.value for outcome in outcomes] == [(3, [], True)] * 2
    run = shardscope.load(logdir)
    assert run.steps.tolist() == [1, 2, 3, 4, 5] and not warnings_of(outcomes)
    assert [attempt.first_step for attempt in run.attempts.values()] == [1, 3]


def test_an_alert_is_logged_though_bridge_filters_warnings(bridge_ranks, tmp_path):
    outcomes = bridge_ranks(1, in_bridge, "with_nan", 2, tmp_path, {"train.train_iters": 5})
    assert outcomes[0].value == (5, None)
    alert = shardscope.load(tmp_path).alerts[0]
    assert any(str(alert) in text for text in warnings_of(outcomes))


def test_bridges_nan_check_leaves_an_alert_for_the_step_that_it_stops(bridge_ranks, tmp_path):
    settings = {"train.train_iters": 5, "ddp.check_for_nan_in_grad": True}
    [outcome] = bridge_ranks.outcomes(1, in_bridge, "with_nan", 3, tmp_path, settings)
    assert "found NaN" in outcome.error
    run = shardscope.load(tmp_path)
    [alert] = run.alerts
    assert (alert.step, alert.name, run.steps.tolist()) == (3, "decoder.layers.0.mlp", [1, 2])


def test_watch_pretrain_points_to_the_callback(bridge_ranks):
    [warning] = warnings_of(bridge_ranks(1, in_bridge, "with_the_wrong_integration"))
    assert "shardscope.integrations.megatron_bridge.ShardscopeCallback()" in warning


def test_no_option_gets_into_what_bridge_writes(bridge_ranks, tmp_path):
    secret = "a-secret-in-an-option"
    settings = saving(tmp_path / "bridge", 1) | {
        "logger.tensorboard_dir": str(tmp_path / "bridge"),
        "logger.save_config_filepath": str(tmp_path / "config.yaml"),
    }
    outcomes = bridge_ranks(1, in_bridge, "with_its_log", tmp_path / secret, settings)
    files = [tmp_path / "config.yaml", *filter(lambda f: f.is_file(), tmp_path.glob("bridge/**/*"))]
    assert "run_config.yaml" in [file.name for file in files]
    assert not [file for file in files if secret.encode() in file.read_bytes()]
    assert "ShardscopeCallback" in outcomes[0].value and secret not in outcomes[0].value


@pytest.mark.parametrize(("size", "layout"), [(2, GATHER), (4, PP | TP)])
def test_stop_on_ends_all_ranks_at_one_step_after_the_save_under_way(
    bridge_ranks, tmp_path, size, layout
):
    settings = saving(tmp_path / "saved", 3) | layout | {"train.train_iters": 20}
    settings["checkpoint.async_save"] = True
    job = ("with_slow_saves", "with_nan", 4, tmp_path / "run", settings)
    outcomes = bridge_ranks(size, in_bridge, *job, stop_on=["nonfinite"])
    assert_stopped_for_nan(outcomes, tmp_path / "run", tmp_path / "saved")


def test_stop_on_lets_an_asynchronous_save_of_megatron_lm_finish(bridge_ranks, tmp_path):
    """It is here because only this suite has the package that writes such checkpoints."""
    flags = f"{PP_FLAG} --train-iters 20 --save {tmp_path / 'saved'} --save-interval 3 --async-save"
    flags += " --use-persistent-ckpt-worker"
    job = ("with_slow_saves", "megatron_lm.with_nan", 4, tmp_path / "run", flags)
    outcomes = bridge_ranks(2, in_bridge, *job, stop_on=["nonfinite"])
    assert_stopped_for_nan(outcomes, tmp_path / "run", tmp_path / "saved")


def follow_the_manual(logdir):
    def pretrain(config, forward_step, callbacks):
        in_bridge("unwatched", config, *callbacks)  # This builds the config, and calls Bridge's.

    settings = {"logger.tensorboard_dir": str(logdir)}
    run_block("integrations.megatron_bridge", pretrain=pretrain, config=settings, forward_step=None)


def test_the_manuals_recipe_runs(bridge_ranks, tmp_path):
    bridge_ranks(1, follow_the_manual, tmp_path)
    assert shardscope.load(tmp_path).steps.tolist() == [1, 2]
