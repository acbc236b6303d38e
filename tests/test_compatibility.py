"""What has been released keeps working. Add to these lists; never take from them."""

import inspect
import math
import shutil

import numpy as np
import pytest

import shardscope
from shardscope.cli import main
from support.loops import OUTPUT, take_step, unit
from support.stored import DATA, TAG, ask_tab, checked, counting, series, write_run

DEFAULT_STATS = ("max", "min", "mean", "norm")
# For each function, its positional parameters in order, and the defaults of all optional ones.
SIGNATURES = {
    "watch": (
        ["model", "optimizer"],
        {
            **dict.fromkeys(["optimizer", "logdir", "group", "include", "exclude", "charts"]),
            **dict.fromkeys(["histograms", "placements", "grad_scale", "grad_reduction"]),
            "every": 1,
            "start_step": 0,
            "kinds": ("activation", "activation_grad", "weight", "weight_grad"),
            "stats": DEFAULT_STATS,
            "per_replica": False,
            "alerts": True,
            "on_report": None,
            "timeout": 1800,
            "strict": False,
        },
    ),
    "load": (["logdir"], {"names": None, "kinds": None, "stats": DEFAULT_STATS, "steps": None}),
    "ProcessGroup": (
        ["rank", "ranks", "tp_degree", "dp_degree"],
        {"pp_degree": 1, "cp_degree": 1, "order": "tp-cp-dp-pp"},
    ),
    "ProcessGroup.from_groups": ([], dict.fromkeys(["tp", "dp", "pp", "cp"])),
    "ProcessGroup.from_mesh": (["mesh"], {}),
    "Alert": (
        ["step", "rule", "kind", "name", "ranks", "message", "microbatch", "handled"],
        {"microbatch": None, "handled": False},
    ),
    "Monitor.observe": (["self", "name", "tensor", "placement"], {"placement": None}),
    "Monitor.explain": (["self", "pattern"], {"pattern": "*"}),
    **{f"Monitor.{name}": (["self"], {}) for name in ("step", "capture_grads", "flush", "close")},
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds_in_the_same_way(name):
    function, (positional, defaults) = shardscope, SIGNATURES[name]
    for part in name.split("."):
        function = getattr(function, part)
    signature = inspect.signature(function)
    assert list(signature.bind(*positional).arguments) == positional
    assert {key: signature.parameters[key].default for key in defaults} == defaults


def test_released_results_keep_their_members(watch, reports, tmp_path):
    model, optimizer = unit()
    with watch(model, optimizer):
        take_step(model, optimizer, 2)
    run = shardscope.load(tmp_path, kinds="activation")
    [report], [row], layout = reports, run.rows, run.layout
    assert (report.step, report.alerts, report.scalars()[OUTPUT]) == (1, (), 2)
    assert (row.kind, row.name, row.dtype) == ("activation", "(root)", "float32")
    assert (row.placement, row.source) == ("", "")
    assert (layout.tp, layout.cp, layout.dp, layout.pp) == (1, 1, 1, 1)
    assert (run.values["max"].tolist(), run.present.tolist(), run.alerts) == ([[2]], [[True]], ())


# Never write the runs in DATA again: they stand for what users have stored.


def test_a_run_of_format_1_stays_readable():
    run = shardscope.load(DATA / "format-1", stats=["mean", "std"])
    np.testing.assert_equal(run.series(TAG), ([1, 2, 3], [1, 2.5, math.nan]))
    np.testing.assert_equal(run.series("activation_grad.std/0")[1], [2, 5, math.nan])
    assert [(alert.step, alert.rule, alert.ranks) for alert in run.alerts] == [
        (3, "nonfinite", (0,))
    ]
    assert str(run.layout) == "1 rank"


def test_a_run_of_format_3_keeps_its_order_of_calls_and_its_clipping():
    """A module is called twice. The one between its calls jumps, then a gradient, then a NaN."""
    expected = [(12, "between", False), (18, "first.weight", True), (20, "between", False)]
    for alerts in (shardscope.load(DATA / "format-3").alerts, checked(DATA / "format-3")):
        assert [(alert.step, alert.name, alert.handled) for alert in alerts] == expected


def test_stored_expert_loads_stay_readable():
    run = shardscope.load(DATA / "format-2-experts")
    assert run.expert_loads["router"].tolist() == [[1, 0, 2], [0, 300, 0]]
    assert run.series("expert_load.max/router")[1].tolist() == [2, 300]


def test_stored_heads_experts_positions_and_inputs_stay_readable():
    run = shardscope.load(DATA / "format-3-causes")
    [alert] = run.alerts
    assert run.per_head["attention_logit"]["attention"].tolist() == [[1, 5], [1, 5]]
    outputs = run.per_expert["expert_output"]["experts"]
    np.testing.assert_allclose(outputs, [[12.5**0.5, math.nan]] * 2, rtol=1e-6)
    assert (alert.position, alert.shape) == ((3, 1), (4, 2))
    assert run.inputs(alert)["input_ids"].tolist() == [[0, 1, 3]]


def test_the_ranks_values_that_are_stored_with_an_alert_stay_readable():
    peers = ask_tab(DATA / "format-2-ranks", "details", name="0", step=2)["peers"]
    assert (peers["named"], peers["ranks"], peers["values"]) == ((1,), (0, 1), [3, "NaN"])


@pytest.mark.parametrize("is_reindexed", [False, True])
@pytest.mark.parametrize("name", ["format-1-resumed", "format-2-resumed"])
def test_a_stored_history_opens_whole_and_can_be_resumed(tmp_path, name, is_reindexed):
    """Steps 1 to 40 with a NaN at 39, a launch of one step, and a replay from step 36."""
    logdir = shutil.copytree(DATA / name, tmp_path / "run")
    if is_reindexed:
        assert main(["index", str(logdir)]) == 0
    replayed = counting(1, 36) | {37: 37.5, 38: 38.5}
    assert series(logdir) == replayed and series(logdir, attempt=2) == {1: 7}
    np.testing.assert_equal(series(logdir, attempt=1), counting(1, 40) | {39: math.nan})
    assert [alert.step for alert in shardscope.load(logdir, attempt=1).alerts] == [39]

    write_run(logdir, [39, 40], start_step=38)
    run = shardscope.load(logdir)
    assert series(logdir) == replayed | counting(39, 40) and not run.alerts
    assert [attempt.resumes for attempt in run.attempts.values()] == [None, None, 1, 3]


def test_a_run_that_stopped_in_a_step_opens():
    run = shardscope.load(DATA / "format-1-unfinished")
    [alert] = run.alerts
    assert (alert.step, alert.name, alert.ranks, alert.microbatch) == (2, "layers.4", (2,), 1)
    assert run.steps.tolist() == [1] and run.unfinished.unheard_ranks == (0,)


def test_the_public_surface_is_only_this():
    assert shardscope.__all__ == [
        "Alert",
        "Monitor",
        "ProcessGroup",
        "Report",
        "Run",
        "load",
        "watch",
    ]
    members = {name for name in vars(shardscope.Monitor) if not name.startswith("_")}
    assert members == {
        "capture_grads",
        "close",
        "configure",
        "every",
        "explain",
        "flush",
        "new_alerts",
        "observe",
        "scalar",
        "step",
    }


@pytest.mark.parametrize("is_reindexed", [False, True])
def test_stored_settings_and_trainers_logs_stay_readable(tmp_path, is_reindexed):
    logdir = shutil.copytree(DATA / "format-3-configured", tmp_path / "run")
    if is_reindexed:
        assert main(["index", str(logdir)]) == 0
    assert series(logdir) == {1: 1, 2: 2, 4: 4, 5: 5}
    np.testing.assert_equal(
        shardscope.load(logdir).series("model/reward"), ([1, 2, 3, 4, 5], [1, 2, math.nan, 4, 5])
    )
    assert ask_tab(logdir, "run")["changes"] == [{"step": 5, "text": "every=1 (was 2)"}]
