"""Between measured steps, the modules of an eager model have no hook of the monitor's."""

import copy

import pytest
import torch
from torch import nn

import shardscope
from support.graphs import batches, build, captured, eager_steps, loss_of
from support.reference import assert_matches, read_scalars


def hooked(model):
    modules = model.named_modules()
    return [name for name, module in modules if module._forward_hooks or module._forward_pre_hooks]


def by_parts(model):
    def run(x):
        for part in model:
            x = part(x)
        return x

    return run


def train(run, optimizer, data, after_step=lambda step: None):
    for step, batch in enumerate(data, 1):
        optimizer.zero_grad()
        loss_of(run, batch[0]).backward()
        optimizer.step()
        after_step(step)


@pytest.mark.parametrize(
    "every", [3, {"weight": 1, "*": 3}, {"activation": 3, "activation_grad": 3}], ids=str
)
def test_only_the_root_keeps_its_hooks_until_the_next_step_is_measured(watch, tmp_path, every):
    (model, optimizer), left = build(), []
    with watch(model, optimizer, every=every):
        everywhere = hooked(model)
        train(model, optimizer, batches(), lambda step: left.append(hooked(model)))
    assert left == [[""], everywhere, [""], [""], everywhere, [""]]
    assert not hooked(model)
    logged, expected = read_scalars(tmp_path), eager_steps()
    assert_matches({n: logged[n] for n in (1, 3, 6)}, {n: expected[n] for n in (1, 3, 6)})


@pytest.mark.parametrize("calls_parts", [False, True])
def test_a_step_that_nothing_has_announced_is_measured_whole(watch, tmp_path, calls_parts):
    (model, optimizer), numbers, left = build(), [1, 2, 20, 21, 22, 40], []

    def count_on(step):
        numbers.pop(0)
        left.append(hooked(model))

    kinds = ["input", "input_grad", "activation", "activation_grad"]
    exclude = "(root)" if calls_parts else None
    with watch(model, optimizer, every=10, get_step=lambda: numbers[0], kinds=kinds):
        train(by_parts(model) if calls_parts else model, optimizer, batches(), count_on)
    assert left == [["", "0", "1", "2", "3"] if calls_parts else [""]] * 6
    steps = eager_steps(inputs=True)
    expected = {}
    for number, step in {1: 1, 20: 3, 40: 6}.items():
        rows = [row for row in steps[step] if row[0] in kinds and row[1] != exclude]
        expected[number] = {row: steps[step][row] for row in rows}
    assert_matches(read_scalars(tmp_path), expected)


@pytest.mark.parametrize("calls", ["parts root", "root parts", "parts"])
def test_a_jump_to_a_step_that_calls_modules_in_a_new_way_gives_no_partial_value(
    watch, tmp_path, caplog, calls
):
    (model, optimizer), numbers = build(), [1]
    with watch(model, optimizer, every=10, get_step=lambda: numbers[-1]):
        train(model, optimizer, batches()[:1])
        numbers.append(20)
        for call in calls.split():
            run = model if call == "root" else by_parts(model)
            loss_of(run, batches()[0, 0]).backward()
        optimizer.step()
    tags = read_scalars(tmp_path)[20]
    assert "weight.norm/0.weight" in tags and not any("activation" in tag for tag in tags)
    assert "not expected to be measured" in caplog.text


def test_setting_every_puts_the_hooks_back_for_a_part_that_is_new(watch, reports):
    model = nn.Sequential(nn.Identity(), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, every=100) as monitor:
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        monitor.every = 1
        early = model[0](torch.tensor([3.0], requires_grad=True))
        (early + model(torch.tensor([4.0]))).sum().backward()
        optimizer.step()
    assert reports[-1].scalars()["activation.norm/0"] == 5


def test_a_users_hooks_keep_their_order_with_the_monitors(watch, reports):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity(), nn.Identity())
    nn.init.ones_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    model[1].register_forward_hook(lambda module, args, output: 2 * output)
    with watch(model, optimizer, every=3):
        for step in (1, 2, 3):
            if step == 2:
                model[2].register_forward_hook(lambda module, args, output: 5 * output)
            model(torch.ones(1)).sum().backward()
            optimizer.step()
    values = reports[-1].scalars()
    assert [values[f"activation.max/{name}"] for name in ("1", "2", "(root)")] == [2, 2, 10]


def test_a_model_is_still_watched_and_copies_cleanly_while_its_hooks_are_off(watch, tmp_path):
    model, optimizer = build()
    with watch(model, optimizer, every=5):
        train(model, optimizer, batches()[:1])
        twin = copy.deepcopy(model)
        with pytest.raises(ValueError, match="already watched"):
            shardscope.watch(model[1], logdir=tmp_path / "part")
    for module in (*model.modules(), *twin.modules()):
        assert not (module._forward_hooks or module._forward_hooks_with_kwargs)


def test_a_graph_that_is_captured_at_an_unmeasured_step_serves_the_measured_ones(
    gpu, watch, tmp_path
):
    model, optimizer = build(gpu)
    data = batches(gpu)
    with watch(model, optimizer, every=3):
        train(model, optimizer, data[:1])
        x = data[0, 0].clone()
        optimizer.zero_grad()
        graph = captured(lambda: loss_of(model, x).backward())
        for batch in data[1:]:
            x.copy_(batch[0])
            graph.replay()
            optimizer.step()
    expected = eager_steps()
    assert_matches(read_scalars(tmp_path), {step: expected[step] for step in (1, 3, 6)})
