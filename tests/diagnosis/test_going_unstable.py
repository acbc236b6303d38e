"""The example's runs really go unstable, and the alerts come before the loss shows it."""

import numpy as np
import pytest

import go_unstable
import shardscope


def train(logdir, recipe):
    go_unstable.train(recipe, logdir, steps=200)
    run = shardscope.load(logdir)
    return run, run.series("model/loss")[1]


def share_of_busier_half(run, router):
    loads = np.sort(run.expert_loads[router][-20:].sum(axis=0))
    return loads[len(loads) // 2 :].sum() / loads.sum()


@pytest.mark.parametrize(
    ("name", "rule"), [("attention", "attention_logit"), ("experts", "dead_experts")]
)
def test_the_layer_is_named_while_the_loss_is_still_falling(tmp_path, name, rule):
    recipe = go_unstable.RECIPES[name]
    run, losses = train(tmp_path / name, recipe)
    safe_run, safe_losses = train(tmp_path / "safeguarded", recipe.safeguarded())
    first = next(alert for alert in run.alerts if alert.rule == rule)
    assert first.name.startswith("layers.") and first.step < 70
    before = slice(first.step - 10, first.step)
    assert losses[before].mean() < min(1.05 * safe_losses[before].mean(), losses[:10].mean())

    if name == "attention":
        assert run.series(f"attention_logit.max/{first.name}")[1][-1] > 1000
        assert losses[-20:].mean() > 1.05 * safe_losses[-20:].mean()
        assert rule not in {alert.rule for alert in safe_run.alerts}
    else:
        assert share_of_busier_half(run, first.name) > 0.95
        assert share_of_busier_half(safe_run, first.name) < 0.8


def test_the_healthy_recipe_raises_no_alert(tmp_path):
    run, losses = train(tmp_path, go_unstable.RECIPES["healthy"])
    assert not run.alerts and losses[-20:].mean() < 0.7 * losses[0]
