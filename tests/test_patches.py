"""Process-wide patches are made only when needed, only by ``watch``, and are undone."""

import sys

import pytest
import torch

from support.loops import forward, take_step, unit

CLIPPING = {
    "_get_total_norm",
    "get_total_norm",
    "_clip_grads_with_norm_",
    "clip_grads_with_norm_",
    "_group_tensors_by_device_and_dtype",
}
GRAPHS = {"capture_begin", "capture_end", "replay", "make_graphed_callables"}

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")


def torchs_functions():
    """Every function of torch's loaded Python modules and of their classes, by where it is."""
    owners = [module for name, module in list(sys.modules.items()) if name.startswith("torch")]
    for module in list(owners):
        owners += [value for value in vars(module).values() if type(value) is type]
    owners += [torch.cuda.CUDAGraph]
    functions = {}
    for owner in owners:
        for name, value in vars(owner).items():
            if type(value) is type(unit):
                functions[id(owner), name] = value
    return functions


def replaced_since(before):
    now = torchs_functions()
    return {place[1] for place, function in before.items() if now.get(place) is not function}


@pytest.fixture
def before():
    take_step(*unit())  # torch patches its own optimizer at the first step.
    return torchs_functions()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {*CLIPPING, "scale"}),
        ({"grad_scale": 1}, CLIPPING),
        ({"grad_scale": 1, "every": 2}, {*CLIPPING, "run_start_callbacks", "nnmodule_has_hooks"}),
        ({"kinds": "activation"}, {"scale"}),
        ({"kinds": "activation", "grad_scale": 1}, set()),
    ],
)
def test_on_a_cpu_only_what_the_options_need_is_patched(watch, before, options, expected):
    in_this_torch = {name for _, name in before}
    with watch(*unit(), **options):
        assert replaced_since(before) == expected & in_this_torch
    assert not replaced_since(before)


def test_graphs_are_patched_where_there_is_an_accelerator(simulated, watch, before):
    with watch(*unit(), kinds="activation", grad_scale=1):
        assert replaced_since(before) == GRAPHS
    assert not replaced_since(before)


def test_training_patches_nothing_more_and_another_models_scaler_is_passed_over(watch, reports):
    (model, optimizer), (other, others_optimizer) = unit(), unit()
    ours, theirs = (torch.amp.GradScaler("cpu", init_scale=scale) for scale in (8.0, 64.0))
    with watch(model, optimizer):
        before = torchs_functions()
        theirs.scale(forward(other, 5)).backward()
        loss = ours.scale(forward(model, 3))
        methods = dict(vars(ours))
        loss.backward()
        assert vars(ours).keys() == methods.keys()
        ours.unscale_(optimizer)
        theirs.step(others_optimizer)
        theirs.update()
        assert not {"step", "unscale_", "update"} & vars(theirs).keys()
        ours.step(optimizer)
        assert not replaced_since(before)
    [report] = reports
    assert report.scalars()["weight_grad.mean/weight"] == 3
    assert report.scalars()["activation_grad.mean/(root)"] == 1
    assert not {"step", "unscale_", "update"} & {*vars(ours), *vars(theirs)}


class Unhashable(torch.amp.GradScaler):
    __hash__ = None


class TakesKeywords(torch.optim.SGD):
    def step(self, step, method, name):
        return super().step()


def test_a_scaler_of_any_class_passes_on_any_keyword(watch, reports):
    model, scaler = unit()[0], Unhashable("cpu", init_scale=8.0)
    optimizer = TakesKeywords(model.parameters(), 0.0)
    with watch(model, optimizer):
        scaler.scale(forward(model, 3)).backward()
        scaler.step(optimizer, step=1, method=2, name=3)
    assert reports[0].scalars()["weight_grad.mean/weight"] == 3


def test_two_monitors_leave_nothing_on_each_others_scalers(watch, tmp_path):
    runs = [(*unit(), torch.amp.GradScaler("cpu")) for _ in range(2)]
    monitors = [watch(*run[:2], logdir=tmp_path / str(n)) for n, run in enumerate(runs)]
    for model, optimizer, scaler in runs:
        scaler.scale(forward(model, 1)).backward()
        scaler.step(optimizer)
    for monitor in monitors:
        monitor.close()
    assert not any({"step", "unscale_", "update"} & vars(run[2]).keys() for run in runs)
