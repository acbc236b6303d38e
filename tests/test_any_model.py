"""Whatever a model does, its values are right and it trains as it would unwatched."""

import copy
import dataclasses
import functools
import gc
import io
import random
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint as checkpointing

import shardscope
from support.reference import Reference, assert_matches


class Lambda(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture
def one_step(tmp_path):
    """Watch ``model`` while ``work`` runs, and return the scalars and the explanation."""

    def run(model, work, **options):
        reports = []
        with shardscope.watch(
            model, logdir=tmp_path, on_report=reports.append, strict=True, **options
        ) as monitor:
            work()
            monitor.step()
        return reports[0].scalars(), monitor.explain()

    return run


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    rest: dict


def _save_products(ctx, operator, *args, **kwargs):
    policy = checkpointing.CheckpointPolicy
    saved = "mm" in str(operator) or "sum" in str(operator) or "detach" in str(operator)
    return policy.MUST_SAVE if saved else policy.PREFER_RECOMPUTE


_SELECTIVE = functools.partial(checkpointing.create_selective_checkpoint_contexts, _save_products)
_CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": _SELECTIVE},
}
_LEAVES = {
    "linear": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.LayerNorm(4),
    "dropout": lambda: nn.Dropout(0.3),
    "identity": nn.Identity,
    "frozen": lambda: nn.Linear(4, 4).requires_grad_(False).eval(),
    "view": lambda: Lambda(lambda m, x: (x * 2).transpose(0, 1).transpose(0, 1)),
    "slice": lambda: Lambda(lambda m, x: torch.cat([x, x * x], -1)[..., 2:6]),
}
_IN_PLACE = {
    "relu_": lambda a, b: nn.Sequential(
        Lambda(lambda m, x: m.a(x) * 1, a=a), nn.Linear(4, 4), nn.ReLU(True)
    ),
    "edited view": lambda a, b: Lambda(
        lambda m, x: m.cut(m.a(x)).mul_(2), a=a, cut=_LEAVES["slice"]()
    ),
}
_JOINS = {
    "sequence": nn.Sequential,
    "residual": lambda a, b: Lambda(lambda m, x: m.a(x) + m.b(x), a=a, b=b),
    "twice": lambda a, b: Lambda(lambda m, x: m.a(m.a(x).tanh()), a=a, unused=b),
    "shared": lambda a, b: nn.Sequential(a, b, a),
    "keyword": lambda a, b: Lambda(lambda m, x: m.a(y=x), a=Lambda(lambda m, *, y: m.a(y), a=a)),
    "nested output": lambda a, b: Lambda(
        lambda m, x: (lambda out: out[1].first + out[1].rest["b"][0])(m.inner(x)),
        inner=Lambda(
            lambda m, x: (None, Pair(m.a(x), {"n": 3, "b": [m.b(x)], "unused": x * 3})), a=a, b=b
        ),
    ),
}


def random_model(rng, checkpoints, depth=3, cached=False):
    """``checkpoints`` says whether the checkpoints that are drawn are applied."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(list(_LEAVES.values()))()
    mode = rng.choice([None, None, *_CHECKPOINTS]) if not cached else None
    cached = cached or mode == "selective"  # torch forbids editing what it has cached.
    join = rng.choice(list((_JOINS if cached else _JOINS | _IN_PLACE).values()))
    inner = join(*(random_model(rng, checkpoints, depth - 1, cached) for _ in range(2)))
    if mode is None:
        return inner
    # Times one, so that no tensor is shared between the inside and the outside.
    inner = Lambda(lambda m, x: m.inner(x * 1) * 1, inner=inner)
    if not checkpoints:
        return Lambda(lambda m, x: m.inner(x) * 1, inner=inner)
    return Lambda(
        lambda m, x: checkpointing.checkpoint(m.inner, x, **_CHECKPOINTS[mode]) * 1, inner=inner
    )


def train_random_model(seed, checkpoints, observe):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), random_model(random.Random(seed), checkpoints))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step, trace = observe(model, optimizer), []
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            loss = model(torch.randn(2, 3, 4)).tanh().sum()
            loss.backward()
        trace += [
            loss.detach(),
            *(p.grad.clone() for p in model.parameters() if p.grad is not None),
        ]
        step()
    return [*trace, torch.get_rng_state()]


@given(st.integers(0, 10**6))
@settings(max_examples=60)
def test_random_models_are_unchanged_and_measured_exactly(tmp_path_factory, seed):
    reports, found = [], {}

    def watched(model, optimizer):
        logdir = tmp_path_factory.mktemp("run")
        monitor = found["monitor"] = shardscope.watch(
            model, optimizer, logdir=logdir, on_report=reports.append, strict=True
        )
        return lambda: (optimizer.step(), monitor.flush())

    def referenced(model, optimizer):
        found["reference"] = Reference(model)
        return lambda: found["reference"].step(optimizer)

    trace = train_random_model(seed, True, watched)
    found["monitor"].close()
    bare = train_random_model(seed, True, lambda model, optimizer: optimizer.step)
    torch.testing.assert_close(trace, bare, rtol=0, atol=0)
    train_random_model(seed, False, referenced)
    logged = {report.step: report.scalars() for report in reports}
    assert_matches(logged, found["reference"].steps, noise=1e-6)


def test_an_in_place_relu_does_not_hide_the_gradient(one_step):
    linear = nn.Linear(1, 2)
    linear.weight.data, linear.bias.data = torch.tensor([[-1.0], [2.0]]), torch.zeros(2)
    model = nn.Sequential(linear, nn.ReLU(inplace=True))
    scalars, _ = one_step(model, lambda: model(torch.ones(1, 1, 1)).sum().backward())
    assert (scalars["activation.min/0"], scalars["activation_grad.min/0"]) == (-1, 0)
    assert scalars["activation_grad.norm/0"] == 1


def test_a_view_gets_its_own_gradient_and_not_that_of_its_base(one_step):
    model = Lambda(lambda m, x: m.flat(x).sum() + 10 * x.sum(), flat=nn.Flatten(0))
    scalars, _ = one_step(model, lambda: model(torch.ones(2, 2, requires_grad=True) * 1).backward())
    assert scalars["activation_grad.max/flat"] == 1


def test_hooks_on_a_leaf_do_not_pile_up(tmp_path):
    model, leaf, reports = nn.Identity(), torch.ones(4, requires_grad=True), []
    with shardscope.watch(
        model, logdir=tmp_path, on_report=reports.append, stats="count"
    ) as monitor:
        for _ in range(3):
            for _ in range(2):
                model(leaf).sum().backward()
            monitor.step()
    assert [report.scalars()["activation_grad.count/(root)"] for report in reports] == [8] * 3
    assert not leaf._backward_hooks


def test_a_gradient_penalty_logs_only_the_gradient_of_the_loss(one_step):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(5, 3, requires_grad=True)

    def loss_and_hidden(forward):
        hidden = forward(x)
        [slope] = torch.autograd.grad(hidden.sum(), x, create_graph=True)
        return slope.square().sum() + hidden.square().sum(), hidden

    [expected] = torch.autograd.grad(*loss_and_hidden(model))
    scalars, _ = one_step(model, lambda: loss_and_hidden(model)[0].backward())
    assert scalars["activation_grad.norm/1"] == pytest.approx(float(expected.norm()))


def test_a_gradient_that_comes_in_two_passes_is_left_out(one_step):
    model = nn.Linear(2, 2)

    def work():
        output = model(torch.ones(2))
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()

    scalars, explanation = one_step(model, work)
    assert "activation_grad.norm/(root)" not in scalars and "several backward passes" in explanation


def test_evaluation_and_rollouts_do_not_count_but_a_frozen_part_does(one_step):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def work():
        with torch.inference_mode():
            model.eval()(torch.ones(100, 2))
            model.train()(torch.ones(3, 2))
        model[0].eval()
        model(torch.ones(1, 2)).sum().backward()

    scalars, _ = one_step(model, work, stats="count")
    assert (scalars["activation.count/0"], scalars["activation_grad.count/0"]) == (2, 2)


TENSORS = {
    "0-dim": lambda: torch.tensor(-2.5),
    "strided": lambda: torch.randn(600, 1000)[:, ::2],
    "expanded": lambda: torch.randn(3, 1).expand(3, 5),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "float8": lambda: torch.randn(50).to(torch.float8_e4m3fn),
    "float64": lambda: torch.randn(50, dtype=torch.float64) * 1e100,
    "negated view": lambda: torch.randn(5, dtype=torch.complex64).conj().imag,
    "sparse": lambda: torch.sparse_coo_tensor(
        [[0, 0, 3]], [1.0, 2.0, 4.0], (6,), check_invariants=True
    ),
    "compressed": lambda: torch.eye(3).to_sparse_csr(),
    "subclass": lambda: torch.randn(5).as_subclass(type("Tagged", (torch.Tensor,), {})),
    "huge": lambda: torch.tensor([8e23]),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", TENSORS)
def test_unusual_tensors_are_measured(one_step, name):
    tensor, model = TENSORS[name](), nn.Identity()
    scalars, _ = one_step(model, lambda: model(tensor))
    expected = tensor.to_dense().double().flatten()
    assert_matches({1: scalars}, {1: {("activation", "(root)"): expected}}, tolerance=1e-6)


UNMEASURABLE = {
    "meta": lambda model: model(torch.ones(2, device="meta")),
    "nested": lambda model: model(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)),
    "vmap": lambda model: torch.vmap(model)(torch.ones(2, 2)),
}


@pytest.mark.parametrize("name", UNMEASURABLE)
def test_what_cannot_be_measured_is_skipped_with_one_warning(one_step, caplog, name):
    model = nn.Sequential(nn.Identity(), nn.Identity())
    work = functools.partial(UNMEASURABLE[name], model)
    scalars, explanation = one_step(model, lambda: (work(), work(), model(torch.ones(2))))
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert not scalars and name in warning and name in explanation


def test_empty_tensors_and_missing_gradients_have_no_point(one_step):
    model = nn.ModuleDict({"used": nn.Linear(2, 2), "unused": nn.Linear(2, 2)})
    scalars, explanation = one_step(model, lambda: model["used"](torch.ones(0, 2)).sum().backward())
    assert not any(
        "activation" in tag or tag.startswith("weight_grad.norm/unused") for tag in scalars
    )
    assert (
        scalars["weight_grad.norm/used.bias"] == 0 and "activation unused\n  missing" in explanation
    )


def test_a_sparse_gradient_is_coalesced(one_step):
    model = nn.Embedding(3, 1, sparse=True)
    scalars, _ = one_step(model, lambda: model(torch.tensor([1, 1])).sum().backward())
    assert (scalars["weight_grad.norm/weight"], scalars["weight_grad.min/weight"]) == (2, 0)


def test_names_are_those_of_the_plain_model(one_step):
    inner = Lambda(
        lambda m, x: (m.weight, x * m.weight, {"aux": x}), weight=nn.Parameter(torch.ones(1))
    )
    model = Lambda(lambda m, x: m.module(x)[1], module=inner, tied=nn.Linear(1, 1, bias=False))
    model.tied.weight = inner.weight
    scalars, _ = one_step(
        model, lambda: model(torch.ones(1)), kinds=["activation", "weight"], stats="max"
    )
    names = ["module", "module:2.aux", "(root)"]
    assert {*scalars} == {
        "weight.max/module.weight",
        "model/weight.norm",
        *(f"activation.max/{n}" for n in names),
    }


def test_an_edit_that_autograd_cannot_see_is_not_missed(tmp_path):
    def double_in_secret(module, x):
        output = module.inner(x)
        output.data.mul_(2)
        return output

    model, reports = Lambda(double_in_secret, inner=nn.Linear(3, 3)), []
    with shardscope.watch(model, logdir=tmp_path, on_report=reports.append) as monitor:
        for _ in range(3):
            model(torch.randn(2, 3))
            monitor.step()
            monitor.flush()
    for scalars in (report.scalars() for report in reports):
        assert scalars["activation.norm/(root)"] == 2 * scalars["activation.norm/inner"]


def test_very_many_calls_in_one_step_all_count(one_step):
    model = nn.Identity()
    scalars, _ = one_step(model, lambda: [model(torch.tensor([float(n)])) for n in range(25_000)])
    assert scalars["activation.mean/(root)"] == 12_499.5


def test_copies_and_saved_models_carry_nothing_of_the_monitor(one_step, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    keys = list(model.state_dict())

    def work():
        model.monitor = shardscope.watch(nn.Identity(), logdir=tmp_path / "kept")
        twin = copy.deepcopy(model)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in twin.modules())
        assert not twin._forward_pre_hooks_with_kwargs
        twin(torch.ones(50, 2))
        twin.monitor.observe("extra", torch.ones(1))
        shardscope.watch(twin, logdir=tmp_path / "twin").close()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.save(model(torch.ones(1, 1, 2)), io.BytesIO())
        torch.save([model, twin], tmp_path / "model.pt")
        assert list(model.state_dict()) == keys
        model.monitor.close()

    scalars, _ = one_step(
        model, work, stats="count", kinds=["activation", "activation_grad", "input"]
    )
    assert scalars["activation.count/0"] == 2
    script = (
        "import sys, torch; sys.modules['shardscope'] = sys.modules['shardscope_hooks'] = None\n"
        "for model in torch.load(sys.argv[1], weights_only=False):\n"
        "    assert model(torch.ones(2)).shape == (2,)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


def test_close_leaves_no_hook_thread_or_reference(tmp_path):
    threads, model = threading.enumerate(), nn.Sequential(nn.Linear(2, 1 << 21))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = {*vars(optimizer)}
    monitor = shardscope.watch(
        model, optimizer, logdir=tmp_path, kinds=["activation_grad", "input", "update"]
    )
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    monitor.close()
    monitor.close()
    assert threading.enumerate() == threads and {*vars(optimizer)} == before
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None and "update 0.weight" in monitor.explain()


def test_a_parametrization_is_never_evaluated_by_the_monitor(one_step):
    def trained(watched):
        torch.manual_seed(0)
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(30, 30))

        def work():
            model(torch.ones(30)).sum().backward()

        one_step(model, work) if watched else work()
        return model.state_dict()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_packed_weights_are_left_out_and_never_searched_for_nans(watch, reports, caplog):
    model = nn.ModuleDict({name: nn.Module() for name in ("plain", "scaled", "packed")})
    values = torch.tensor([3.0, 4.0]).to(torch.float8_e4m3fn)
    model.plain.weight = nn.Parameter(values, requires_grad=False)
    model.scaled.weight = nn.Parameter(values.clone(), requires_grad=False)
    model.scaled.register_buffer("weight_scale_inv", torch.tensor(0.5))
    model.packed.weight = nn.Parameter(torch.tensor([torch.nan, 1.0]), requires_grad=False)
    model.packed.quant_state = object()
    with watch(model, kinds="weight") as monitor:
        monitor.step()
    [report] = reports
    norms = {tag: value for tag, value in report.scalars().items() if "norm" in tag}
    assert norms == {"weight.norm/plain.weight": 5} and report.alerts == ()
    assert "left out weight scaled.weight, weight packed.weight" in caplog.text
