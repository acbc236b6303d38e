"""Settings change in a running job: from the program, or from a shell."""

import collections
import copy
import fnmatch
import json
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardscope
from shardscope.cli import main
from support import graphs, models
from support.attention import ATTENTION, Decoder, expected_of
from support.loops import OUTPUT, means, take_step, unit
from support.models import Net, Split
from support.reference import Reference, assert_matches, read_scalars, read_statistics
from support.stored import ask_tab, checked

DEFAULT = ["activation", "activation_grad", "weight", "weight_grad"]
ALL_KINDS = [*DEFAULT, "input", "input_grad", "update", "exp_avg"]
PATIENCE = 120


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)


def reference(steps, replicas=1):
    net = Net(Split())
    expected, optimizer = Reference(net, inputs=True), adam(net)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        for index in range(replicas):
            (net.loss(net(models.batch(step, index))) / replicas).backward()
        expected.step(optimizer, state=["exp_avg"])
    return expected.steps


def matches(name, globs):
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def selected(steps, changes):
    """The part of a reference that is asked for, given the changes before each step."""
    settings, wanted = {"every": 1, "kinds": DEFAULT, "include": ["*"], "exclude": []}, {}
    for step, tensors in steps.items():
        settings |= changes.get(step, {})
        if step == 1 or step % settings["every"] == 0:
            wanted[step] = {
                (kind, name): x
                for (kind, name), x in tensors.items()
                if kind in settings["kinds"]
                and matches(name, settings["include"])
                and not matches(name, settings["exclude"])
            }
    return wanted


def random_changes(seed, steps):
    """``weight`` is always a kind, since the reference needs it for the updates' ratios."""
    draw = random.Random(seed)
    changes = {}
    for step in range(1, steps + 1, 3):
        options = {
            "every": draw.choice([1, 1, 2]),
            "kinds": ["weight", *draw.sample(ALL_KINDS, draw.randint(1, 6))],
            "include": draw.choice([["*"], ["layers.*"], ["layers.1*", "head*"], ["*.up*"]]),
            "exclude": draw.choice([[], ["*.bias"], ["layers.0.*", "*.act"]]),
        }
        changes[step] = dict(draw.sample(sorted(options.items()), draw.randint(2, 4)))
    return changes


def train_with_changes(logdir, tp, steps, changes, configuring_ranks=None):
    tp_group, dp_group = models.groups(tp)
    net = Net(Split(tp_group))
    model, optimizer = DistributedDataParallel(net, process_group=dp_group), adam(net)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **changes[1]) as monitor:
        for step in range(1, steps + 1):
            if step in changes and step > 1 and dist.get_rank() in (configuring_ranks or range(8)):
                monitor.configure(**changes[step])
            optimizer.zero_grad()
            net.loss(model(models.batch(step, dp_group.rank()))).backward()
            optimizer.step()
            if configuring_ranks:
                monitor.flush()
                time.sleep(0.1)  # The ranks agree on a step that lies some time ahead.
    return net.state_dict()


@pytest.mark.parametrize("seed", range(12))
def test_any_changes_give_the_one_process_numbers(ranks, tmp_path, seed):
    (size, tp), steps = [(1, 1), (2, 1), (2, 2), (4, 2)][seed % 4], 12
    changes = random_changes(seed, steps)
    outcomes = ranks(size, train_with_changes, tmp_path, tp, steps, changes)
    assert_matches(read_scalars(tmp_path), selected(reference(steps, size // tp), changes))
    assert [outcome.warnings for outcome in outcomes] == [[]] * size
    assert not shardscope.load(tmp_path).alerts


def test_changes_leave_training_as_it_was(ranks, tmp_path):
    changed = ranks(2, train_with_changes, tmp_path / "a", 2, 12, random_changes(2, 12))
    usual = ranks(2, train_with_changes, tmp_path / "b", 2, 12, {1: {}})
    for one, other in zip(changed, usual, strict=True):
        assert all(torch.equal(one.value[name], other.value[name]) for name in one.value)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_change_on_one_rank_reaches_all_and_logs_no_half_step(ranks, tmp_path, rank):
    changes = {1: {"kinds": ["weight"]}, 3: {"kinds": ALL_KINDS}}
    outcomes = ranks(2, train_with_changes, tmp_path, 2, 20, changes, [rank])
    logged, wanted = read_scalars(tmp_path), selected(reference(20), changes)
    assert {1, 2, 19, 20} <= set(logged) and 3 not in logged
    assert_matches(logged, {step: wanted[step] for step in logged})
    [warning] = outcomes[0].warnings
    assert "step 3 is not logged" in warning and "on all ranks" in warning


def test_attention_is_turned_on_and_off(watch, tmp_path):
    def train(decoder, optimizer, before_step=lambda step: None):
        for step in range(1, 7):
            before_step(step)
            optimizer.zero_grad()
            decoder(torch.arange(10).view(2, 5) + step).square().mean().backward()
            optimizer.step()

    def before_step(step):
        monitor.configure(kinds=ATTENTION if step in (2, 3, 6) else ["weight"])

    decoder = Decoder()
    optimizer = torch.optim.SGD(decoder.parameters(), lr=0.1)
    with watch(decoder, optimizer, kinds=["weight"]) as monitor:
        train(decoder, optimizer, before_step)
    logged, expected = read_statistics(tmp_path), expected_of(Decoder(), train)
    assert_matches({n: logged[n] for n in (2, 3, 6)}, {n: expected[n] for n in (2, 3, 6)})
    assert not any("attention_" in tag for step in (1, 4, 5) for tag in logged[step])
    assert not any(module._forward_hooks for module in decoder.modules())


def test_histograms_come_and_go(watch, reports, caplog):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        for histograms in (None, "activation:*", "activation:*", "weight", None):
            monitor.configure(histograms=histograms)
            take_step(model, optimizer, 1e-9)
    binned = [
        [(tag, value) for tag, value in report.scalars().items() if "underflow_fp16" in tag]
        for report in reports
    ]
    of_output = [("activation.underflow_fp16/(root)", 1)]
    of_weight = [("weight.underflow_fp16/weight", 0), ("weight_grad.underflow_fp16/weight", 1)]
    assert binned == [[], of_output, of_output, of_weight, []]
    assert "WARNING" not in caplog.text


def test_a_step_that_has_begun_keeps_its_settings(watch, reports):
    model, optimizer = unit()
    with watch(model, optimizer, kinds="activation") as monitor:
        loss = model(torch.ones(1)).sum()
        monitor.configure(kinds="weight")
        loss.backward()
        optimizer.step()
        take_step(model, optimizer)
    assert [OUTPUT in report.scalars() for report in reports] == [True, False]
    assert ["weight.max/weight" in report.scalars() for report in reports] == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"every": 0}, "whole number"),
        ({"every": {"update": 2}}, "not among the kinds"),
        ({"kinds": ["activaton"]}, "kinds has no 'activaton'"),
        ({"kinds": []}, "nothing to watch"),
        ({"every": 2, "include": "wieght"}, "matches nothing; the nearest names are 'weight'"),
        ({"exclude": "*"}, "nothing to watch"),
        ({"stats": ["rms"]}, "stats= cannot be changed"),
    ],
)
def test_a_bad_change_changes_nothing(watch, tmp_path, change, message):
    model, optimizer = unit()
    with watch(model, optimizer) as monitor:
        take_step(model, optimizer, 1)
        with pytest.raises(ValueError, match=message):
            monitor.configure(**change)
        take_step(model, optimizer, 2)
        take_step(model, optimizer, 3)
    assert means(tmp_path) == {1: 1, 2: 2, 3: 3}


def name_another_stages_layer(logdir):
    model = nn.ModuleDict({f"stage{dist.get_rank()}": nn.Linear(1, 1)})
    group = shardscope.ProcessGroup(pp_degree=2)
    with shardscope.watch(model, logdir=logdir, group=group) as monitor:
        monitor.configure(include="stage1*")
        with pytest.raises(ValueError, match="matches nothing"):
            monitor.configure(include="stage2*")


def test_every_rank_checks_patterns_against_the_whole_model(ranks, tmp_path):
    ranks(2, name_another_stages_layer, tmp_path)


def test_a_wider_selection_is_no_spike_and_the_history_stays_whole(watch, tmp_path, capsys):
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, include="0.bias") as monitor:
        for step in range(1, 151):
            if step in (61, 121):
                monitor.configure(include=None if step == 61 else "2*")
            optimizer.zero_grad()
            model(3 + torch.randn(64, 4)).mean().backward()
            optimizer.step()
    run = shardscope.load(tmp_path)
    totals = run.series("model/weight_grad.norm")[1]
    assert totals[60] > 10 * totals[59] and not run.alerts and not checked(tmp_path)
    assert run.series("weight.max/0.bias")[0].tolist() == list(range(1, 121))

    changes = ask_tab(tmp_path, "run")["changes"]
    assert [change["step"] for change in changes] == [61, 121]
    assert main(["report", str(tmp_path)]) == 0
    assert "from step 61: include=None (was ['0.bias'])" in capsys.readouterr().out


@pytest.mark.parametrize("kinds", [DEFAULT, ["weight"]])
@pytest.mark.parametrize("compiled", ["whole", "blocks"])
def test_compiled_code_takes_all_that_needs_no_new_hook(
    fresh_compiler, watch, tmp_path, compiled, kinds
):
    model, optimizer = graphs.build()
    run = torch.compile(model, backend="aot_eager") if compiled == "whole" else model
    for block in model[1:3] if compiled == "blocks" else ():
        block.compile(backend="aot_eager")
    changes = {1: {"kinds": kinds}, 3: {"kinds": [*kinds, "update"], "exclude": ["1*"]}}
    changes[5] = {"exclude": [], "every": 2}
    with watch(run, optimizer, kinds=kinds) as monitor:
        for step, [x] in enumerate(graphs.batches(), start=1):
            if step in (3, 5):
                with pytest.raises(ValueError, match="'attention_logit' cannot be added now"):
                    monitor.configure(kinds=[*kinds, "attention_logit"])
                monitor.configure(**changes[step])
            optimizer.zero_grad()
            graphs.loss_of(run, x).backward()
            optimizer.step()
    assert_matches(read_scalars(tmp_path), selected(graphs.eager_steps(state=["-"]), changes))


def test_a_cuda_graph_takes_new_intervals_and_updates(gpu, watch, tmp_path):
    (model, optimizer), data = graphs.build(gpu), graphs.batches(gpu)
    changes = {3: {"kinds": [*DEFAULT, "update"]}, 5: {"every": 2}}
    with watch(model, optimizer) as monitor:
        samples = [(torch.ones(4, 8, device=gpu.where, requires_grad=True),) for _ in range(2)]
        torch.cuda.make_graphed_callables((model[1], model[2]), tuple(samples))
        for step, [x] in enumerate(data, start=1):
            if step in changes:
                for refused in ({"exclude": "1*"}, {"histograms": "*"}):
                    with pytest.raises(ValueError, match="CUDA graph has been captured"):
                        monitor.configure(**refused)
                monitor.configure(**changes[step])
            optimizer.zero_grad()
            graphs.loss_of(model, x).backward()
            optimizer.step()
    assert_matches(read_scalars(tmp_path), selected(graphs.eager_steps(state=["-"]), changes))


# From a shell.


def configure(logdir, *arguments, wait=0):
    return main(["configure", str(logdir), *arguments, "--wait", str(wait)])


def train_until_configured(logdir, tp):
    """Returns the first step after which ``every`` had changed on this rank."""
    tp_group, dp_group = models.groups(tp)
    net = Net(Split(tp_group))
    model, optimizer = DistributedDataParallel(net, process_group=dp_group), adam(net)
    step, changed_after = 0, None
    with shardscope.watch(model, optimizer, logdir=logdir, every=10, strict=True) as monitor:
        while step < 3000 and (changed_after is None or step < changed_after + 3):
            step += 1
            optimizer.zero_grad()
            net.loss(model(models.batch(step, dp_group.rank()))).backward()
            optimizer.step()
            changed_after = changed_after or (step if monitor.every == 1 else None)
            monitor.flush()
            time.sleep(0.03)
            if step == 1 and dist.get_rank() == 0:
                assert configure(logdir, "--every", "1", "--add-kinds", "update") == 0
    return changed_after


@pytest.mark.parametrize(("size", "tp"), [(1, 1), (4, 2)])
def test_a_request_changes_all_ranks_at_one_step(ranks, tmp_path, capsys, size, tp):
    outcomes = ranks(size, train_until_configured, tmp_path, tp)
    [last] = {outcome.value for outcome in outcomes}
    changes = {1: {"every": 10}, last + 1: {"every": 1, "kinds": [*DEFAULT, "update"]}}
    wanted = selected(reference(last + 3, size // tp), changes)
    assert_matches(read_scalars(tmp_path), wanted, tolerance=1e-3)
    assert [outcome.warnings for outcome in outcomes] == [[]] * size
    assert configure(tmp_path) == 0
    [change] = ask_tab(tmp_path, "run")["changes"]
    assert change == {"step": last + 1, "text": "every=1 (was 10); adds update"}
    assert f"from step {last + 1} on, until the job ended" in capsys.readouterr().out


@pytest.fixture
def job(watch):
    model, optimizer = unit()
    with watch(model, optimizer, every=2) as monitor:

        def take_steps(count=1):
            for _ in range(count):
                take_step(model, optimizer)
                monitor.flush()

        take_steps()
        monitor._take_steps = take_steps
        yield monitor


def wait_for_output(capsys, logdir, text, meanwhile=lambda: None):
    deadline = time.monotonic() + PATIENCE
    while configure(logdir) == 0 and text not in (output := capsys.readouterr().out):
        assert time.monotonic() < deadline, output
        meanwhile()
        time.sleep(0.05)
    return output


def test_the_command_shows_the_settings_and_how_far_a_request_is(job, tmp_path, capsys):
    assert configure(tmp_path) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert lines[:2] == [["every", "2"], ["kinds", *DEFAULT]] and len(lines) == 5

    assert configure(tmp_path, "--kinds", "weight, update", "--histograms", "weight") == 0
    assert configure(tmp_path, "--every", "1,update=5") == 0
    wait_for_output(capsys, tmp_path, "has not taken the latest request yet")
    assert job.every == 2
    output = wait_for_output(capsys, tmp_path, "has taken the latest request", job._take_steps)
    lines = [line.split() for line in output.splitlines()]
    assert ["every", "1", "update=5"] in lines and ["kinds", "weight", "update"] in lines
    assert ["histograms", "weight"] in lines and job.every == {"*": 1, "update": 5}

    assert configure(tmp_path, "--every", "4") == 0
    wait_for_output(capsys, tmp_path, "has not taken the latest request yet")
    wait_for_output(capsys, tmp_path, "has taken the latest request", job._take_steps)
    assert job.every == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--every", "0"], "must be a whole number"),
        (["--every", "1.5"], "must be a whole number"),
        (["--every", "weight=3"], "needs a number for all other kinds"),
        (["--kinds", "weight", "--add-kinds", "update"], "leave out --add-kinds"),
        (["--every", "1", "--add-kinds", "updat"], "changed nothing: kinds has no 'updat'"),
        (["--every", "1", "--drop-kinds", "update"], "'update' is not among the kinds"),
        (["--every", "1", "--include", "__import__('os')"], "matches nothing"),
    ],
)
def test_a_bad_request_gets_an_error_and_changes_nothing(job, tmp_path, capsys, arguments, message):
    assert configure(tmp_path, *arguments, wait=PATIENCE) == 2
    assert message in capsys.readouterr().err
    job._take_steps(5)
    assert list(means(tmp_path)) == [1, 2, 4, 6]


@pytest.mark.parametrize(
    "content",
    [
        b"\xff not JSON",
        b"[]",
        json.dumps({"changes": {"on_report": "print"}, "add_kinds": [], "drop_kinds": []}).encode(),
        json.dumps({"changes": {"every": [1]}, "add_kinds": [], "drop_kinds": [{}]}).encode(),
    ],
)
def test_a_file_that_is_no_request_is_refused(job, tmp_path, capsys, content):
    [events] = tmp_path.glob("*attempt-*")
    watch_id = events.name.split("attempt-")[1].partition(".")[0]
    (tmp_path / "shardscope-requests").mkdir()
    (tmp_path / "draft").write_bytes(content)
    (tmp_path / "draft").rename(tmp_path / "shardscope-requests" / f"{watch_id}.1.request.json")
    wait_for_output(capsys, tmp_path, "The job refused the latest request")
    job._take_steps(3)
    assert list(means(tmp_path)) == [1, 2, 4]


def test_a_later_launch_ignores_an_old_request(job, watch, tmp_path, capsys):
    assert configure(tmp_path, "--every", "7") == 0
    job.close()
    assert configure(tmp_path, "--every", "7") == 2
    assert "has ended" in capsys.readouterr().err

    model, optimizer = unit()
    with watch(model, optimizer, start_step=1) as monitor:
        take_step(model, optimizer)
        monitor.flush()
        assert configure(tmp_path, "--histograms", "weight") == 0
        output = wait_for_output(
            capsys, tmp_path, "has taken the latest", lambda: take_step(model, optimizer)
        )
        assert monitor.every == 1 and ["every", "1"] in map(str.split, output.splitlines())


def test_a_request_holds_although_the_program_keeps_configuring(job, tmp_path, capsys):
    def take_steps():
        for every in (1, 3, 3):
            job.every = every
            job._take_steps()

    assert configure(tmp_path, "--add-kinds", "update") == 0
    wait_for_output(capsys, tmp_path, "has taken the latest request", take_steps)
    take_steps()
    *_, last = read_scalars(tmp_path).values()
    assert "update.max/weight" in last
    changes = [change["text"] for change in ask_tab(tmp_path, "run")["changes"]]
    assert sum("adds update" in text for text in changes) == 1


def test_a_step_that_began_under_other_settings_is_not_logged(watch, tmp_path):
    """The second optimizer never steps, so a step ends only when the next one's passes have run."""
    model = nn.Sequential(unit()[0], unit()[0])
    optimizers = [torch.optim.SGD(layer.parameters(), 0.0) for layer in model]
    with watch(model, optimizers, include="0", kinds="activation") as monitor:
        for step in range(1, 6):
            take_step(model, optimizers[0], step)
            if step == 2:
                monitor.configure(include="1")
    assert means(tmp_path, "activation.mean/0") == {1: 1, 2: 2, 4: None, 5: None}
    assert means(tmp_path, "activation.mean/1") == {1: None, 2: None, 4: 4, 5: 5}


def test_a_request_leaves_what_the_program_has_changed_meanwhile(ranks, tmp_path):
    assert [outcome.value for outcome in ranks(2, change_both_ways, tmp_path)] == [1, 1]
    assert "update.max/head.bias" in list(read_scalars(tmp_path).values())[-1]


def change_both_ways(logdir):
    net = Net(Split(models.groups(2)[0]))
    optimizer = adam(net)
    with shardscope.watch(net, optimizer, logdir=logdir, every=1000, strict=True) as monitor:
        models.train(net, optimizer, 1)
        monitor.flush()
        if dist.get_rank() == 0:
            assert configure(logdir, "--add-kinds", "update") == 0
            while not list(logdir.glob("*/*.answer.json")):
                time.sleep(0.05)
        monitor.configure(every=1)
        models.train(net, optimizer, 25, between=lambda _: (monitor.flush(), time.sleep(0.1)))
        return monitor.every


def look_closer_from_on_report(logdir, tp):
    def on_report(report):
        monitor.configure(kinds=ALL_KINDS if report.step % 6 < 3 else ["weight"])

    net = Net(Split(models.groups(tp)[0]))
    optimizer = adam(net)
    options = {"kinds": "weight", "on_report": on_report, "strict": True}
    with shardscope.watch(net, optimizer, logdir=logdir, **options) as monitor:
        models.train(net, optimizer, 30, between=lambda _: (monitor.flush(), time.sleep(0.05)))


@pytest.mark.parametrize("tp", [1, 2])
def test_a_change_from_on_report_waits_for_the_end_of_a_step(ranks, tmp_path, tp):
    ranks(tp, look_closer_from_on_report, tmp_path, tp)
    logged = read_scalars(tmp_path)
    changes = {
        step: {"kinds": ALL_KINDS if OUTPUT in scalars else ["weight"]}
        for step, scalars in logged.items()
    }
    wanted = selected(reference(30), changes)
    assert_matches(logged, {step: wanted[step] for step in logged}, tolerance=1e-3)
    assert len(logged) > 20 and {len(change["kinds"]) for change in changes.values()} == {1, 8}


def test_a_closer_look_at_a_large_model_gets_charts_and_no_warning(watch, tmp_path, caplog):
    layers = {str(number): nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for number in range(400)}
    model = nn.Sequential(collections.OrderedDict(**layers, head=nn.Linear(2, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, alerts=False) as monitor:
        for change in ({}, {"kinds": [*DEFAULT, "update"]}, {"include": "7.*"}):
            monitor.configure(**change)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    first, wider, closer = (
        {tag for tag in scalars if ".norm/" in tag} for scalars in read_scalars(tmp_path).values()
    )
    assert len(first) == len(wider) == 1000 and "activation.norm/7.1" not in first
    assert sum(tag.startswith("update.") for tag in wider) == 500
    assert {"activation.norm/7.1", "update.norm/7.0.bias"} <= closer and len(closer) == 10
    assert "WARNING" not in caplog.text


def test_a_change_is_recorded_even_if_no_step_is_stored_under_it(watch, tmp_path):
    model, optimizer = unit()
    with watch(model, optimizer, store_every=100) as monitor:
        for every in (1, 1, 2, 2, 1):
            monitor.every = every
            take_step(model, optimizer)
    assert [change["step"] for change in ask_tab(tmp_path, "run")["changes"]] == [3, 5]
    assert copy.deepcopy(monitor).new_alerts() == []
