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
        ours.step(optimizer)
        assert not replaced_since(before)
    [report] = reports
    assert report.scalars()["weight_grad.mean/weight"] == 3
    assert report.scalars()["activation_grad.mean/(root)"] == 1
    assert not {"step", "unscale_", "update"} & {*vars(ours), *vars(theirs)}
