"""The rules ``attention_logit`` and ``dead_experts``, and what ``report`` says of their kinds."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardscope
from shardscope.cli import main
from support.attention import ATTENTION, Decoder


class Attention(nn.Module):
    def forward(self, logit):
        one = torch.ones(1, 1, 1, 1)
        return F.scaled_dot_product_attention(logit * one, one, one)


def attention_alerts(logdir, logits, layers=1, **options):
    """The last layer has these logits. The others have a half of them, a third, and so on."""
    model = nn.ModuleList(Attention() for _ in range(layers))
    with shardscope.watch(model, logdir=logdir, kinds=ATTENTION, strict=True, **options) as monitor:
        for logit in logits:
            for number, layer in enumerate(model, start=2):
                layer(logit if layer is model[-1] else logit / number)
            monitor.step()
    return shardscope.load(logdir).alerts if not dist.is_initialized() else None


def assert_alerts(alerts, expected, rule, kind, name):
    """``expected`` has, by step, a part of each message."""
    assert [alert.step for alert in alerts] == list(expected)
    for alert in alerts:
        assert (alert.rule, alert.kind, alert.name) == (rule, kind, name)
        assert expected[alert.step] in alert.message


def growing(start, end, steps):
    return [start * (end / start) ** (step / (steps - 1)) for step in range(steps)]


@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        (
            [50, 60, 101, 300, 90, 120],
            {},
            {3: "is 101, above the threshold of 100.\n    It was 50"},
        ),
        ([120, 40, 40, 40, 130], {}, {1: "from the first measured step", 5: "is 130"}),
        ([5, 11], {"alerts": {"attention_logit": {"threshold": 10}}}, {2: "threshold of 10"}),
        (growing(0.1, 39, 60) + [39] * 40, {}, {60: "is now 39.\n    It was 0.1 at step 1."}),
        (growing(1, 400, 100), {"every": 10}, {80: "above the threshold"}),
        ([1] * 5 + [40] * 3 + [200], {}, {8: "keeps growing", 9: "above the threshold"}),
        (growing(0.01, 25, 100), {}, {}),
        (growing(5, 60, 300), {}, {}),
        ([2, 2, 2, 90, 2, 90, 90, 2, 2], {}, {}),
        ([1, 500], {"alerts": {"attention_logit": False}}, {}),
    ],
)
def test_logits_that_pass_the_threshold_or_keep_growing(tmp_path, logits, options, expected):
    alerts = attention_alerts(tmp_path, logits, **options)
    assert_alerts(alerts, expected, "attention_logit", "attention_logit", "0")


@pytest.mark.parametrize(("logit", "word"), [(math.nan, "NaN"), (math.inf, "+inf")])
def test_a_logit_that_is_not_finite_is_reported_once_and_a_mask_never(tmp_path, logit, word):
    [alert] = attention_alerts(tmp_path, [1, -math.inf, logit, logit], layers=2)
    assert (alert.step, alert.rule, alert.kind) == (3, "nonfinite", "attention_logit")
    assert f"attention_logit 0 is the first to hold {word}, on rank 0" in alert.message


@pytest.mark.parametrize(
    ("factor", "kind", "name"),
    [
        (math.nan, "weight", "blocks.1.attention.key.weight"),
        (1e30, "attention_logit", "blocks.1.attention"),
    ],
)
def test_logits_are_blamed_for_a_nan_only_if_it_began_in_them(watch, tmp_path, factor, kind, name):
    model = Decoder()
    with torch.no_grad():
        model.blocks[1].attention.key.weight.mul_(factor)
        model.blocks[1].attention.query.weight.mul_(1e30)
    with watch(model, kinds=["activation", *ATTENTION]) as monitor:
        model(torch.arange(12).view(2, 6))
        monitor.step()
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.rule, alert.kind, alert.name) == ("nonfinite", kind, name)
    assert alert.microbatch == (None if kind == "weight" else 0)


def test_the_worst_layers_are_named_and_the_others_counted(tmp_path):
    alerts = attention_alerts(tmp_path, [1, 650], layers=7)
    assert [alert.name for alert in alerts] == ["6", "0", "1", "2"]
    assert "logit of 2 (and 2 more layers) is 162.5" in alerts[-1].message


def test_a_resumed_run_goes_on_from_the_stored_logits(tmp_path):
    assert not attention_alerts(tmp_path, growing(1, 20, 20))
    [alert] = attention_alerts(tmp_path, [31, 33, 35], start_step=20)
    assert alert.step == 23 and "It was 1 at step 1." in alert.message


def with_a_large_logit_on_rank_1(logdir):
    attention_alerts(logdir, [1, 200 if dist.get_rank() == 1 else 2])


def test_the_rank_with_the_largest_logit_is_named(ranks, tmp_path):
    ranks(2, with_a_large_logit_on_rank_1, tmp_path)
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.step, alert.ranks) == (2, (1,))


def expert_alerts(logdir, loads, **options):
    """``loads`` has each step's tokens by expert. A second layer is even throughout."""
    model = nn.Linear(1, 1)
    with shardscope.watch(
        model, logdir=logdir, kinds="expert_load", strict=True, **options
    ) as monitor:
        for counts in loads:
            experts = torch.arange(len(counts))
            monitor.observe("even", experts.repeat(8), experts=len(counts))
            choices = experts.repeat_interleave(torch.tensor(counts))
            monitor.observe("router", choices, experts=len(counts))
            monitor.step()
    return shardscope.load(logdir).alerts


EVEN, WITHOUT_2, FADING = [20, 20, 20, 20], [30, 30, 0, 20], [30, 30, 1, 19]
COLLAPSED, NEARLY_COLLAPSED = [0, 80, 0, 0], [1, 200, 1, 98]
IN_TURN = [[80 * (expert == step % 4) for expert in range(4)] for step in range(100)]


@pytest.mark.parametrize(
    ("loads", "options", "expected"),
    [
        (
            [EVEN] * 5 + [WITHOUT_2] * 80,
            {},
            {
                20: "in router, 1 of 4 experts no longer gets tokens.\n"
                "    Here, expert 2 of 4 had tokens, and has had none since step 6"
            },
        ),
        ([EVEN] * 5 + [FADING] + [WITHOUT_2] * 50, {}, {51: "none since step 7"}),
        ([EVEN] * 5 + [WITHOUT_2] * 70, {"every": 5}, {55: "none since step 10"}),
        (
            [EVEN] * 5 + [WITHOUT_2] * 5,
            {"alerts": {"dead_experts": {"patience": 3}}},
            {8: "expert 2"},
        ),
        (
            [COLLAPSED] * 80,
            {},
            {15: "gone to expert 1 of 4, and next to none to experts 0, 2, 3"},
        ),
        ([EVEN] + [COLLAPSED] * 20, {}, {16: "collapsed.\n    Since step 2"}),
        ([[30, 30, 19, 1, 20]] * 5 + [[40, 30, 0, 0, 30]] * 20, {}, {20: "experts 2, 3 of 5"}),
        ([EVEN] * 5 + [NEARLY_COLLAPSED] * 50, {}, {50: "gone to experts 1, 3 of 4"}),
        ([EVEN] * 5 + [WITHOUT_2] * 20 + [COLLAPSED] * 20, {}, {20: "expert 2", 40: "collapsed"}),
        (([EVEN] * 150 + [WITHOUT_2] * 15) * 2, {}, {165: "expert 2", 330: "expert 2"}),
        (([EVEN] * 5 + [WITHOUT_2] * 15) * 3, {}, {20: "expert 2"}),
        ([WITHOUT_2] * 100, {}, {}),  # It has never had tokens.
        ([EVEN] * 5 + [FADING] + [WITHOUT_2] * 40 + [EVEN] * 10, {}, {}),
        (IN_TURN, {}, {}),
        ([[1, 1, 1, 1]] * 5 + [[1, 0, 1, 0]] * 50, {}, {}),  # Too few tokens to tell.
    ],
)
def test_experts_that_die_and_routers_that_collapse(tmp_path, loads, options, expected):
    alerts = expert_alerts(tmp_path, loads, **options)
    assert_alerts(alerts, expected, "dead_experts", "expert_load", "router")


def test_a_router_that_gets_nans_has_not_collapsed(watch, tmp_path, capsys):
    model = Attention()
    with watch(model, kinds=[*ATTENTION, "expert_load"]) as monitor:
        for step in range(30):
            scores = model(2.0 if step < 3 else math.nan).flatten() * torch.eye(4).repeat(20, 1)
            monitor.observe("router", scores.argmax(dim=1), experts=4)
            monitor.step()
    assert [alert.rule for alert in shardscope.load(tmp_path).alerts] == ["nonfinite"]
    lines = report_lines(tmp_path, capsys)
    assert "Attention, at step 1 -> steps 1 to 3:" in lines
    assert "Expert load, at steps 1 to 3:" in lines


@pytest.mark.parametrize(
    "alerts", [{"attention_logit": {"factor": 1}}, {"dead_experts": {"patience": 0}}]
)
def test_bad_thresholds_are_refused(watch, alerts):
    with pytest.raises(ValueError, match="a dict of its thresholds"):
        watch(nn.Linear(1, 1), alerts=alerts)


def report_lines(logdir, capsys):
    assert main(["report", str(logdir)]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_report_shows_the_layers_with_the_largest_logits(tmp_path, capsys):
    attention_alerts(tmp_path, [6] * 100 + [120] * 100, layers=5, every=20)
    lines = report_lines(tmp_path, capsys)
    assert lines[0].startswith("Verdict: attention logits are growing too large")
    start = lines.index("Attention, at step 1 -> step 200 (the worst 3 of 5 layers):")
    assert lines[start + 2 :] == ["4 6 -> 120 0 -> 0", "0 3 -> 60 0 -> 0", "1 2 -> 40 0 -> 0"]


def test_the_report_shows_the_most_uneven_routers(tmp_path, capsys):
    expert_alerts(tmp_path, [EVEN] * 5 + [[20, 60, 0, 0]] * 10)
    assert report_lines(tmp_path, capsys)[-4:] == [
        "Expert load, at steps 6 to 15:",
        "router busiest without tokens",
        "router expert 1 of 4, with 75% (x3 an even share) experts 2, 3",
        "even expert 0 of 4, with 25% (x1 an even share) none",
    ]
