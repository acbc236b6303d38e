"""No alert hides an unrelated one, healthy oddities raise none, and ``check`` finds them again."""

import logging
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardscope
from shardscope.alerts.rules import BUILT_IN
from shardscope.cli import main
from support.loops import take_step, unit
from support.stored import DATA, checked


class Towers(nn.Module):
    """``gains`` scales the outputs of some modules. The norms keep that from the loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = (nn.Linear(16, 16) for _ in range(3))
        self.gains = {}
        for name, module in self.named_children():
            module.register_forward_hook(lambda _, args, y, n=name: y * self.gains.get(n, 1))

    def forward(self, x):
        for module in self.children():
            x = F.layer_norm(module(x), (16,), eps=1e-20)
        return x


def train(logdir, steps, gains_at=lambda step: {}, scale_at=lambda step: 1, clip=None, **options):
    model = Towers()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options) as monitor:
        for step in range(1, steps + 1):
            model.gains, x = gains_at(step), torch.randn(256, 16)
            loss = F.mse_loss(model(x), x)
            monitor.scalar("loss", loss)
            (scale_at(step) * loss).backward()
            if clip is not None:
                clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    return found(shardscope.load(logdir).alerts)


def found(alerts):
    return [(alert.step, alert.rule, alert.name) for alert in alerts]


def growth(step, since, steps=40):
    return 1.25 ** min(max(step - since, 0), steps)


@pytest.mark.parametrize("spikes_at", [45, 70])
@pytest.mark.parametrize("spiking", ["first", "third"])
def test_a_trend_hides_no_spike_elsewhere(tmp_path, spiking, spikes_at):
    alerts = train(
        tmp_path,
        75,
        lambda step: {"second": growth(step, 10), spiking: 1 + 99 * (step == spikes_at)},
    )
    assert [alert[1:] for alert in alerts] == [("trend", "second"), ("spike", spiking)]
    assert alerts[1][0] == spikes_at and found(checked(tmp_path)) == alerts


def test_a_trend_hides_no_jump_of_the_gradient(tmp_path):
    alerts = train(
        tmp_path, 50, lambda step: {"second": growth(step, 10)}, lambda step: 1 + 19 * (step == 45)
    )
    assert [rule for _, rule, _ in alerts] == ["trend", "spike"] and alerts[1][0] == 45


@pytest.mark.parametrize(("other", "since"), [("first", 40), ("third", 60)])
def test_a_trend_hides_no_other(tmp_path, other, since):
    alerts = train(
        tmp_path, 100, lambda step: {"second": growth(step, 10), other: growth(step, since)}
    )
    assert [alert[1:] for alert in alerts] == [("trend", "second"), ("trend", other)]
    began = re.search(r"since step (\d+)", shardscope.load(tmp_path).alerts[1].message)
    assert since - 3 <= int(began[1]) <= since


SPIKES = {20: {"first": 100}, 30: {"second": 100}, 40: {"first": 100, "third": 100}}


@pytest.mark.parametrize(
    ("alerts", "expected"),
    [
        ({}, ["first", "second", "first"]),
        ({"spike": {"exclude": "first"}}, ["second", "third"]),
        ({"spike": {"exclude": ["activation:f*"]}}, ["second", "third"]),
        ({"spike": {"exclude": "activation_grad:first"}}, ["first", "second", "first"]),
        ({"trend": {"exclude": "first"}}, ["first", "second", "first"]),
    ],
    ids=str,
)
def test_exclude_mutes_some_rows_of_one_rule(tmp_path, alerts, expected):
    live = train(tmp_path, 42, lambda step: SPIKES.get(step, {}), alerts=alerts)
    assert [name for _, _, name in live] == expected
    assert found(checked(tmp_path, **alerts)) == live


def test_an_exclusion_that_matches_nothing_is_warned_of(tmp_path, caplog):
    train(tmp_path, 9, alerts={"spike": {"exclude": ["frist", "loss"]}})
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "exclude='frist' matches no row so far; the nearest names are 'first'" in warning


def by_norm(limit):
    return lambda weights: nn.utils.clip_grad_norm_(weights, limit)


@pytest.mark.parametrize(
    ("clip", "jumps_at", "gains", "expected"),
    [
        (by_norm(1.0), [40], {}, [(40, True)]),
        (by_norm(1.0), [40, 45], {}, [(40, True), (45, True)]),
        (lambda weights: nn.utils.clip_grad_value_(weights, 0.05), [40], {}, [(40, True)]),
        (by_norm(1.0), [40, 41, 42], {}, [(40, True), (41, False)]),
        (by_norm(1.0), [40], {"first": 1.5}, [(40, False)]),
        (by_norm(1e3), [40], {}, [(40, False)]),
        (None, [40], {}, [(40, False)]),
    ],
    ids=["once", "twice", "by value", "lasting", "with an activation", "far limit", "unclipped"],
)
def test_a_jump_of_the_gradient_is_handled_only_if_clipping_absorbs_it(
    tmp_path, clip, jumps_at, gains, expected
):
    def gains_at(step):
        return gains if step in jumps_at else {}

    train(tmp_path, 50, gains_at, lambda step: 20 if step in jumps_at else 1, clip)
    for alerts in (shardscope.load(tmp_path).alerts, checked(tmp_path)):
        assert [(alert.step, alert.handled) for alert in alerts] == expected


def test_one_small_jump_alone_is_no_spike(tmp_path):
    gains, scales = {30: {"first": 1.5}}, {40: 1.7}
    assert not train(tmp_path, 45, lambda s: gains.get(s, {}), lambda s: scales.get(s, 1))


class ZeroStart(nn.Module):
    def __init__(self, scalars):
        super().__init__()
        self.embed, self.up = nn.Embedding(64, 32), nn.Linear(32, 128)
        self.down, self.head = nn.Linear(128, 32, bias=False), nn.Linear(32, 64, bias=False)
        self.keep = nn.Parameter(torch.ones(scalars))
        nn.init.zeros_(self.down.weight)
        nn.init.normal_(self.head.weight, std=1e-3)

    def forward(self, tokens):
        x = F.rms_norm(self.embed(tokens), (32,))
        return self.head(F.rms_norm(self.keep.mean() * x + self.down(self.up(x).relu()), (32,)))


@pytest.mark.parametrize("idle_steps, warmup", [(0, 40), (20, 40), (20, 10)])
@pytest.mark.parametrize("scalars", [1, 20])
def test_rounding_noise_is_no_baseline(watch, tmp_path, scalars, idle_steps, warmup):
    model = ZeroStart(scalars)
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, optimizer):
        for step in range(100):
            optimizer.param_groups[0]["lr"] = 3e-3 * min(max(step + 1 - idle_steps, 0) / warmup, 1)
            tokens = torch.randint(64, (256,))
            F.cross_entropy(model(tokens), (tokens + torch.randint(3, (256,))) % 64).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert shardscope.load(tmp_path).alerts == ()


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("every", [1, 5])
def test_a_weight_that_passes_through_zero_is_no_spike(watch, tmp_path, width, every):
    model = nn.Sequential(nn.Linear(1, width, bias=False))
    with watch(model, every=every, alerts={"not_learning": False}) as monitor:
        for step in range(120):
            model[0].weight.data.fill_(0.3001 - 0.02 * min(max(step - 59, 0), 30))
            model(torch.randn(64, 1))
            monitor.step()
    assert shardscope.load(tmp_path).alerts == ()


def reduce_within_the_step(logdir):
    """The gradients are left out, since each replica has its own when the optimizer begins."""

    class Reducing(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                dist.all_reduce(weight.grad)
            super().step()

    model = Towers()
    optimizer = Reducing(model.parameters(), 1e-9)
    model.third.bias.register_hook(lambda gradient: gradient * (1e4 if step == 40 else 1))
    torch.manual_seed(dist.get_rank())
    with shardscope.watch(model, optimizer, logdir=logdir, alerts={"gradient_mismatch": False}):
        for step in range(1, 42):  # noqa: B007
            x = torch.randn(256, 16)
            F.mse_loss(model(x), x).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_no_alert_comes_from_a_row_that_is_left_out(ranks, tmp_path):
    ranks(2, reduce_within_the_step, tmp_path)
    run = shardscope.load(tmp_path, kinds="weight_grad")
    assert not run.present.any() and run.alerts == ()


# The command.


def check(capsys, *words):
    capsys.readouterr()
    status = main(["check", *map(str, words)])
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def unwatched_spike(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("run")
    train(logdir, 30, lambda step: {"second": 5} if step == 20 else {}, alerts=False)
    return logdir


def test_check_applies_other_thresholds_and_changes_nothing(unwatched_spike, capsys):
    before = {file: file.read_bytes() for file in unwatched_spike.rglob("*") if file.is_file()}
    status, text, _ = check(capsys, unwatched_spike)
    assert status == 0 and "Alerts: none" in text
    assert "need a live run, and were not run: replica_drift, resume," in text

    lower = ["--set", "spike.factor=3"]
    _, text, _ = check(capsys, unwatched_spike, *lower)
    assert (
        "step 20, spike: activation second is the first to jump" in text
        and "rank" not in (text.partition("spike:")[2].partition("\n")[0])
    )
    for muting in ("spike.exclude=sec*", "spike=off"):
        assert "Alerts: none" in check(capsys, unwatched_spike, *lower, "--set", muting)[1]
    assert before == {f: f.read_bytes() for f in unwatched_spike.rglob("*") if f.is_file()}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("spikes.factor=3", "names no rule; choose from"),
        ("spike.size=3", "has no threshold 'size'; it has factor,"),
        ("spike.factor", "must be RULE.THRESHOLD=VALUE"),
        ("spike.factor=three", "must be a number"),
        ("spike.factor=0.5", "must be above 1"),
        ("spike.factor=nan", "must be above 1"),
        ("spike.window=2.5", "window"),
        ("spike.exclude=frist", "the nearest names are 'first'"),
        ("rank_outlier.factor=3", "needs a live run"),
    ],
)
def test_check_refuses_a_bad_setting_in_one_line(unwatched_spike, capsys, setting, words):
    status, text, error = check(capsys, unwatched_spike, "--set", setting)
    assert (status, text, error.count("\n")) == (2, "", 1) and words in error


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.iterdir()))
def test_check_reads_every_stored_format(capsys, name):
    assert check(capsys, DATA / name)[0] == 0
    if name == "format-1":
        assert found(checked(DATA / name)) == found(shardscope.load(DATA / name).alerts)


def test_a_spike_hides_none_elsewhere_at_the_next_step(tmp_path):
    gains = {30: {"first": 100}, 31: {"third": 100}}
    alerts = train(tmp_path, 35, lambda step: gains.get(step, {}))
    assert alerts == [(30, "spike", "first"), (31, "spike", "third")]


@pytest.mark.parametrize("seed", range(4))
def test_gradients_that_come_and_go_are_no_alarm(tmp_path, seed):
    """As in GRPO with a KL term, which is all that is left when no reward stands out."""
    is_rewarded = torch.rand(101, generator=torch.Generator().manual_seed(seed)) < 0.3

    def scale_at(step):
        return 1 if is_rewarded[step] else min(1e-9 * (step - 1) ** 4, 1e-4)

    train(tmp_path, 100, scale_at=scale_at, clip=by_norm(1.0))
    assert [alert for alert in shardscope.load(tmp_path).alerts if not alert.handled] == []


def test_gradients_that_stop_again_are_reported_again(tmp_path):
    alerts = train(tmp_path, 165, scale_at=lambda step: step < 10 or 70 <= step < 110)
    assert [alert[:2] for alert in alerts] == [(59, "not_learning"), (159, "not_learning")]


def test_a_gradient_that_is_used_to_pausing_may_pause_for_longer(tmp_path):
    assert train(tmp_path, 130, scale_at=lambda step: step in (1, 2, 40, 120)) == []


@pytest.mark.parametrize(
    ("wiped", "first_step", "expected"),
    [
        (slice(2, 4), 20, [("not_learning", "second.weight")]),
        (slice(2, 4), 1, []),
        (slice(None), 20, [("gradient_mismatch", "first.weight")]),
    ],
    ids=["one layer", "frozen so from the start", "all"],
)
def test_gradients_that_the_loop_turns_to_zeros(tmp_path, wiped, first_step, expected):
    steps = iter(range(1, 81))

    def wipe(weights):
        if next(steps) >= first_step:
            for weight in list(weights)[wiped]:
                weight.grad.zero_()

    assert [alert[1:] for alert in train(tmp_path, 80, clip=wipe)] == expected


@pytest.mark.parametrize("rule", BUILT_IN)
def test_the_report_has_a_verdict_for_every_built_in_rule(watch, tmp_path, capsys, rule):
    model, optimizer = unit()
    with watch(model, optimizer, alerts={rule: lambda report: "something is wrong"}):
        take_step(model, optimizer)
    assert main(["report", str(tmp_path)]) == 0
    verdict = capsys.readouterr().out.splitlines()[0]
    assert f"({rule}: step 1)" in verdict and "of your own" not in verdict


@pytest.mark.parametrize("bad_step", [7, 69])  # Within a summary, and after the last.
def test_the_report_names_a_nan_loss_that_no_tensor_shows(watch, tmp_path, capsys, bad_step):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer) as monitor:
        for step in range(1, 71):
            labels = torch.full([8], -100 if step == bad_step else 1)
            loss = F.cross_entropy(model(torch.ones(8, 4)), labels)
            monitor.scalar("loss", loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert main(["report", str(tmp_path)]) == 0
    verdict = capsys.readouterr().out.splitlines()[0]
    assert verdict == f"Verdict: the loss is NaN or infinite at step {bad_step}"
