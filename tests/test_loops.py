"""Training loops as people write them. A step covers the passes that its update came from."""

import contextlib
import cProfile
import functools
import math
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardscope
from shardscope.capture.step import state, tracker
from support.loops import OUTPUT, forward, series, take_step, unit

GRADIENT = "weight_grad.mean/weight"
COUNTED = {"stats": ["mean", "max", "count"]}


def by_step(reports, tag):
    return {report.step: report.scalars().get(tag) for report in reports}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


class Parts(nn.Module):
    """Its root is never called, like a Lightning module's. Its first part is frozen."""

    def __init__(self):
        super().__init__()
        self.frozen = unit()[0].requires_grad_(False)
        self.head, self.optimizer = unit()

    def run(self, x):
        return self.head(self.frozen(x))


@pytest.fixture(params=["root", "parts", "checkpointed", "compiled", "compiled parts"])
def looped(request):
    """A model, its optimizer, how to run it, and the names of rows that should equal the input."""
    torch.compiler.reset()
    compile_ = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    if request.param.endswith("parts"):
        model = Parts()
        run = model.run if request.param == "parts" else compile_(model.run)
        return model, model.optimizer, run, ["frozen", "head"]
    inner, optimizer = unit()
    model = nn.Sequential(inner)
    runs = {
        "root": model,
        "checkpointed": lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
        "compiled": compile_(model),
    }
    return model, optimizer, runs[request.param], ["0", "(root)"]


def assert_covers(reports, names, inputs):
    """Each step's rows are of exactly these inputs."""
    for name in names:
        assert series(reports, f"activation.mean/{name}") == [sum(x) / len(x) for x in inputs], name
        assert series(reports, f"activation.count/{name}") == [len(x) for x in inputs], name
    assert series(reports, f"activation_grad.count/{names[-1]}") == [len(x) for x in inputs]


def test_a_batch_that_is_dropped_for_its_nan_raises_an_alert_and_nothing_else(
    watch, reports, looped
):
    model, optimizer, run, names = looped
    with watch(model, optimizer, **COUNTED):
        for x in (1, math.nan, 3, math.nan, 5, 6):
            loss = forward(run, x)
            if not loss.isfinite():
                continue
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_covers(reports, names, [[1], [3], [5], [6]])
    [alert] = reports[1].alerts
    assert (alert.rule, alert.name, alert.ranks, alert.microbatch) == (
        "nonfinite",
        names[0],
        (0,),
        0,
    )
    assert "NaN" in alert.message and "the update did not come from" in alert.message
    assert len(reports[2].alerts) == 1 and not reports[3].alerts


CLEARINGS = {
    "to none": lambda model, optimizer: optimizer.zero_grad(),
    "to zero": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "by hand": lambda model, optimizer: [
        p.grad.zero_() for p in optimizer.param_groups[0]["params"]
    ],
}


@pytest.mark.parametrize("how", CLEARINGS)
def test_passes_whose_gradients_were_cleared_do_not_count(watch, reports, looped, how):
    model, optimizer, run, names = looped
    with watch(model, optimizer, **COUNTED):
        for x in (100, 200):
            forward(run, x).backward()
        last = forward(run, 1)
        CLEARINGS[how](model, optimizer)
        last.backward()
        forward(run, 3).backward()
        optimizer.step()
    assert_covers(reports, names, [[1, 3]])


@pytest.mark.parametrize("update_mode", ["train", "eval"])
def test_rollouts_do_not_count(watch, reports, looped, update_mode, caplog):
    model, optimizer, run, names = looped
    with watch(model, optimizer, **COUNTED):
        for step in (1, 2):
            model.train()
            with torch.no_grad():
                for _ in range(3):
                    forward(run, 100)
            model.train(update_mode == "train")
            take_step(run, optimizer, step)
    assert_covers(reports, names, [[1], [2]])
    assert not warnings_in(caplog)


@pytest.mark.parametrize("has_graph", [True, False])
def test_a_target_that_is_computed_after_the_trained_pass_does_not_count(
    watch, reports, looped, has_graph
):
    model, optimizer, run, names = looped
    with watch(model, optimizer, **COUNTED):
        value = forward(run, 2)
        with torch.set_grad_enabled(has_graph):
            target = forward(run, 100).detach()
        (value - target).backward()
        optimizer.step()
    assert_covers(reports, names, [[2]])


def test_an_evaluation_that_forgot_no_grad_does_not_count(watch, reports, looped):
    model, optimizer, run, names = looped
    with watch(model, optimizer, **COUNTED):
        model.eval()
        forward(run, math.nan)
        model.train()
        take_step(run, optimizer, 2)
    assert_covers(reports, names, [[2]])
    assert not reports[0].alerts


def test_an_encoder_under_no_grad_goes_with_the_batch_that_it_prepares(watch, reports):
    model = Parts()
    with watch(model, model.optimizer, **COUNTED):
        for x in (1, 100, 3):
            with torch.no_grad():
                features = model.frozen(torch.tensor([float(x)]))
            loss = model.head(features).sum()
            if x < 100:
                loss.backward()
        model.optimizer.step()
    assert_covers(reports, ["frozen", "head"], [[1, 3]])


def test_a_teacher_that_shares_a_module_with_its_student_is_no_rollout(watch, reports):
    model = Parts()
    model.shared = nn.ReLU()
    with watch(model, model.optimizer, **COUNTED):
        model.eval()
        model.frozen(torch.tensor([100.0]))
        model.train()
        for x in torch.tensor([[1.0], [3.0]]):
            with torch.no_grad():
                target = model.shared(model.frozen(x))
            (model.shared(model.head(x)) - target).backward()
        model.optimizer.step()
    assert_covers(reports, ["frozen", "shared", "head"], [[1, 3]])


def test_a_rollout_is_told_from_training_when_the_root_returns_no_tensor(watch, reports):
    model = Parts()
    model.forward = lambda x: torch.distributions.Normal(model.run(x), 1.0)
    with watch(model, model.optimizer, kinds="activation"):
        with torch.no_grad():
            model(torch.tensor([100.0]))
        model(torch.tensor([2.0])).mean.sum().backward()
        model.optimizer.step()
    assert series(reports, "activation.mean/head") == [2]


def test_another_threads_rollout_during_a_forward_pass_does_not_count(watch, reports):
    inner, optimizer = unit()
    model = nn.Sequential(inner)
    rollout = threading.Thread(target=torch.no_grad()(lambda: forward(model, 100)))

    def interleave(module, args):
        if torch.is_grad_enabled():
            rollout.start()
            rollout.join()

    inner.register_forward_pre_hook(interleave)
    with watch(model, optimizer, **COUNTED):
        take_step(model, optimizer, 2)
    assert_covers(reports, ["0", "(root)"], [[2]])


def test_what_is_observed_of_a_dropped_batch_is_dropped_with_it(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        for x in (100, 2):
            loss = forward(model, x)
            monitor.observe("loss", loss.detach())
        loss.backward()
        optimizer.step()
    assert series(reports, "activation.mean/loss") == [2]


def test_a_microbatch_that_is_redone_after_its_backward_pass_raised(watch, reports):
    class OutOfMemory(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            raise MemoryError

    model, optimizer = unit()
    with watch(model, optimizer, **COUNTED):
        with pytest.raises(MemoryError):
            model(OutOfMemory.apply(torch.tensor([100.0], requires_grad=True))).sum().backward()
        take_step(model, optimizer, 2)
    assert_covers(reports, ["(root)"], [[2]])


def test_a_forward_pass_that_raises_does_not_count(watch, reports):
    inner, optimizer = unit()
    model = nn.Sequential(inner, nn.Unflatten(0, (1, 1)))
    with watch(model, optimizer, **COUNTED):
        with pytest.raises(RuntimeError):
            model(torch.ones(3, 1))
        take_step(model, optimizer, 2)
    assert_covers(reports, ["0", "(root)"], [[2]])


def test_gradients_that_the_loop_accumulates_itself_come_from_all_its_passes(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer, **COUNTED):
        total = 0
        for x in (1, 3):
            forward(model, x).backward()
            total = total + model.weight.grad
            optimizer.zero_grad()
        model.weight.grad = total
        optimizer.step()
    assert_covers(reports, ["(root)"], [[1, 3]])


def test_gradients_that_the_loop_moves_to_main_grad_come_from_all_its_passes(watch, reports):
    model, optimizer = unit()
    model.weight.main_grad = torch.zeros(1, 1)
    with watch(model, optimizer, **COUNTED):
        for x in (1, 3):
            forward(model, x).backward()
            model.weight.main_grad += model.weight.grad
            model.weight.grad = None
        optimizer.step()
    assert_covers(reports, ["(root)"], [[1, 3]])


def test_freezing_layers_by_deleting_their_gradients_drops_no_pass(watch, reports):
    model = nn.Sequential(*(unit()[0] for _ in range(40)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, **COUNTED):
        for x in (1, 3):
            forward(model, x).backward()
            model[:30].zero_grad()
        optimizer.step()
    assert_covers(reports, ["(root)"], [[1, 3]])


def test_an_update_from_no_gradients_has_no_activations_and_says_so(watch, reports, caplog):
    model, optimizer = unit()
    with watch(model, optimizer):
        forward(model, 100).backward()
        optimizer.zero_grad()
        optimizer.step()
    [warning] = warnings_in(caplog)
    assert series(reports, OUTPUT) == [None] and "had been cleared" in warning


def test_clipping_each_microbatch_clears_nothing(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer, **COUNTED):
        for x in (1, 3):
            forward(model, x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    assert_covers(reports, ["(root)"], [[1, 3]])


def test_a_pass_that_only_finds_an_adversarial_input_does_not_count(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer, **COUNTED):
        x = torch.tensor([100.0], requires_grad=True)
        torch.autograd.grad(model(x).sum(), x)
        forward(model, 2).backward()
        optimizer.step()
        [model.weight.grad] = torch.autograd.grad(forward(model, 3), model.weight)
        optimizer.step()
        forward(model, 4).backward(inputs=[model.weight])
        forward(model, 6).backward()
        optimizer.step()
    assert_covers(reports, ["(root)"], [[2], [3], [4, 6]])


def test_a_head_whose_gradient_the_loop_takes_from_autograd_grad_counts(watch, reports):
    (body, _), (head, _) = unit(), unit()
    model = nn.ModuleDict({"body": body, "head": head})
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, **COUNTED):
        features = body(torch.tensor([2.0]))
        detached = features.detach().requires_grad_()
        gradient, head.weight.grad = torch.autograd.grad(head(detached), [detached, head.weight])
        features.backward(gradient)
        optimizer.step()
    assert_covers(reports, ["body", "head"], [[2]])


def test_captured_gradients_outlast_a_diagnostic_but_not_a_dropped_batch(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        forward(model, 8).backward()
        monitor.capture_grads()
        nn.utils.clip_grad_value_(model.parameters(), 1)
        torch.autograd.grad(forward(model, 8), model.weight)
        optimizer.step()
        forward(model, 100).backward()
        monitor.capture_grads()
        take_step(model, optimizer, 2)
    assert series(reports, GRADIENT) == [8, 2]


def test_an_optimizer_may_lose_parameters_in_mid_step(watch, reports):
    model = nn.Sequential(unit()[0], unit()[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, **COUNTED):
        forward(model, 1).backward()
        optimizer.param_groups[0]["params"].pop()
        forward(model, 3).backward()
        optimizer.step()
    assert_covers(reports, ["(root)"], [[1, 3]])


def test_a_pass_that_spans_two_steps_leaves_the_later_one_without_activations(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        early = forward(model, 100)
        take_step(model, optimizer, 1)
        (early + forward(model, 2)).backward()
        optimizer.step()
    assert series(reports, OUTPUT) == [1, None]
    assert "before the previous step had ended" in monitor.explain()


@pytest.mark.parametrize("rootless", [False, True])
def test_a_step_that_is_compacted_early_has_the_same_values(watch, reports, monkeypatch, rootless):
    monkeypatch.setattr(state, "_COMPACT_AT", 0)
    model = Parts()
    model.forward = model.run
    run = model.run if rootless else model
    with watch(model, model.optimizer, histograms="head", **COUNTED):
        for x in range(1, 1201):
            with torch.no_grad():
                for _ in range(3):
                    forward(run, 5000)
            loss = forward(run, x)
            if x % 3:
                loss.backward()
            if x == 600:
                model.zero_grad()
        model.optimizer.step()
    assert_covers(reports, ["frozen", "head"], [[x for x in range(601, 1201) if x % 3]])
    beyond = sum(x % 3 > 0 for x in range(601, 1201) if x > 448) / 400
    assert series(reports, "activation.overflow_unscaled_fp8_e4m3/head") == [beyond]


def test_a_step_that_outgrows_its_memory_is_dropped_and_the_next_is_logged(
    watch, reports, monkeypatch, caplog
):
    monkeypatch.setattr(tracker, "MAX_INTERVAL_BYTES", 10_000)
    model, optimizer = unit()
    with watch(model, optimizer):
        for _ in range(100):
            forward(model, 100)
        take_step(model, optimizer, 1)
        take_step(model, optimizer, 2)
    assert by_step(reports, OUTPUT) == {2: 2} and "step 1 is not logged" in caplog.text


# Settings change only between steps.


def test_an_unmeasured_step_does_not_leak_into_the_next(watch, reports):
    (first, often), (second, seldom) = unit(), unit()
    model = nn.Sequential(first, second)
    with watch(model, [often, seldom], every=4):
        for step in range(1, 22):
            take_step(model, often, step)
            if step % 5 == 0:
                seldom.step()
                seldom.zero_grad()
    assert by_step(reports, OUTPUT) == {step: step for step in (1, 4, 8, 12, 16, 20)}


def test_a_change_of_every_in_mid_step_waits_for_the_next(watch, reports):
    model = Parts()
    with watch(model, model.optimizer, every=100, **COUNTED) as monitor:
        for step in (1, 2, 3, 4):
            forward(model.run, 10 * step).backward()
            monitor.every = 1 if step in (2, 3) else 100
            forward(model.run, step).backward()
            model.optimizer.step()
    assert by_step(reports, "activation.max/head") == {1: 10, 3: 30, 4: 40}


# Optimizers.


class Halving(torch.optim.SGD):
    """It calls its parent's step, can be told to fail before or after that, and then halves."""

    fails = None

    def step(self, closure=None):
        if self.fails == "before":
            raise ArithmeticError
        loss = super().step(closure)
        if self.fails == "after":
            raise ArithmeticError
        with torch.no_grad():
            self.param_groups[0]["params"][0].mul_(0.5)
        return loss


def test_an_update_includes_what_a_subclass_does_after_its_parents_step(watch, reports):
    model, _ = unit()
    optimizer = Halving(model.parameters(), 0.0)
    with watch(model, optimizer, kinds="update"):
        take_step(model, optimizer)
        optimizer.step(lambda: forward(model, 1).backward())
    assert series(reports, "update.mean/weight") == [-0.5, -0.25]


@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("subclass", [False, True])
def test_a_step_that_raises_leaves_nothing_behind(watch, reports, subclass, retry):
    model, optimizer = unit()
    optimizer = Halving(model.parameters(), 0.0) if subclass else optimizer
    with watch(model, optimizer, kinds=["activation", "weight_grad", "update"]):
        forward(model, 7).backward()
        optimizer.fails, optimizer.param_groups[0]["lr"] = "before", "no number"
        with pytest.raises((ArithmeticError, TypeError)):
            optimizer.step()
        optimizer.fails, optimizer.param_groups[0]["lr"] = None, 0.0
        optimizer.step() if retry else take_step(model, optimizer, 2)
    expected = 7 if retry else 2
    assert by_step(reports, GRADIENT) == by_step(reports, OUTPUT) == {1: expected}
    assert series(reports, "update.mean/weight") == [-0.5 if subclass else 0]


def test_a_step_that_raised_is_forgotten_even_while_its_exception_is_kept(watch, reports):
    (first, often), (second, _) = unit(), unit()
    model, seldom = nn.Sequential(first, second), Halving(second.parameters(), 0.0)
    with watch(model, [often, seldom]):
        take_step(model, often, 1)
        seldom.fails = "before"
        with pytest.raises(ArithmeticError) as kept:
            seldom.step()
        seldom.fails = None
        often.step()
        seldom.zero_grad(set_to_none=False)
        seldom.step()
    assert kept and by_step(reports, "weight_grad.mean/1.weight") == {1: None, 2: 0}


def test_a_step_that_raises_after_the_weights_were_updated_counts(watch, reports):
    model, _ = unit()
    optimizer = Halving(model.parameters(), 0.0)
    with watch(model, optimizer):
        for x, optimizer.fails in ((1, "after"), (2, None)):
            with contextlib.suppress(ArithmeticError):
                take_step(model, optimizer, x)
    assert by_step(reports, GRADIENT) == by_step(reports, OUTPUT) == {1: 1, 2: 2}


def test_a_gan_is_one_step_with_the_passes_of_both_updates(watch, reports):
    (generator, of_generator), (critic, of_critic) = unit(), unit()
    model = nn.ModuleDict({"generator": generator, "critic": critic})
    with watch(model, [of_generator, of_critic], **COUNTED):
        for step in (1, 2):
            fake = generator(torch.tensor([float(step)]))
            of_critic.zero_grad()
            (critic(fake.detach()) - forward(critic, 10 * step)).backward()
            of_critic.step()
            of_generator.zero_grad()
            critic(fake).backward()
            of_generator.step()
    assert_covers(reports, ["generator"], [[1], [2]])
    assert_covers(reports, ["critic"], [[1, 10, 1], [2, 20, 2]])
    assert series(reports, "weight_grad.mean/critic.weight") == [-9, -18]


def stepping_in_backward(weights):
    """One optimizer for each weight, each of which steps as soon as it has its gradient."""
    model = nn.Sequential(*(unit()[0] for _ in range(weights)))
    optimizers = {weight: torch.optim.SGD([weight], 0.0) for weight in model.parameters()}
    for weight, optimizer in optimizers.items():
        weight.register_post_accumulate_grad_hook(
            lambda _, o=optimizer: (o.step(), o.zero_grad())[1]
        )
    return model, list(optimizers.values())


def test_optimizers_that_step_during_the_backward_pass(watch, reports):
    model, optimizers = stepping_in_backward(3)
    with watch(model, optimizers, **COUNTED):
        for x in (1, 2):
            forward(model, x).backward()
    for name in "012":
        assert_covers(reports, [name], [[1], [2]])
        assert series(reports, f"weight_grad.mean/{name}.weight") == [1, 2]


def test_the_work_for_one_optimizer_each_grows_in_proportion_to_the_weights(watch):
    def calls_in_a_step(weights):
        model = nn.Sequential(*(unit()[0] for _ in range(weights)))
        optimizers = [torch.optim.SGD([weight], 0.0) for weight in model.parameters()]
        with watch(model, optimizers), cProfile.Profile() as profile:
            forward(model, 1).backward()
            for optimizer in optimizers:
                optimizer.step()
        return sum(entry.callcount for entry in profile.getstats())

    calls_in_a_step(1)  # Whatever is loaded on first use.
    assert calls_in_a_step(400) < 11 * calls_in_a_step(40)


# Models.


def test_a_weight_that_its_parent_uses_directly_is_no_cause_for_a_warning(watch, caplog):
    model = nn.TransformerEncoderLayer(4, 2, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer) as monitor:
        model(torch.randn(3, 2, 4)).square().sum().backward()
        optimizer.step()
    assert not warnings_in(caplog) and "without calling it" in monitor.explain("*out_proj")


def test_clamping_a_weight_in_forward_is_no_update(watch, reports, caplog):
    model, optimizer = unit()

    @torch.no_grad()
    def clamp(module, args):
        module.weight.clamp_(max=2)

    model.register_forward_pre_hook(clamp)
    with watch(model, optimizer, **COUNTED):
        for x in range(1, 6):
            forward(model, x).backward()
        optimizer.step()
    assert_covers(reports, ["(root)"], [[1, 2, 3, 4, 5]])
    assert not warnings_in(caplog)


def test_a_list_of_separate_models_is_refused_and_not_renumbered(watch, reports, caplog):
    generator, critic = (nn.Sequential(unit()[0], nn.Tanh()) for _ in range(2))
    with pytest.raises(ValueError, match=r"several have '0'.*ModuleDict"):
        watch([generator, critic])
    with watch(nn.ModuleDict({"generator": generator, "critic": critic})) as monitor:
        forward(critic, 2).backward()
        monitor.step()
    with watch([generator, critic], group=shardscope.ProcessGroup(pp_degree=1)) as monitor:
        critic(generator(torch.zeros(1))).backward()
        monitor.step()
    assert series(reports, "activation.mean/critic.0") == [2, None]
    assert series(reports, "activation.mean/3") == [None, 0] and "numbered on" in caplog.text
