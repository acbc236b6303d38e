"""When a step ends, which steps are measured, and what their gradients are divided by."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.profiler import profile

from support.loops import series, take_step, unit


def test_the_first_step_and_multiples_of_every_are_measured(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer, every=4, start_step=5) as monitor:
        for step in range(6, 20):
            take_step(model, optimizer, float(step))
            if step == 13:
                monitor.every = 1
            if step == 15:
                monitor.every = 6
    assert [report.step for report in reports] == [6, 8, 12, 14, 15, 18]
    assert series(reports, "activation.norm/(root)") == [6, 8, 12, 14, 15, 18]


def test_an_unmeasured_step_does_no_tensor_work(watch):
    model, optimizer = unit()

    def operations(observe=lambda *args: None):
        with profile() as profiler:
            observe("extra", model.weight)
            take_step(model, optimizer)
        return [event.name for event in profiler.events()]

    bare = operations()
    with watch(
        model, optimizer, every=100, kinds=["activation", "weight_grad", "update"]
    ) as monitor:
        take_step(model, optimizer)
        monitor.flush()
        assert operations(monitor.observe) == bare


def test_weights_are_those_before_the_update_and_gradients_can_be_taken_early(watch, reports):
    model, _ = unit()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with watch(model, optimizer) as monitor:
        for capture in (False, True):
            optimizer.zero_grad()
            model(torch.tensor([8.0])).backward()
            if capture:
                monitor.capture_grads()
            nn.utils.clip_grad_value_(model.parameters(), 0.25)
            optimizer.step()
    assert series(reports, "weight.max/weight") == [1, 0.75]
    assert series(reports, "weight_grad.max/weight") == [0.25, 8]


@pytest.mark.parametrize("scale", [1024, lambda: 1024.0, lambda: torch.tensor([1024.0])])
def test_a_loss_scale_is_divided_out(watch, reports, scale):
    model, optimizer = unit()
    with watch(model, optimizer, grad_scale=scale):
        take_step(model, optimizer, scale=1024)
    assert (
        series(reports, "weight_grad.norm/weight")
        == series(reports, "activation_grad.norm/(root)")
        == [1]
    )


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("mode", ["plain", "fused", "manual"])
def test_a_grad_scaler_is_followed_through_skipped_steps(watch, reports, mode, unscale):
    model, _ = unit()
    optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=mode == "fused")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=1)
    with watch(model, None if mode == "manual" else optimizer, grad_scale=scaler) as monitor:
        for x in (2.0, 3e38, 5.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([x])).sum()).backward()
            if unscale:
                scaler.unscale_(optimizer)
            if mode == "manual":
                monitor.step()
            scaler.step(optimizer)
            scaler.update()
    assert series(reports, "weight_grad.norm/weight") == [2, math.inf, 5]
    assert series(reports, "activation_grad.norm/(root)") == [1, 1, 1]
    assert [[alert.handled for alert in report.alerts] for report in reports] == [[], [True], []]
    assert not {"step", "unscale_", "update"} & {*vars(scaler)}


def test_fp16_gradients_with_no_known_scale_get_a_warning(watch, caplog):
    model = nn.Linear(1, 1).half()
    with watch(model) as monitor:
        model(torch.ones(1).half()).backward()
        monitor.step()
    assert "grad_scale=" in caplog.text


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closure_gives_the_gradient_of_the_weights_that_are_logged(
    watch, reports, optimizer_class
):
    model, _ = unit()
    optimizer = optimizer_class(model.parameters(), 0.1)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.tensor([3.0])).square().sum()
        loss.backward()
        return loss

    with watch(model, optimizer):
        assert optimizer.step(closure) == 9
        optimizer.step(closure=closure)
    weights = series(reports, "weight.max/weight")
    assert series(reports, "weight_grad.max/weight") == pytest.approx([18 * w for w in weights])


def test_an_optimizer_that_calls_its_parents_step_counts_once(watch, reports):
    class Child(torch.optim.SGD):
        def step(self):
            return super().step()

    model, _ = unit()
    optimizer = Child(model.parameters(), 0.0)
    with watch(model, optimizer):
        take_step(model, optimizer, 2.0)
        take_step(model, optimizer, 3.0)
    assert series(reports, "weight_grad.max/weight") == [2, 3]


def test_with_several_optimizers_a_step_ends_when_all_have_stepped_or_one_steps_again(
    watch, reports
):
    (first, often), (second, seldom) = unit(), unit()
    model = nn.Sequential(first, second)
    with watch(model, [often, seldom]):
        for step in range(1, 6):
            model.zero_grad()
            model(torch.tensor([float(step)])).backward()
            often.step()
            if step % 2 == 0:
                seldom.step()
    assert series(reports, "activation.norm/(root)") == [1, 2, 3, 4, 5]
    assert series(reports, "weight_grad.norm/0.weight") == [1, 2, 3, 4, 5]
    assert series(reports, "weight_grad.norm/1.weight") == [None, 2, None, 4, None]


def test_schedulers_work_whether_made_before_or_after(watch, reports):
    model, optimizer = unit()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
        with watch(model, optimizer):
            schedulers.append(torch.optim.lr_scheduler.StepLR(optimizer, 1))
            take_step(model, optimizer)
            for scheduler in schedulers:
                scheduler.step()
    assert len(reports) == 1


def test_the_wrong_optimizer_gets_a_warning_while_the_run_is_going(watch, caplog):
    (model, optimizer), (_, other) = unit(), unit()
    with watch(model, other):
        for _ in range(5):
            take_step(model, optimizer)
        assert "never stepped" in caplog.text
    assert caplog.text.count("never stepped") == 1


def test_hooks_that_never_fire_get_a_warning(watch, caplog):
    model, optimizer = unit()
    with watch(model, optimizer):
        take_step(model.forward, optimizer)
    assert "no module's hook has fired" in caplog.text


def test_observe_records_a_tensor_and_its_gradient(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        for x in (3.0, 4.0):
            doubled = 2 * model(torch.tensor([x]))
            assert monitor.observe("doubled", doubled) is None
            (5 * doubled).backward()
        optimizer.step()
        for arguments, cause in [
            (("(root)", doubled), "module"),
            (("x", 1.0), "tensor"),
            (("x", doubled, "split"), "sharded"),
        ]:
            with pytest.raises(ValueError, match=cause):
                monitor.observe(*arguments)
    assert series(reports, "activation.norm/doubled") == [10]
    assert series(reports, "activation_grad.mean/doubled") == [5]


def test_the_update_of_low_precision_weights_is_exact(watch, reports):
    model = nn.Linear(64, 64, bias=False).bfloat16()
    optimizer, before = (
        torch.optim.SGD(model.parameters(), 0.3, momentum=0.9),
        model.weight.double(),
    )
    with watch(model, optimizer, kinds=["update", "momentum_buffer"]):
        model(torch.randn(64).bfloat16()).square().sum().backward()
        optimizer.step()
    update = (model.weight.double() - before).norm().item()
    assert series(reports, "update.norm/weight") == pytest.approx([update])
    assert series(reports, "update.ratio/weight") == pytest.approx([update / before.norm().item()])
    assert series(reports, "momentum_buffer.max/weight") == [model.weight.grad.max().item()]


def test_a_report_is_immutable(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer):
        take_step(model, optimizer)
    reports[0].scalars().clear()
    with pytest.raises(AttributeError):
        reports[0].step = 7
    assert reports[0].scalars()["model/weight.norm"] == 1
