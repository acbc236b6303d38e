"""``keep_inputs=True`` stores the batch behind an alert, and nothing else."""

import dataclasses
import io
import math
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import shardscope
from shardscope.cli import main
from shardscope.core import inputs
from support.graphs import captured, side_stream

BAD_TOKEN = 49


class Check(nn.Module):
    """Turns the embedding of one token into NaNs."""

    def forward(self, x):
        return x * torch.where(x[..., :1] > 50, math.nan, 1.0)


class Model(nn.Module):
    def __init__(self, is_sequence_first=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.check, self.head = nn.Embedding(50, 4), Check(), nn.Linear(4, 4)
        self.embedding.weight.data[BAD_TOKEN] = 100
        self.is_sequence_first = is_sequence_first

    def forward(self, input_ids, extras=None, **more):
        x = self.embedding(input_ids.T if self.is_sequence_first else input_ids)
        return self.head(self.check(x))


def batch(number, bad=None):
    ids = torch.randint(BAD_TOKEN, (3, 20), generator=torch.Generator().manual_seed(number))
    if bad is not None:
        ids[bad] = BAD_TOKEN
    return ids


def train(logdir, microbatches, model=None, run=None, **options):
    """A healthy step, and then one of these microbatches, each a dict of arguments."""
    model = model or Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    options = {"keep_inputs": True, "strict": True, **options}
    with shardscope.watch(model, optimizer, logdir=logdir, **options):
        for step in ([{"input_ids": batch(99)}], microbatches):
            optimizer.zero_grad()
            for arguments in step:
                arguments = dict(arguments)
                ids = arguments.pop("input_ids").clone()
                (model if run is None else run)(ids, **arguments).sum().backward()
                ids.zero_()  # A loader may use its buffer again.
            optimizer.step()
    stored = shardscope.load(logdir)
    return stored, stored.alerts[0]


BAD_STEP = [{"input_ids": batch(0)}, {"input_ids": batch(1, (2, 12))}, {"input_ids": batch(2)}]


def test_nothing_is_stored_by_default(tmp_path):
    run, alert = train(tmp_path, BAD_STEP, keep_inputs=False)
    assert not (tmp_path / "shardscope-inputs").exists()
    with pytest.warns(UserWarning, match=r"keep_inputs=True"):
        assert run.inputs(alert) == {}


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_the_arguments_of_the_alerts_microbatch(tmp_path, fresh_compiler, backend):
    extras = {
        "weights": torch.tensor([1.5, 2]).bfloat16(),
        "name": "x",
        "big": torch.tensor(2**62 + 1),
    }
    step = [dict(arguments, extras=extras, file=torch.tensor([True])) for arguments in BAD_STEP]
    model = Model()
    compiled = backend and torch.compile(model, backend=backend, fullgraph=True)
    run, alert = train(tmp_path, step, model, compiled)
    kept = run.inputs(alert)
    assert {name: array.tolist() for name, array in kept.items()} == {
        "input_ids": batch(1, (2, 12)).tolist(),
        "extras.weights": [1.5, 2],
        "extras.big": 2**62 + 1,
        "file": [True],
    }
    assert len(list((tmp_path / "shardscope-inputs").iterdir())) == 1


@pytest.mark.parametrize("is_sequence_first", [False, True])
def test_the_report_shows_the_tokens_around_the_position(tmp_path, capsys, is_sequence_first):
    train(tmp_path, BAD_STEP, Model(is_sequence_first))
    main(["report", str(tmp_path)])
    ids = list(map(str, batch(1)[2].tolist()))
    line = f"input_ids[2, 4:20] = {' '.join(ids[4:12])} >{BAD_TOKEN}< {' '.join(ids[13:])}\n"
    assert line in capsys.readouterr().out


def test_what_is_beyond_a_limit_is_left_out_with_a_reason(tmp_path, capsys):
    large = torch.zeros(inputs.MICROBATCH_BYTES // 4 - 10)
    step = [{"extras": large, "sparse": torch.eye(2).to_sparse(), **BAD_STEP[1]}]
    run, alert = train(tmp_path, step)
    with pytest.warns(UserWarning) as caught:
        assert list(run.inputs(alert)) == ["input_ids"]
    first, second = (str(warning.message) for warning in caught)
    assert "extras was not kept" in first and "4 MiB" in first and "sparse" in second
    main(["report", str(tmp_path)])
    assert "extras was not kept" in capsys.readouterr().out


def test_a_step_has_a_limit_and_the_next_starts_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "STEP_BYTES", 2 * batch(0).nbytes)
    run, alert = train(tmp_path / "second", BAD_STEP)
    assert list(run.inputs(alert)) == ["input_ids"]
    run, alert = train(tmp_path / "third", [BAD_STEP[0], *BAD_STEP])
    with pytest.warns(UserWarning, match="a step's inputs are kept up to"):
        assert run.inputs(alert) == {}


def test_the_disk_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "DISK_BYTES", inputs.FILE_BYTES - 1)
    run, alert = train(tmp_path, BAD_STEP)
    with pytest.warns(UserWarning, match="which is the limit"):
        assert run.inputs(alert) == {}


class Bomb:
    def __reduce__(self):
        return (pytest.fail, ("code was run",))


@pytest.mark.parametrize("damage", ["pickle", "cut", "huge", "deleted", "path"])
def test_a_bad_file_runs_no_code_and_gives_a_reason(tmp_path, capsys, damage):
    run, alert = train(tmp_path, BAD_STEP)
    path, file = tmp_path / "shardscope-inputs" / alert.inputs_file, io.BytesIO()
    contents = np.load(path)["contents"]
    if damage == "deleted":
        shutil.rmtree(path.parent)
    elif damage == "path":
        alert = dataclasses.replace(alert, inputs_file=f"../shardscope-inputs/{path.name}")
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:100])
    else:
        array = np.array([Bomb()]) if damage == "pickle" else np.zeros(inputs.FILE_BYTES + 1, bool)
        np.savez_compressed(file, array, contents=contents)
        path.write_bytes(file.getvalue())
    with pytest.warns(UserWarning, match="no inputs were kept"):
        assert run.inputs(alert) == {}
    assert main(["report", str(tmp_path)]) == 0


def test_the_step_that_the_job_dies_in(watch, tmp_path):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with pytest.raises(ArithmeticError), watch(model, optimizer, keep_inputs=True):
        for arguments in BAD_STEP:
            loss = model(**arguments).sum()
            if loss.isnan():
                raise ArithmeticError
            loss.backward()
    run = shardscope.load(tmp_path)
    assert run.inputs(run.unfinished.alert)["input_ids"].tolist() == batch(1, (2, 12)).tolist()


@pytest.mark.parametrize("is_graphed", [False, True])
def test_on_a_gpu_without_waiting_for_it(gpu, watch, tmp_path, is_graphed):
    model, ids = Model().to(gpu.where), batch(0).to(gpu.where)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    batches = [arguments["input_ids"].to(gpu.where) for arguments in BAD_STEP]

    def work():
        model(ids).sum().backward()

    with watch(model, optimizer, keep_inputs=True) as monitor:
        with side_stream():
            work()
            optimizer.step()
        run_pass = captured(work).replay if is_graphed else work
        with gpu.in_steps():
            optimizer.zero_grad(set_to_none=False)
            for microbatch in batches:
                ids.copy_(microbatch)
                run_pass()
            optimizer.step()
        monitor.flush()
    run = shardscope.load(tmp_path)
    assert run.inputs(run.alerts[0])["input_ids"].tolist() == batch(1, (2, 12)).tolist()


def pipeline_batch(replica):
    return torch.cat([batch(replica), batch(5, (2, 12) if replica else None), batch(7)])


def in_pipelines(logdir, dies):
    """Two replicas of two stages. The NaN begins on the second replica's second stage."""
    rank, model = dist.get_rank(), Model()
    replica, stage = divmod(rank, 2)
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][replica]
    names = ["embedding"] if stage == 0 else ["check", "head"]
    part = nn.Sequential()
    for name in names:
        part.add_module(name, getattr(model, name))

    def loss_of(output, target):
        if dies and step and output.isnan().any():  # The first also runs on made-up values.
            raise ArithmeticError("the loss is NaN")
        return output.sum()

    piped = PipelineStage(part, stage, 2, torch.device("cpu"), group=group)
    schedule, optimizer = ScheduleGPipe(piped, 3, loss_of), torch.optim.SGD(part.parameters(), 0.0)
    layout = shardscope.ProcessGroup.from_groups(pp=group)
    with shardscope.watch(piped, optimizer, group=layout, logdir=logdir, keep_inputs=True):
        for step, ids in enumerate([pipeline_batch(0), pipeline_batch(replica)]):  # noqa: B007
            optimizer.zero_grad()
            schedule.step(ids) if stage == 0 else schedule.step(target=ids)
            optimizer.step()


@pytest.mark.parametrize("dies", [False, True])
def test_they_come_from_the_first_stage_of_the_alerts_replica(ranks, tmp_path, dies):
    ranks.outcomes(4, in_pipelines, tmp_path, dies)
    run = shardscope.load(tmp_path)
    [alert] = [alert for alert in run.alerts if alert.rule == "nonfinite"]
    assert (alert.name, alert.ranks, alert.microbatch) == ("check", (3,), 1)
    assert alert.position == (2, 12, 0) and (run.unfinished is not None) == dies
    assert run.inputs(alert)["input"].tolist() == batch(5, (2, 12)).tolist()


def skipping_loop(logdir, bad_steps, **options):
    """Each batch is full of its number. One with a non-finite loss is passed over."""
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with shardscope.watch(model, optimizer, logdir=logdir, keep_inputs=True, strict=True):
        for number in range(1, 7):
            ids = torch.full((3, 20), number)
            ids[1, 3] = BAD_TOKEN if number in bad_steps else number
            if number == bad_steps[0] and options.get("has_rollout"):
                with torch.no_grad():
                    model(ids)
                continue
            loss = model(ids).sum()
            if loss.isfinite() and number not in options.get("also_skipped", ()):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    return shardscope.load(logdir)


@pytest.mark.parametrize(("bad_steps", "also_skipped"), [([3], []), ([3, 4], []), ([3], [2, 4])])
def test_a_batch_that_the_loop_has_skipped_is_the_one_kept(tmp_path, bad_steps, also_skipped):
    run = skipping_loop(tmp_path, bad_steps, also_skipped=also_skipped)
    ids = run.inputs(run.alerts[0])["input_ids"]
    assert (ids[0, 0], ids[1, 3]) == (3, BAD_TOKEN)


def test_a_rollouts_nan_is_not_blamed_on_the_next_batch(tmp_path):
    run = skipping_loop(tmp_path, [3], has_rollout=True)
    with pytest.warns(UserWarning, match="under no_grad"):
        assert run.inputs(run.alerts[0]) == {}


def test_a_weights_nan_is_not_blamed_on_a_later_batch(tmp_path):
    model = Model()
    model.head.weight.data[0, 0] = math.nan
    run, alert = train(tmp_path, BAD_STEP[:1], model)
    with pytest.warns(UserWarning, match="before this step's batch"):
        assert alert.kind == "weight" and run.inputs(alert) == {}


def test_a_dtype_that_numpy_lacks_costs_only_that_argument(tmp_path):
    extras = torch.zeros(2, dtype=torch.uint8).view(torch.bits8)
    run, alert = train(tmp_path, [{**BAD_STEP[1], "extras": extras}], strict=False)
    with pytest.warns(UserWarning, match="extras was not kept: numpy"):
        assert list(run.inputs(alert)) == ["input_ids"]


@pytest.mark.parametrize(("lengths", "is_found"), [((32, 32, 32), True), ((2, 64, 64), False)])
def test_a_short_microbatch_is_no_lead(tmp_path, lengths, is_found):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with shardscope.watch(model, optimizer, logdir=tmp_path, keep_inputs=True) as monitor:
        for step in range(1, 41):
            optimizer.zero_grad()
            for microbatch, length in enumerate(lengths):
                target = torch.ones(4, length, 4)
                target[1, 1] = 300 if (step, microbatch) == (40, 2) else 1
                loss = (model(torch.randint(BAD_TOKEN, (4, length))) - target).square().mean()
                monitor.scalar("loss", loss)
                loss.backward()
            optimizer.step()
            monitor.flush()
    [alert] = shardscope.load(tmp_path).alerts
    assert ("in microbatch 2.\n    Its largest element is at [1, 1, " in alert.message) == is_found
    assert "microbatch 0" not in alert.message
