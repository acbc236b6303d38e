"""Models, loops and input that are unusual. No number is wrong, and none is lost unsaid."""

import copy
import io
import math
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardscope
from shardscope.capture import late_names
from shardscope.cli import main
from support.loops import divide_gradients, forward, mlp, series, unit


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def norm_of(tensors):
    return math.sqrt(
        sum(float(tensor.detach().abs().double().square().sum()) for tensor in tensors)
    )


def gradient_norm(model):
    return norm_of(p.grad for p in model.parameters() if p.grad is not None)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


# A loss scale by hand.


def train_scaled(watch, dtype, divisor, when_captured=None, **options):
    model, expected = mlp(), []
    optimizer = sgd(model)
    with watch(model, optimizer, **options) as monitor:
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
                output = model(torch.randn(4, 8))
            output.retain_grad()
            (output.float().square().mean() * 1024).backward()
            if when_captured:
                monitor.capture_grads()
            expected.append((norm_of([output.grad]) / 1024, gradient_norm(model) / 1024))
            divide_gradients(model, divisor)
            optimizer.step()
    return [list(values) for values in zip(*expected, strict=True)]


DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("divisor", "is_captured"), [(1024, False), (1024, True), (1, False)])
def test_a_given_scale_is_divided_out_once(watch, reports, caplog, dtype, divisor, is_captured):
    options = {"grad_scale": 1024, "histograms": "weight_grad:*"}
    of_output, total = train_scaled(watch, dtype, divisor, is_captured, **options)
    assert series(reports, "activation_grad.norm/2") == pytest.approx(of_output)
    assert series(reports, "model/weight_grad.norm") == pytest.approx(total)
    assert series(reports, "weight_grad.overflow_unscaled_fp8_e4m3/2.bias") == [0, 0, 0]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_captured", [False, True])
def test_rows_with_an_unknown_scale_are_withheld(watch, reports, caplog, dtype, is_captured):
    _, total = train_scaled(watch, dtype, 1024, is_captured)
    assert series(reports, "activation_grad.norm/2") == [None] * 3
    logged = series(reports, "model/weight_grad.norm")
    assert logged == ([None] * 3 if is_captured else pytest.approx(total))
    [warning] = warnings_in(caplog)
    assert "grad_scale=" in warning


@pytest.mark.parametrize("divisor", [4, 333, 7.3])
def test_an_average_or_a_clipping_by_hand_is_no_loss_scale(watch, reports, caplog, divisor):
    of_output, _ = train_scaled(watch, torch.float32, divisor)
    logged = series(reports, "activation_grad.norm/2")
    assert logged == pytest.approx([1024 * norm for norm in of_output]) and not warnings_in(caplog)


@pytest.mark.parametrize("how", ["hook", "accumulation hook", "autograd.grad", "sparse"])
def test_a_scale_that_may_be_divided_out_unseen_withholds_the_weights(watch, reports, caplog, how):
    model = nn.Embedding(9, 8, sparse=how == "sparse")
    optimizer, weight = sgd(model), model.weight
    if how == "hook":
        weight.register_hook(lambda gradient: gradient / 1024)
    elif how == "accumulation hook":
        weight.register_post_accumulate_grad_hook(lambda _: divide_gradients(model, 1024))
    with watch(model, optimizer, grad_scale=1024):
        loss = model(torch.arange(4)).sum() * 1024
        if how == "autograd.grad":
            weight.grad = torch.autograd.grad(loss, weight)[0] / 1024
        else:
            loss.backward()
            divide_gradients(model, 1024 if how == "sparse" else 1)
        optimizer.step()
    assert series(reports, "activation_grad.max/(root)") == [1]
    assert series(reports, "weight_grad.max/weight") == [None]
    assert "capture_grads()" in warnings_in(caplog)[0]


def test_a_scale_is_the_one_that_the_backward_pass_had(watch, reports):
    (model, optimizer), scale = unit(), torch.tensor(1024.0)
    with watch(model, optimizer, grad_scale=lambda: scale):
        for _ in range(3):
            optimizer.zero_grad()
            (forward(model, 3) * scale.item()).backward()
            divide_gradients(model, scale)
            scale *= 2
            optimizer.step()
    assert series(reports, "activation_grad.max/(root)") == [1] * 3
    assert series(reports, "model/weight_grad.norm") == [3] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("passes", [2, 3])
def test_an_average_of_equal_microbatches_is_no_rollback(watch, reports, dtype, passes):
    model, x = mlp().to(dtype), torch.randn(4, 8, dtype=dtype)
    optimizer = sgd(model)
    with watch(model, optimizer):
        for _ in range(passes):
            (output := model(x)).square().mean().backward()
        divide_gradients(model, passes)
        optimizer.step()
    assert series(reports, "activation.norm/2") == pytest.approx([norm_of([output] * passes)])


# Several optimizers.


@pytest.mark.parametrize("is_listed_first", [False, True])
@pytest.mark.parametrize("steps_first", [False, True])
def test_an_occasional_optimizer_belongs_to_its_own_turn(
    watch, reports, steps_first, is_listed_first
):
    model = nn.ModuleDict({"seldom": mlp(), "often": mlp()})
    seldom, often = sgd(model["seldom"]), sgd(model["often"])
    with watch(model, [seldom, often] if is_listed_first else [often, seldom]):
        for turn in range(1, 13):
            if turn % 3 == 0 and steps_first:
                step(model["seldom"], seldom)
            step(model["often"], often)
            if turn % 3 == 0 and not steps_first:
                step(model["seldom"], seldom)
    for name, expected in (("seldom", [3, 6, 9, 12]), ("often", [*range(1, 13)])):
        assert [r.step for r in reports if f"activation.norm/{name}" in r.scalars()] == expected


def test_optimizers_that_are_clipped_and_captured_in_turn(watch, reports):
    model, expected = mlp(), []
    optimizers = [sgd(model[0]), sgd(model[2])]
    with watch(model, optimizers) as monitor:
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            expected.append(gradient_norm(model))
            for optimizer in optimizers:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
                monitor.capture_grads()
                optimizer.step()
    assert series(reports, "model/weight_grad.unclipped_norm") == pytest.approx(expected)
    assert not any(report.alerts for report in reports)


@pytest.mark.parametrize("takes", ["all weights", "other weights", "another model"])
def test_a_new_optimizer_is_named(watch, caplog, takes):
    model, other = mlp(), mlp()
    first = sgd(model[2])
    second = sgd({"all weights": model, "other weights": model[0], "another model": other}[takes])
    with watch(model, first, every=10):
        for optimizer in [first] * 5 + [second] * (3 if takes == "all weights" else 12):
            step(model, optimizer)
        texts = [text for text in warnings_in(caplog) if "start_step=5" in text]
    assert len(texts) == (takes != "another model")


def test_an_inner_optimizer_that_steps_at_every_turn_has_not_taken_over(watch, caplog):
    model = mlp()
    outer, inner = sgd(model), sgd(model)
    with watch(model, outer):
        for optimizer in [inner, inner, inner, outer] * 3:
            step(model, optimizer)
    assert not [text for text in warnings_in(caplog) if "start_step" in text]


def test_state_that_an_optimizer_keeps_in_another_shape_has_a_reason(watch, tmp_path):
    class Halving(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                whole = torch.ones_like(parameter)
                self.state[parameter]["moment"] = whole if whole.dim() == 1 else whole.chunk(2)[0]

    model = mlp()
    optimizer = Halving(model.parameters(), 0.0)
    with watch(model, optimizer, kinds=["moment"]):
        step(model, optimizer)
    rows = shardscope.load(tmp_path, kinds="moment").rows
    assert {row.name for row in rows if "another shape" in row.reason} == {"0.weight", "2.weight"}


# Models that change.


def wrap_in_adapter(model):
    model[2] = nn.Sequential(model[2], nn.Linear(6, 6))


CHANGES = {
    "replaced": lambda model: model.__setitem__(2, nn.Linear(12, 3)),
    "appended": lambda model: model.append(nn.Linear(6, 3)),
    "wrapped": wrap_in_adapter,
    "a new weight": lambda model: model[2].register_parameter("gain", nn.Parameter(torch.ones(3))),
    "parametrized": lambda model: nn.utils.parametrizations.weight_norm(model[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_total_lacks_what_is_added_after_watch(watch, reports, caplog, change):
    model = mlp()
    optimizer = sgd(model)
    with watch(model, optimizer):
        step(model, optimizer)
        CHANGES[change](model)
        step(model, optimizer)
    before, after = (report.scalars() for report in reports)
    assert "model/weight.norm" in before and "weight.norm/0.weight" in after
    assert not [tag for tag in after if tag.startswith("model/weight")]
    assert change != "wrapped" or "activation.norm/2" not in after
    assert any("after watch()" in text for text in warnings_in(caplog))


def test_a_wrapper_or_a_module_without_weights_costs_no_total(watch, reports, caplog):
    model = mlp()
    optimizer = sgd(model)
    with watch(model, optimizer):
        model[2] = checkpoint_wrapper(model[2])
        model.append(nn.Tanh())
        expected = norm_of(model.parameters())
        step(model, optimizer)
    assert series(reports, "model/weight.norm") == pytest.approx([expected])
    assert not warnings_in(caplog)


def test_an_idle_lazy_layer_costs_nothing(watch, reports):
    model = nn.ModuleDict({"used": nn.LazyLinear(2), "later": nn.LazyLinear(3)})
    optimizer, expected = torch.optim.Adam(model.parameters()), []
    with watch(model, optimizer, kinds=["weight", "weight_grad", "update", "exp_avg"]):
        for name in ("used", "used", "later"):
            step(model[name], optimizer)
            expected.append(gradient_norm(model))
    assert series(reports, "model/weight_grad.norm") == pytest.approx(expected)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_torchscript_block_has_its_weights_logged(watch, reports, is_traced):
    model = mlp()
    block = nn.Sequential(model[2])
    model[2] = torch.jit.trace(block, torch.ones(12)) if is_traced else torch.jit.script(block)
    optimizer = sgd(model)
    with watch(model, optimizer):
        step(model, optimizer)
    assert series(reports, "model/weight_grad.norm") == pytest.approx([gradient_norm(model)])


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(5, dtype=torch.complex64))

    def forward(self, x):
        return (torch.fft.rfft(x) * self.modes).conj()


def test_complex_tensors_are_measured_by_their_magnitudes(watch, reports):
    model, x = nn.Sequential(Spectral()), torch.randn(4, 8)
    optimizer, modes = torch.optim.Adam(model.parameters()), model[0].modes
    kinds = ["activation", "activation_grad", "weight", "weight_grad", "update", "exp_avg"]
    with watch(model, optimizer, kinds=kinds):
        before, output = modes.detach().clone(), model(x)
        output.retain_grad()
        output.abs().square().sum().backward()
        optimizer.step()
        expected = [output, output.grad, before, modes.grad.clone(), modes.detach() - before]
        expected.append(optimizer.state[modes]["exp_avg"].clone())
        modes.data[0] = math.nan
        optimizer.zero_grad()
        model(x).abs().sum().backward()
        optimizer.step()
    scalars = reports[0].scalars()
    for kind, tensor in zip(kinds, expected, strict=True):
        name = "0" if kind.startswith("activation") else "0.modes"
        assert scalars[f"{kind}.norm/{name}"] == pytest.approx(norm_of([tensor]))
        assert scalars[f"{kind}.min/{name}"] == pytest.approx(tensor.abs().min().item())
    assert [(alert.kind, alert.name) for alert in reports[1].alerts] == [("weight", "0.modes")]


@pytest.mark.parametrize("head", ["frozen", "tied"])
def test_a_head_that_a_fused_loss_never_calls_is_named(watch, caplog, head):
    name = "lm_head" if head == "frozen" else "projection"
    model = nn.ModuleDict({"body": nn.Linear(8, 8), name: nn.Linear(8, 8, bias=False)})
    if head == "tied":
        model[name].weight = model["body"].weight
    else:
        model[name].requires_grad_(False)
    optimizer = sgd(model)
    with watch(model, optimizer):
        step(lambda x: model["body"](x) @ model[name].weight, optimizer)
    [warning] = warnings_in(caplog)
    assert f"missing: {name}." in warning


# torch's encoder layer, whose fused path computes other values.


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        distances = -(torch.arange(5.0)[None] - torch.arange(5.0)[:, None]).abs()
        return self.head(self.encoder(x, mask=distances, is_causal=False))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_encoder_takes_the_path_that_it_would_unwatched(watch, reports, is_frozen, compiles):
    def train(is_watched):
        torch.compiler.reset()
        model = Student()
        model.encoder.requires_grad_(not is_frozen).train(not is_frozen)
        optimizer = sgd(model)
        monitor = is_watched and watch(model, optimizer, kinds=["input", "activation", "weight"])
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
        for _ in range(2):
            step(lambda x: run(x[:, None].repeat(1, 5, 1).cumsum(1)), optimizer)
        monitor and monitor.close()
        return model.head.weight

    assert torch.equal(train(is_watched=True), train(is_watched=False))
    scalars = reports[-1].scalars()
    assert "activation.norm/encoder.layers.1" in scalars
    assert is_frozen or "input.norm/encoder.layers.1.linear1" in scalars


def test_encoder_layers_that_are_compiled_one_by_one_share_a_graph(watch, reports):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    layers = [nn.TransformerEncoderLayer(8, 2, 16, 0.0) for _ in range(4)]
    compiled = [torch.compile(layer, backend=counter, fullgraph=True) for layer in layers]
    model = nn.Sequential(nn.Linear(8, 8), *compiled)
    optimizer = sgd(model)
    with watch(model, optimizer):
        step(model, optimizer)
    assert counter.frame_count == 1 and "activation_grad.norm/4.linear1" in reports[0].scalars()


def test_copies_of_a_watched_encoder_have_nothing_of_the_monitor(watch, reports):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0), torch.randn(3, 2, 8)
    with watch(layer) as monitor:
        with pytest.raises(ValueError, match="already watched"):
            watch(layer)
        torch.save(layer, saved := io.BytesIO())
        twin = copy.deepcopy(layer)
        nn.init.zeros_(twin.norm2.weight)
        assert not twin(x).any() and not torch.jit.script(twin)(x).any()
        monitor.step()
    assert b"shardscope" not in saved.getvalue() and "forward" not in vars(layer)
    assert not [tag for tag in reports[0].scalars() if tag.startswith("activation")]


def test_parametrized_copies_and_replicas_of_an_encoder_run_their_own_weights(watch, reports):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0), torch.randn(3, 2, 8)
    nn.utils.parametrizations.weight_norm(layer.linear1)
    with watch(layer) as monitor:
        twin, replica = copy.deepcopy(layer), layer.norm1._replicate_for_data_parallel()
        replica.weight = replica.bias = torch.zeros(8)
        for parameter in twin.linear1.parametrizations.weight.original0, twin.linear1.bias:
            nn.init.zeros_(parameter)
        assert not twin.linear1(x).any() and not replica(x).any()
        monitor.step()
    assert not [tag for tag in reports[0].scalars() if tag.startswith("activation")]
    with watch(twin) as monitor:
        twin(x)
        monitor.step()
    assert reports[1].scalars()["activation.norm/linear1"] == 0


# Input.


def test_only_every_can_be_set(watch):
    with watch(mlp()) as monitor, pytest.raises(AttributeError, match="only every can"):
        monitor.kinds = ["weight"]


@pytest.mark.parametrize(
    "option", [{"timeout": 1e18}, {"timeout": 1e-9}, {"timeout": 10**400}, {"start_step": 2**63}]
)
def test_a_number_out_of_range_is_refused(watch, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        watch(mlp(), **option)


def test_numpy_arrays_of_names_work_like_lists(watch, tmp_path):
    model = mlp()
    optimizer = sgd(model)
    with watch(model, optimizer, include=np.array(["0*", "2*"]), kinds=np.array(["weight"])):
        step(model, optimizer)
    names, kinds, stats = np.array(["0.*", "2.bias"]), np.array("weight"), np.array(["rms", "max"])
    run = shardscope.load(tmp_path, names=names, kinds=kinds, stats=stats)
    assert [row.name for row in run.rows] == ["0.weight", "0.bias", "2.bias"]
    assert list(run.values) == ["rms", "max"]
    for option in ({"stats": None}, {"stats": [None]}, {"names": np.arange(2)}):
        with pytest.raises(ValueError, match="must be a string or a list of strings"):
            shardscope.load(tmp_path, **option)


def test_the_default_kinds_may_be_spelt_out(watch, reports):
    model = mlp()
    with watch(model, kinds=["weight", "weight_grad", "activation", "activation_grad"]) as monitor:
        monitor.observe("router", torch.tensor([0, 1, 1]), experts=2)
        monitor.step()
    assert series(reports, "expert_load.max/router") == [2]


def test_control_characters_reach_no_log_or_terminal(watch, tmp_path, caplog, capsys):
    model = nn.ModuleDict({"a\x1b[2J\nforged\x07": nn.Identity()})
    with watch(model) as monitor:
        next(model.children())(torch.tensor([math.nan]))
        monitor.step()
        explanation = monitor.explain()
    for command in ("report", "export"):
        main([command, str(tmp_path)])
    main(["export", str(tmp_path), "--name", "forge"])
    [alert] = shardscope.load(tmp_path).alerts
    for text in (warnings_in(caplog)[0], explanation, str(alert), "".join(capsys.readouterr())):
        assert "forged" in text and not any(bad in text for bad in ("\x1b", "\x07", "\nforged"))


def test_names_that_change_at_every_step_meet_a_limit(watch, reports, caplog, monkeypatch):
    monkeypatch.setattr(late_names, "MAX_LATE_NAMES", 6)
    with watch(nn.Identity()) as monitor:
        for number in range(10):
            monitor.scalar("loss", number)
            monitor.scalar(f"x{number}", 1)
            monitor.observe(f"y{number}", torch.ones(1))
            monitor.step()
    assert [f"model/x{n}" in r.scalars() for n, r in enumerate(reports)] == [1] * 4 + [0] * 6
    assert series(reports, "model/loss") == list(range(10))
    assert len([text for text in warnings_in(caplog) if "the limit" in text]) == 1


# Processes.


def test_flush_returns_in_a_forked_child(watch):
    may_go_on = threading.Event()
    with watch(nn.Identity(), on_report=lambda _: may_go_on.wait()) as monitor:
        monitor.step()
        if (child := os.fork()) == 0:
            monitor.flush()
            monitor.explain()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        may_go_on.set()
    assert status == 0


def test_an_integration_that_never_watched_says_so_at_exit():
    script = (
        "import pickle\n"
        "from shardscope.integrations.base import _NeverWatchedWarning as Warning\n"
        "Warning('idle'); Warning('used').cancel()\n"
        "pickle.loads(pickle.dumps(Warning('sent'))).cancel()"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors == "shardscope: nothing was watched: idle\n"
