"""The numbers behind the tab's picture, context and files. tests/tab has them in a browser."""

import csv
import io
import math
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.analysis import ranges
from shardscope.cli import main
from shardscope.plugin.routes import Routes
from shardscope.plugin.runs import Runs
from shardscope.storage import names
from shardscope.storage.files import Folder
from support.stored import Job, ask_tab, cells, write_run

STEPS, SPIKE, STARVED = 330, 111, 222


@pytest.fixture(scope="module")
def clipped_run(tmp_path_factory):
    """At one step the loss jumps, and at another expert 1 gets no token."""
    logdir = tmp_path_factory.mktemp("clipped")
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"gate": nn.Linear(2, 3), "body": nn.Linear(3, 1), "head": nn.Linear(1, 1)}
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    norms = []
    with shardscope.watch(model, optimizer, logdir=logdir, alerts=False, strict=True) as monitor:
        for step in range(1, STEPS + 1):
            scores = model["gate"](torch.ones(6, 2))
            choices = [0, 0, 2, 2, 2, 0] if step == STARVED else [0, 0, 1, 1, 2, 2]
            monitor.observe(model["gate"], torch.tensor(choices), experts=3)
            loss = model["head"](model["body"](scores)).square().sum() * (
                50 if step == SPIKE else 1
            )
            monitor.scalar("loss", loss)
            optimizer.zero_grad()
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item())
            optimizer.step()
            monitor.flush()
    return logdir, norms


@pytest.fixture(params=["tables", "summaries", "rebuilt summaries"])
def logdir(request, clipped_run, tmp_path, monkeypatch):
    logdir = shutil.copytree(clipped_run[0], tmp_path / "run")
    if request.param == "rebuilt summaries":
        shutil.rmtree(logdir / names.INDEX_FOLDER)
        assert main(["index", str(logdir)]) == 0
    if request.param != "tables":
        monkeypatch.setattr(
            ranges, "level_for", lambda _, first, stop: 0 if stop - first > 256 else None
        )
    return logdir


def test_the_context_has_the_norm_before_clipping_and_keeps_a_spike(logdir, clipped_run):
    context = ask_tab(logdir, "context")
    assert list(context) == ["loss", "learning rate", "gradient norm"]
    [norms], [losses] = context["gradient norm"], context["loss"]
    assert SPIKE in dict(norms) and max(losses, key=lambda point: point[1])[0] == SPIKE
    for step, norm in norms:
        assert norm == pytest.approx(clipped_run[1][step - 1], rel=1e-5)


def test_the_context_of_a_long_run_is_read_from_its_summaries(clipped_run, monkeypatch):
    monkeypatch.setattr(ranges, "level_for", lambda *_: 0)
    monkeypatch.setattr("shardscope.storage.reader._QUICK_TO_VERIFY", 0)
    spans, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, new: spans.extend(new) or read(self, new))
    ask_tab(clipped_run[0], "context")
    assert 0 < sum("tfevents" in span.name for span in spans) < STEPS / 4


def test_an_expert_that_starves_for_one_step_shows_at_any_zoom(logdir):
    answer = ask_tab(logdir, "heatmap", kind="expert_load", expanded="gate", columns=10)
    assert [line["name"] for line in answer["lines"][1:]] == [f"gate expert {n}" for n in range(3)]
    values, steps = cells(answer, "values")[2], cells(answer, "steps")[2]
    assert steps[values != 2].tolist() == [STARVED] and values.min() == 0
    query = {"kind": "expert_load", "expanded": "gate", "name": "gate expert 1", "step": 5}
    assert (STARVED, 0) in ask_tab(logdir, "details", **query)["curves"]["tokens"][0]


def test_a_closed_line_of_weights_says_what_its_number_is(logdir):
    """Summaries have no merged values for a module that is not a numbered layer."""
    answer = ask_tab(logdir, "heatmap", kind="weight", stat="norm", columns=5)
    run = shardscope.load(logdir, kinds="weight", names="gate.*", stats="norm")
    line, steps = answer["lines"][0], cells(answer, "steps")[0].astype(int)
    norms = run.values["norm"][steps - 1]
    assert line["shows"] == ("worst" if answer["isSummarised"] else "merged")
    expected = norms.max(axis=1) if answer["isSummarised"] else np.linalg.norm(norms, axis=1)
    np.testing.assert_allclose(cells(answer, "values")[0], expected, rtol=1e-12)


def write_block(logdir, steps):
    """``steps`` have the values of the rows ``l.0.a``, ``l.0.b`` and ``l.0``."""
    job = Job(logdir, alerts=False)
    with job.monitor:
        for values in steps:
            for name, value in zip(["l.0.a", "l.0.b", "l.0"], values, strict=True):
                job.monitor.observe(name, torch.tensor([float(value)]))
            job.monitor.step()
            job.monitor.flush()


@pytest.mark.parametrize(
    ("odd", "by_value", "against_history"),
    [
        ((1, 100, 10), "l.0.b", None),
        ((50, 100, 10), "l.0.b", "l.0.a"),
        ((1, 100, 0.01), "l.0.b", "l.0"),
        ((0, 1e6, 10), "l.0.a", "l.0.a"),
        ((0, math.inf, 10), "l.0.b", "l.0.b"),
        ((0, math.inf, math.nan), "l.0", "l.0"),
    ],
)
def test_which_row_is_the_worst(tmp_path, odd, by_value, against_history):
    write_block(tmp_path, [(1, 100, 10)] * 4 + [odd])
    for relative, expected in (("", by_value), ("yes", against_history)):
        if expected is not None:
            answer = ask_tab(tmp_path, "heatmap", worst="yes", relative=relative)
            rows = answer["lines"][0]["rows"]
            choice = 0 if answer["choices"] is None else int(cells(answer, "choices")[0, -1])
            assert rows[choice] == expected
            np.testing.assert_allclose(cells(answer, "values")[0, -1], odd[choice], rtol=1e-6)


@pytest.mark.parametrize("stat", ["norm", "max", "mean"])
def test_a_fall_to_zero_shows_in_a_cell_of_many_steps(tmp_path, stat):
    write_block(tmp_path, [(1, 1, 0 if step == 17 else 2) for step in range(1, 41)])
    answer = ask_tab(tmp_path, "heatmap", stat=stat, columns=10)
    assert cells(answer, "steps")[cells(answer, "values") == 0].tolist() == [17]


def test_a_layer_that_lacks_a_weight_is_not_shown_as_whole(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].phase = nn.Parameter(torch.ones(2, device="meta"))
    with shardscope.watch(model, logdir=tmp_path) as monitor:
        model(torch.ones(2))
        monitor.step()
    lacking, whole = ask_tab(tmp_path, "heatmap", kind="weight")["lines"]
    assert (lacking["shows"], lacking["withheld"]["name"]) == ("worst", "0.phase")
    assert whole["shows"] == "merged" and "withheld" not in whole


def test_names_stay_text_in_the_csv(tmp_path):
    write_run(tmp_path, [3], ["=1+1", 'a,"b', "7"])
    records = csv.DictReader(io.StringIO(ask_tab(tmp_path, "csv", stat="mean")["text"]))
    assert [(record["name"], record["line"], record["value"]) for record in records] == [
        (name, name, "3") for name in ("'=1+1", 'a,"b', "'7")
    ]


def test_the_numbers_of_a_zoomed_view_and_of_a_compared_cell(tmp_path):
    write_run(tmp_path / "a", [1, 2, math.nan], ["0", "1"])
    write_run(tmp_path / "b", [1, 3], ["0", "1"])
    assert ask_tab(tmp_path, "runs")["runs"] == ["b", "a"]
    run = ask_tab(tmp_path, "run", run="a")
    assert [run[key] for key in ("layout", "rows", "first", "last")] == ["1 rank", 4, 1, 3]
    assert (run["count"], run["alertCount"], run["damage"]) == (3, 1, [])

    view = {"run": "a", "stat": "mean", "pattern": "1", "last": 2}
    heatmap = ask_tab(tmp_path, "heatmap", relative="yes", **view)
    assert heatmap["firsts"] == heatmap["lasts"] == [1, 2]
    arrays = [cells(heatmap, key).tolist() for key in ("values", "steps", "baselines")]
    assert arrays == [[[1, 2]], [[1, 2]], [[2]]]

    details = ask_tab(tmp_path, "details", other="b", name="1", step=2, **view)
    assert (details["step"], details["exact"]["mean"]) == (2, [2, 3])
    assert details["curves"]["mean"] == [[(1, 1), (2, 2)], [(1, 1), (2, 3)]]
    assert details["profile"] == {"names": ["1"], "values": [2]}
    assert details["merging"] == ["merged over: rank 0"]
    first = ask_tab(tmp_path, "divergence", run="a", other="b")["first"]
    assert (first["step"], first["name"]) == (2, "0")


def test_a_comparison_that_follows_live_runs_finds_a_later_difference(tmp_path):
    routes, query = Routes(Runs(str(tmp_path), "")), {"run": "a", "other": "b"}
    a, b = Job(tmp_path / "a"), Job(tmp_path / "b")
    verdicts = []
    with a.monitor, b.monitor:
        for ours, theirs in [([1, 2], [1]), ([], []), ([3], [2, 4])]:
            a.train(ours)
            b.train(theirs)
            routes.run(query)
            verdicts.append(routes.divergence(query)["verdict"])
    assert verdicts[:2] == ["SAME: 2 rows over 1 step."] * 2
    assert verdicts[2] == "DIFFERENT, first at step 3, in activation 0"


def train_with_one_bad_rank(logdir, fault):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 1, bias=False))
    nn.init.ones_(model[1].weight)
    group = shardscope.ProcessGroup(rank, [2, 0, 1], tp_degree=1, dp_degree=3)
    with shardscope.watch(model, logdir=logdir, group=group, strict=True) as monitor:
        for step in range(1, 25):
            is_bad = (rank, step) == (1, 24)
            if is_bad and fault == "replica_drift":
                model[1].weight.data.mul_(1.5)
            size = {"spike": 1e3, "nonfinite": math.nan}.get(fault, 1) if is_bad else 1 + rank / 4
            model(size * torch.tensor([[1.0, 1, 1, 1, 1, 1, -1, -1]]))
            monitor.step()
            monitor.flush()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("spike", [1, 1e3, 1.5]), ("nonfinite", [1, "NaN", 1.5]), ("replica_drift", [1, 1.5, 1])],
)
def test_an_alert_is_stored_with_each_ranks_value(ranks, tmp_path, fault, expected):
    ranks(3, train_with_one_bad_rank, str(tmp_path), fault)
    [alert] = [alert for alert in shardscope.load(tmp_path).alerts if alert.rule == fault]
    query = {"kind": alert.kind, "name": alert.name, "all": "yes"}
    peers = ask_tab(tmp_path, "details", step=alert.step, **query)["peers"]
    assert (peers["named"], peers["ranks"]) == ((1,), (0, 1, 2))
    assert peers["values"] == pytest.approx(expected)
    assert ask_tab(tmp_path, "details", step=alert.step - 1, **query)["peers"] is None


def test_a_row_that_has_been_dead_for_most_of_the_run_is_still_the_worst(tmp_path):
    write_block(tmp_path, [(1, 100, 10)] * 3 + [(0, 100, 10)] * 9)
    for relative in ("", "yes"):
        answer = ask_tab(tmp_path, "heatmap", worst="yes", relative=relative)
        assert cells(answer, "values")[0, 3:].tolist() == [0] * 9


def test_a_zero_shows_beside_noise_but_not_beside_a_spike(tmp_path):
    odd = {9: 5, 10: 0, 29: 500, 30: 0}
    write_block(tmp_path, [(1, 1, odd.get(step, 1)) for step in range(1, 41)])
    values = cells(ask_tab(tmp_path, "heatmap", columns=10), "values")[0]
    assert values.tolist() == [1, 1, 0, 1, 1, 1, 1, 500, 1, 1]


def test_a_kind_with_an_interval_has_its_true_median_and_no_stripes(tmp_path):
    values = [1000, *range(2, 602)]
    write_run(tmp_path, values, every={"activation_grad": 50}, alerts=False)
    view = {"kind": "activation_grad", "stat": "mean", "relative": "yes", "columns": 400}
    answer = ask_tab(tmp_path, "heatmap", **view)
    steps = [1, *range(50, 601, 50)]
    assert cells(answer, "steps").tolist() == [steps]
    assert (answer["firsts"][0], answer["lasts"][-1]) == (1, 601)
    median = np.median([values[step - 1] ** 2 + 1 for step in steps])
    assert cells(answer, "baselines").item() == pytest.approx(median)


def test_a_gap_that_is_not_an_interval_stays_in_the_picture(tmp_path):
    job = Job(tmp_path, alerts=False)
    with job.monitor:
        for step in range(1, 11):
            job.monitor.scalar("loss", 1)
            if step != 4:
                job.monitor.observe("x", torch.ones(1))
            job.monitor.step()
            job.monitor.flush()
    assert cells(ask_tab(tmp_path, "heatmap"), "steps").tolist() == [[1, 2, 3, -1, *range(5, 11)]]


@pytest.mark.parametrize("pattern", ["", "0.w*"])
def test_a_kind_with_its_own_interval_has_no_stripes(tmp_path, pattern):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with shardscope.watch(model, logdir=tmp_path, every={"weight": 5}) as monitor:
        for _ in range(20):
            model(torch.ones(2))
            monitor.step()
    answer = ask_tab(tmp_path, "heatmap", kind="weight", pattern=pattern)
    assert cells(answer, "steps")[0].tolist() == [1, 5, 10, 15, 20]


def test_a_filtered_row_that_runs_at_every_other_step_keeps_its_gaps(tmp_path):
    job = Job(tmp_path, alerts=False)
    with job.monitor:
        for step in range(1, 9):
            if step % 2:
                job.monitor.observe("x", torch.ones(1))
            job.train([1.0])
    steps = cells(ask_tab(tmp_path, "heatmap", pattern="x"), "steps")
    assert steps.tolist() == [[1, -1, 3, -1, 5, -1, 7, -1]]


def test_the_profile_by_depth_has_both_compared_runs(tmp_path):
    write_run(tmp_path / "a", [1, 2], ["x", "y"])
    write_run(tmp_path / "b", [1, 5], ["x", "y"])
    details = ask_tab(tmp_path, "details", run="a", other="b", stat="mean", name="x", step=2)
    assert (details["profile"]["values"], details["otherProfiles"]) == ([2, 2], [[5, 5]])
