"""What each rule does at its edges, on one process. ``tests/diagnosis`` has whole faults."""

import copy
import logging
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardscope
from shardscope.alerts import rules
from shardscope.cli import main
from shardscope_hooks import projection
from support.reference import read_scalars

DEFAULT_KINDS = ["activation", "activation_grad", "weight", "weight_grad"]


class Training:
    """A regression with steady gradients. A test changes its attributes between steps."""

    def __init__(self, optimizer=torch.optim.SGD, rate=1e-4):
        torch.manual_seed(0)
        layers = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)
        self.model = nn.ModuleDict({"body": nn.Sequential(*layers), "criterion": nn.MSELoss()})
        self.body = self.model["body"]
        self.optimizer = optimizer(self.model.parameters(), rate)
        self.step, self.monitor = 0, None

    def watch(self, logdir, **options):
        options = {"start_step": self.step, "strict": True, **options}
        self.monitor = shardscope.watch(self.model, self.optimizer, logdir=logdir, **options)
        return self.monitor

    def train(self, steps=1, *, rows=(256,), inputs=(1.0,), labels=1.0, scale=1.0, max_norm=None):
        for _ in range(steps):
            self.step += 1
            self.optimizer.zero_grad()
            for count, size in zip(rows, inputs, strict=True):
                x = size * torch.randn(count, 8)
                loss = self.loss(self.body(x), torch.full((count, 4), labels))
                (scale * loss / len(rows)).backward()
            if max_norm is not None:
                nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
            self.optimizer.step()
            self.monitor.flush()

    def loss(self, output, target):
        return self.model["criterion"](output, target)

    def resumed(self):
        other = Training(type(self.optimizer), self.optimizer.defaults["lr"])
        other.model.load_state_dict(self.model.state_dict())
        other.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        other.step = self.step
        return other


def found(logdir):
    return [(a.step, a.rule, a.kind, a.name) for a in shardscope.load(logdir).alerts]


def only_alert(logdir):
    [alert] = shardscope.load(logdir).alerts
    return alert


# spike


@pytest.mark.parametrize("rows", [(1,), (256, 1)], ids=str)
def test_a_short_last_batch_is_no_spike_and_hides_no_later_one(tmp_path, rows):
    run, usual = Training(), {"rows": (256,) * len(rows), "inputs": (1.0,) * len(rows)}
    with run.watch(tmp_path):
        run.train(35, **usual)
        run.train(rows=rows, inputs=usual["inputs"])
        run.train(2, **usual)
        run.train(scale=100, **usual)
    assert found(tmp_path) == [(39, "spike", "activation_grad", "criterion")]


def test_a_loss_that_falls_quickly_is_no_spike(tmp_path):
    run = Training()
    with run.watch(tmp_path):
        run.train(20, labels=30.0)
        run.train(5, labels=0.0)
    assert found(tmp_path) == []


@pytest.mark.parametrize("is_scalar", [False, True])
def test_a_loss_that_has_jumped_less_than_its_gradient_is_blamed_for_it(tmp_path, is_scalar):
    run = Training()

    def loss_as_scalar(output, target):
        loss = F.mse_loss(output, target)
        run.monitor.scalar("loss", loss)
        return loss

    if is_scalar:
        run.loss = loss_as_scalar
    with run.watch(tmp_path):
        run.train(35)
        run.train(labels=2.0, scale=50)
    cause = ("scalar", "loss") if is_scalar else ("activation", "criterion")
    assert found(tmp_path) == [(36, "spike", *cause)]


@pytest.mark.parametrize(
    ("inputs", "microbatch"), [((1, 1, 90), 2), ((1, 90, 90), 1), ((90,) * 3, 0)]
)
def test_a_spike_names_its_microbatch(tmp_path, inputs, microbatch):
    run = Training()
    run.body.register_forward_pre_hook(lambda _, args: args[0].abs().mean().round().expand(256, 8))
    with run.watch(tmp_path):
        run.train(12, rows=(256,) * 3, inputs=(1, 1, 1))
        run.train(rows=(256,) * 3, inputs=inputs)
    alert = only_alert(tmp_path)
    assert (alert.name, alert.microbatch) == ("body.0", microbatch)
    assert f"in microbatch {microbatch}" in alert.message


@pytest.mark.parametrize("max_norm", [None, 0.01])
def test_a_steady_gradient_norm_that_doubles_is_a_spike(tmp_path, max_norm):
    run = Training()
    with run.watch(tmp_path):
        run.train(20, max_norm=max_norm)
        run.train(scale=1.5, max_norm=max_norm)
        run.train(40, max_norm=max_norm)
        run.train(3, scale=2.0, max_norm=max_norm)
    alerts = shardscope.load(tmp_path).alerts
    expected = [(62, False)] if max_norm is None else [(62, True), (63, False)]
    assert [(alert.step, alert.handled) for alert in alerts] == expected
    assert alerts[0].kind == "weight_grad" and "total gradient norm" in alerts[0].message


@pytest.mark.parametrize(("noise", "expected"), [(0.0, [41]), (0.55, [])])
def test_a_gradient_too_small_for_the_total_is_a_spike_only_if_steady(tmp_path, noise, expected):
    run = Training()

    def shrink(gradient):
        swing = (-1, 0, 1)[run.step % 3] * noise / 1.48
        return gradient * 1e-4 * (50 if run.step == 41 else math.exp(swing))

    run.body[2].bias.register_hook(shrink)
    with run.watch(tmp_path, alerts={"gradient_mismatch": False}):
        run.train(45)
    assert found(tmp_path) == [(step, "spike", "weight_grad", "body.2.bias") for step in expected]


def test_a_steady_update_norm_that_doubles_is_a_spike_but_no_noisy_one(tmp_path):
    run = Training(torch.optim.Adam)
    with run.watch(tmp_path, kinds=[*DEFAULT_KINDS, "update"]):
        for step in range(30):
            run.train(scale=3.0 if step == 28 else 0.8 + 0.2 * (step % 5))
        run.optimizer.param_groups[0]["lr"] *= 2.5
        run.train()
    assert [alert[:3] for alert in found(tmp_path)] == [(31, "spike", "update")]


# nonfinite


def test_a_nan_in_an_unmeasured_step_is_said_to_have_arisen_in_between(tmp_path):
    run = Training()
    with run.watch(tmp_path, every=50):
        run.train(69)
        run.train(inputs=(math.nan,))
        run.train(80)
    alert = only_alert(tmp_path)
    assert (alert.step, alert.rule, alert.name) == (100, "nonfinite", "")
    assert "arose between the measured steps 50 and 100" in alert.message


@pytest.mark.parametrize("lasting", ["activation", "weight"])
def test_a_lasting_nan_hides_no_new_one_and_no_spike(tmp_path, lasting):
    run = Training()
    run.model["aside"] = nn.Identity()
    if lasting == "weight":
        run.model["aside"].unused = nn.Parameter(torch.tensor(math.nan), requires_grad=False)
    else:
        run.body.register_forward_pre_hook(lambda _, args: run.model["aside"](args[0] / 0 * 0) * 0)
        run.body.register_forward_pre_hook(lambda _, args: args[0].nan_to_num() + run.x)
        run.body.register_forward_pre_hook(lambda _, args: setattr(run, "x", args[0]), prepend=True)
    with run.watch(tmp_path):
        run.train(12)
        run.train(inputs=(100.0,))
        run.train(2)
        run.train(labels=math.nan)
        run.train(4)
    first, *rest = found(tmp_path)
    assert first[:3] == (1, "nonfinite", lasting)
    assert rest == [
        (13, "spike", "activation", "body.0"),
        (16, "nonfinite", "activation", "criterion"),
    ]


# trend


@pytest.mark.parametrize("labels", [50.0, 5000.0])
def test_an_output_that_grows_towards_large_targets_is_not_diverging(tmp_path, labels):
    run = Training(torch.optim.Adam, 3e-2)
    run.body[1] = nn.ReLU()
    with run.watch(tmp_path, alerts={"spike": False}):
        run.train(200, labels=labels)
    assert run.body(torch.randn(256, 8)).mean() > 40 and found(tmp_path) == []


@pytest.mark.parametrize("loss", [F.mse_loss, lambda output, _: output.sum()], ids=["mse", "sum"])
def test_an_output_that_grows_away_from_them_is(tmp_path, loss):
    run = Training(rate=0.0)
    run.loss = loss
    run.body[2].register_forward_hook(lambda _, args, output: output * 1.08**run.step)
    with run.watch(tmp_path):
        run.train(90)
    assert [alert[1:] for alert in found(tmp_path)] == [("trend", "activation", "body.2")]


@pytest.mark.parametrize(("name", "expected"), [("bias", []), ("weight", ["body.2.weight"])])
def test_a_bias_may_decay_to_nothing(tmp_path, name, expected):
    run = Training(rate=0.0)
    with run.watch(tmp_path):
        for _ in range(90):
            getattr(run.body[2], name).data.mul_(0.9)
            run.train()
    assert [alert[-1] for alert in found(tmp_path)] == expected


@pytest.mark.parametrize(("dies_at", "expected"), [(40, [54]), (math.inf, [])])
def test_an_output_that_flickers_is_named_only_if_it_dies(tmp_path, dies_at, expected):
    run = Training()
    run.body[1].register_forward_hook(
        lambda _, args, output: output * (run.step < dies_at and run.step not in (36, 38))
    )
    with run.watch(tmp_path, alerts={"spike": False}):
        run.train(70)
    assert found(tmp_path) == [(step, "trend", "activation", "body.1") for step in expected]


# resume


def test_a_resume_without_the_weights_gives_one_alert(tmp_path):
    first, second = Training(torch.optim.Adam, 1e-2), Training(torch.optim.Adam, 1e-2)
    nn.init.zeros_(first.body[0].bias)
    nn.init.zeros_(second.body[0].bias)
    with first.watch(tmp_path):
        first.train(40)
    second.step = first.step
    with second.watch(tmp_path):
        second.train(20)
    assert found(tmp_path) == [(41, "resume", "weight", "body.0.weight")]


ONLY_RESUME = dict.fromkeys(rules.BUILT_IN, False) | {"resume": True}


@pytest.mark.parametrize(("store_every", "alerts"), [(1, True), (8, True), (8, ONLY_RESUME)])
def test_a_weight_that_grows_across_a_resume_is_named_once(tmp_path, store_every, alerts):
    first = Training(torch.optim.Adam)
    with first.watch(tmp_path, store_every=store_every):
        first.train(30)
    second = first.resumed()
    second.body[2].weight.data.mul_(100)
    with second.watch(tmp_path, alerts=alerts):
        second.train(10)
    assert found(tmp_path) == [(31, "resume", "weight", "body.2.weight")]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, []),
        ({"inputs": (100.0,)}, [(31, "spike", "activation", "body.0")]),
        ({"scale": 2.2}, [(31, "spike", "weight_grad", "body.2.bias")]),
    ],
    ids=str,
)
def test_spikes_are_judged_against_the_steps_before_a_resume(tmp_path, fault, expected):
    first = Training()
    with first.watch(tmp_path):
        first.train(30, max_norm=0.01)
    second = first.resumed()
    with second.watch(tmp_path):
        second.train(max_norm=0.01, **fault)
    assert found(tmp_path) == expected


def test_a_trend_is_followed_across_resumes(tmp_path):
    run = Training(rate=0.0)
    for _ in range(4):
        with run.watch(tmp_path):
            for _ in range(25):
                run.train(inputs=(1.08 ** max(run.step - 15, 0),))
        run = run.resumed()
    alert = only_alert(tmp_path)
    assert (alert.rule, alert.name) == ("trend", "body.0")
    since = int(alert.message.split("since step ")[1].split(".")[0])
    assert 14 <= since <= 28 and alert.step < 90


def test_a_rollback_is_checked_and_starts_the_history_from_its_checkpoint(tmp_path):
    run = Training(torch.optim.Adam, 1e-3)
    with run.watch(tmp_path, get_step=lambda: run.step):
        run.train(20)
        saved = copy.deepcopy(run.model.state_dict())
        run.train(30)
        run.model.load_state_dict(saved)
        run.step = 20
        run.train(30)
        run.step = 20
        run.train(2)
    assert shardscope.load(tmp_path, attempt=2).alerts == ()
    assert found(tmp_path) == [(21, "resume", "weight", "body.0.weight")]


def test_a_checkpoint_of_an_earlier_attempt_is_a_sound_resume(tmp_path):
    first, other = Training(rate=1e-2), Training(rate=1e-2)
    with first.watch(tmp_path):
        first.train(20)
    with other.watch(tmp_path):
        other.train(25, labels=-1.0)
    second = first.resumed()
    with second.watch(tmp_path, alerts={"spike": False}):
        second.train(3)
    assert found(tmp_path) == []


def test_only_an_optimizer_that_has_state_can_have_lost_it(tmp_path):
    for optimizer in (torch.optim.SGD, torch.optim.Adam):
        run = Training(optimizer)
        run.step = 100
        with run.watch(tmp_path / optimizer.__name__):
            run.train(3)
    assert found(tmp_path / "SGD") == []
    assert found(tmp_path / "Adam") == [(101, "resume", "weight", "body.0.weight")]


# gradient_mismatch and not_learning


@given(st.integers(1, 20000), st.lists(st.floats(0, 1), max_size=3), st.booleans())
def test_the_projections_of_a_tensors_pieces_add_up_to_its_own(size, cuts, is_narrow):
    tensor = torch.randn(size, dtype=torch.bfloat16 if is_narrow else torch.float32)
    edges = [0, *sorted(int(cut * size) for cut in cuts), size]
    pieces = [projection.project_piece(tensor[a:b], a) for a, b in zip(edges, edges[1:])]  # noqa: B905, RUF007
    assert float(sum(pieces)) == pytest.approx(float(projection.project(tensor)), abs=1e-3)


def test_a_hook_that_scales_a_gradient_late_in_a_run_is_found(tmp_path):
    run = Training()
    run.body[0].bias.register_hook(lambda gradient: gradient * (1.5 if run.step > 140 else 1))
    with run.watch(tmp_path):
        run.train(260)
    alert = only_alert(tmp_path)
    assert (alert.rule, alert.name) == ("gradient_mismatch", "body.0.bias")
    assert "1.5 times" in alert.message and not run.body[2].bias._backward_hooks


def test_a_mask_on_a_gradient_freezes_a_part_on_purpose(tmp_path):
    run = Training()
    run.body[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))
    with run.watch(tmp_path):
        run.train(40, labels=0.0)
    assert found(tmp_path) == []


def test_a_model_that_has_converged_is_not_said_to_have_stopped_learning(tmp_path):
    model = nn.Linear(3, 1)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.3), torch.randn(64, 3)
    with shardscope.watch(model, optimizer, logdir=tmp_path, strict=True):
        for _ in range(120):
            optimizer.zero_grad()
            F.mse_loss(model(x), x.sum(1, keepdim=True).sin() + 1).backward()
            before = model.weight.detach().clone()
            optimizer.step()
    assert torch.equal(before, model.weight) and found(tmp_path) == []


def test_a_weight_in_no_optimizer_is_found_within_a_few_measured_steps(tmp_path):
    run = Training(lambda weights, rate: torch.optim.SGD(list(weights)[1:], rate))
    with run.watch(tmp_path, every=50):
        run.train(150)
    assert found(tmp_path) == [(150, "not_learning", "weight", "body.0.weight")]


# Options, and the report.


@pytest.mark.parametrize(
    "rule",
    ["not_learning", "identical_ranks", "gradient_mismatch", "rank_outlier", "resume", "trend"],
)
def test_a_bad_threshold_is_refused_by_name(tmp_path, rule):
    threshold = "factor" if rule in ("resume", "trend") else "patience"
    with pytest.raises(ValueError, match=f"{rule}.*{threshold} must be"):
        Training().watch(tmp_path, alerts={rule: {threshold: 0}})


@pytest.mark.parametrize("rule", ["trend", "nonfinite", "replica_drift", "spike"])
def test_a_users_rule_replaces_the_built_in_one_of_its_name(tmp_path, rule):
    run = Training()
    with run.watch(tmp_path, alerts={rule: lambda report: "mine"}):
        run.train(12)
        run.train(inputs=(100.0,))
        run.train(inputs=(math.nan,))
    first, *others = shardscope.load(tmp_path).alerts
    assert (first.step, first.rule, first.message) == (1, rule, "mine")
    assert [alert.rule for alert in others] == [r for r in ("spike", "nonfinite") if r != rule]


def test_a_rule_that_is_replaced_needs_no_evidence():
    settings = rules.parse(dict.fromkeys(rules.BUILT_IN, print) | {"resume": True})
    assert rules.built_in(settings) == ["resume"]
    assert rules.evidence_for(settings) == {"missing_state", "weight_settings"}


def test_the_optimizers_rate_is_logged_unless_the_user_gives_one(tmp_path):
    run = Training(rate=0.25)
    with run.watch(tmp_path) as monitor:
        run.train()
        monitor.scalar("learning_rate", 7)
        run.train()
    assert [step["model/learning_rate"] for step in read_scalars(tmp_path).values()] == [0.25, 7]


def report_of(logdir, capsys):
    capsys.readouterr()
    assert main(["report", str(logdir)]) == 0
    return capsys.readouterr().out.splitlines()


def test_the_report_opens_with_the_gravest_alert_and_has_the_numbers_around_it(tmp_path, capsys):
    run = Training()
    losses = {}

    def logged_loss(output, target):
        loss = losses[run.step] = F.mse_loss(output, target)
        run.monitor.scalar("loss", loss)
        return loss

    run.loss = logged_loss
    with run.watch(tmp_path):
        run.train(12, max_norm=0.01)
        run.train(inputs=(100.0,), max_norm=0.01)
        run.train(5, max_norm=0.01)
        run.train(inputs=(math.nan,), max_norm=0.01)
    lines = report_of(tmp_path, capsys)
    assert lines[0].startswith("Verdict: a NaN") and "step 19, activation body.0" in lines[0]
    assert "before that, a value has jumped (spike: step 13" in lines[1]
    norm = read_scalars(tmp_path)[13]["model/weight_grad.unclipped_norm"]
    expected = ["13", f"{losses[13].item():.4g}", "0.0001", f"{norm:.4g}", "<-", "spike"]
    assert expected in [line.split() for line in lines] and norm > 1


def warn_on_one_rank(logdir):
    run = Training()
    model = nn.parallel.DistributedDataParallel(run.body)
    with shardscope.watch(model, run.optimizer, logdir=logdir) as monitor:
        for step in range(3):
            model(torch.randn(4, 8) + dist.get_rank()).sum().backward()
            if (step, dist.get_rank()) == (1, 1):
                monitor._messages.warn("the \x1b[2Jdisk is odd")
            monitor.step()
            run.optimizer.step()
            run.optimizer.zero_grad()


def test_the_report_has_every_ranks_warnings(ranks, tmp_path, capsys):
    outcomes = ranks(2, warn_on_one_rank, tmp_path)
    assert [level for level, _ in outcomes[0].log].count(logging.WARNING) == 1
    assert main(["index", str(tmp_path)]) == 0
    lines = report_of(tmp_path, capsys)
    assert lines[0] == "Verdict: no rule has raised an alert in 3 stored steps"
    first, other = lines[lines.index("Warnings: 2") + 1 :][:2]
    assert "monitor.step() is ignored" in first and other.endswith(
        r"on rank 1: the \x1b[2Jdisk is odd"
    )
