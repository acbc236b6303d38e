"""The index and the summaries, and a list of rows that keeps growing."""

import functools
import itertools
import math
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import shardscope
from shardscope.analysis import ranges
from shardscope.cli import main
from shardscope.core.grid import RankGrid
from shardscope.core.messages import Messages
from shardscope.core.report import Tags
from shardscope.core.rows import Row
from shardscope.core.table import RowValues, Table
from shardscope.plugin.runs import Runs
from shardscope.storage import names
from shardscope.storage.files import Folder
from shardscope.storage.index import IndexPart
from shardscope.storage.writer import RunWriter
from shardscope_hooks import fields as f
from support.stored import Job, ask_tab, cells, counting, event_file, series, write_run

LAYERS = 40
ROWS = (
    *(Row("activation", f"layers.{n}") for n in range(LAYERS)),
    *(Row("weight", f"layers.{n}.{part}") for n in range(LAYERS) for part in ("weight", "bias")),
)
SPIKE, NAN, COLLAPSE, LATE = (700, 3), (1234, 5), (2100, 7), 1000
"""Steps and layers. The last row appears late."""


def write_attempt(logdir, attempt, steps):
    """Each row has one element."""
    grid, rng = RankGrid(1, 1, 1, 1, ((0,),)), np.random.default_rng(steps[0])
    writer = RunWriter(Folder(logdir), attempt, grid, Messages(strict=True), moments=False)
    early = Tags(ROWS[:-1], np.arange(len(ROWS) - 1), ())
    late = Tags(ROWS, np.arange(len(ROWS)), (), early)
    for step in steps:
        tags = late if step >= LATE else early
        values = rng.uniform(1, 1.5, len(tags.rows))
        for (when, layer), value in ((SPIKE, 1234.5), (COLLAPSE, 1e-3)):
            values[[layer, LAYERS + 2 * layer]] *= value if step == when else 1
        table = Table.blank(f.scalar_fields(moments=False), len(values))
        table[f.COUNT], table[f.SQUARES] = 1, values**2
        table[f.SUM] = table[f.MAX] = values
        table[f.NEGMIN] = -values
        table[f.NANS][NAN[1]] = step == NAN[0]
        writer.write(
            step, step, tags, np.zeros(len(values), bool), RowValues.without_vectors(table), ()
        )
    writer.close()


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """It was rolled back once, to a step in the middle of a summary."""
    logdir = tmp_path_factory.mktemp("long")
    write_attempt(logdir, "a1", range(1, 2001))
    write_attempt(logdir, "b2", range(1501, 4001))
    return logdir


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = [], Folder.read

    def counting_read(folder, spans):
        counts.append(sum(span.length for span in spans))
        return read(folder, spans)

    monkeypatch.setattr(Folder, "read", counting_read)
    return counts


def size_of(logdir):
    return sum(file.stat().st_size for file in logdir.glob("*.shardscope"))


def test_one_row_of_one_step_reads_under_a_hundredth(long_run, bytes_read):
    run = shardscope.load(long_run, names="layers.3", steps=[SPIKE[0]], stats="max")
    assert run.values["max"][0, 0] > 1234.5 and sum(bytes_read) < size_of(long_run) / 100


def picture(logdir, kind, stat, **window):
    answer = ask_tab(logdir, "heatmap", kind=kind, stat=stat, **window)
    return answer["firsts"], answer["lasts"], cells(answer, "values"), cells(answer, "steps")


@functools.cache
def expected_norms(logdir, kind):
    """``[step, layer]``, from every step's table."""
    run = shardscope.load(logdir, kinds=kind, stats="norm")
    squares = np.where(run.present, run.values["norm"] ** 2, 0)
    return np.sqrt(squares.reshape(len(run.steps), LAYERS, -1).sum(axis=2))


@pytest.mark.parametrize("index", ["written", "rebuilt", "missing", "damaged"])
def test_the_picture_of_a_long_run_has_the_exact_extremes(
    long_run, tmp_path, monkeypatch, bytes_read, index
):
    logdir = shutil.copytree(long_run, tmp_path / "run")
    if index in ("rebuilt", "missing"):
        shutil.rmtree(logdir / names.INDEX_FOLDER)
    if index == "rebuilt":
        assert main(["index", str(logdir)]) == 0
    if index == "damaged":
        for file in (logdir / names.INDEX_FOLDER).glob("*.summaries"):
            file.write_bytes(file.read_bytes()[:100_000])
    monkeypatch.setattr("shardscope.storage.reader._QUICK_TO_VERIFY", 0)
    for kind, level in itertools.product(["activation", "weight"], [0, 1]):
        monkeypatch.setattr(ranges, "level_for", lambda *_, level=level: level)
        bytes_read.clear()
        drawn = picture(logdir, kind, "norm", first="11", last="3990")
        if index in ("written", "rebuilt"):
            assert sum(bytes_read) < size_of(logdir) / 10
        assert_exact_extremes(kind, expected_norms(long_run, kind), *drawn)


def assert_exact_extremes(kind, expected, firsts, lasts, values, steps):
    assert [*firsts, 3991] == [11, *(last + 1 for last in lasts)]
    for column, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        norms = expected[first - 1 : last]
        chosen = norms.argmax(axis=0)
        if kind == "activation" and first <= COLLAPSE[0] <= last:
            chosen[COLLAPSE[1]] = COLLAPSE[0] - first
        np.testing.assert_array_equal(steps[:, column], first + chosen)
        np.testing.assert_allclose(values[:, column], norms[chosen, range(LAYERS)], rtol=1e-15)
    assert SPIKE[0] in steps[SPIKE[1]] and (kind == "weight" or math.isnan(values[NAN[1]].max()))


def write_magnitudes(logdir, by_row):
    """Row ``n`` has the ``n``th list's values, one at each step."""
    job = Job(logdir, [str(row) for row in range(len(by_row))], alerts=False)
    with job.monitor:
        for values in zip(*by_row, strict=True):
            for module, value in zip(job.model.values(), values, strict=True):
                module(torch.tensor([value]))
            job.monitor.step()
            job.monitor.flush()


# The level of the summaries, the number of columns, and the steps that are unusual.
INCIDENTS = [
    (None, 160, range(213, 214)),  # One of a cell's two steps.
    (None, 160, range(1, 2)),
    (None, 107, range(214, 216)),
    (None, 40, range(202, 216)),  # Most of two cells.
    (0, 10, range(195, 222)),
    (0, 10, range(290, 321)),
]
CASES = [(*incident, unusual) for incident in INCIDENTS for unusual in (1000.0, 0.0)]


@pytest.fixture(scope="module")
def incidents(tmp_path_factory):
    """A run with one row for each case."""
    logdir = tmp_path_factory.mktemp("incidents")
    by_row = [
        [unusual if step in incident else 1.0 for step in range(1, 321)]
        for *_, incident, unusual in CASES
    ]
    write_magnitudes(logdir, by_row)
    return logdir


@pytest.mark.parametrize("row", range(len(CASES)))
def test_a_spike_or_a_collapse_shows_however_much_of_a_cell_it_fills(incidents, monkeypatch, row):
    level, columns, incident, unusual = CASES[row]
    monkeypatch.setattr(ranges, "level_for", lambda *_: level)
    firsts, lasts, values, steps = picture(incidents, "activation", "rms", columns=str(columns))
    for first, last, value, step in zip(firsts, lasts, values[row], steps[row], strict=True):
        is_hit = first <= incident[-1] and incident[0] <= last
        assert value == pytest.approx(unusual if is_hit else 1.0) and first <= step <= last
        assert (step in incident) == is_hit


def test_a_lasting_jump_shows_in_the_cell_where_it_begins(tmp_path):
    write_magnitudes(tmp_path, [[1.0] * 41 + [1000.0] * 39])
    _, _, values, steps = picture(tmp_path, "activation", "rms", columns="20")
    assert steps[0, np.argmax(values[0] > 1)] == 42


def test_the_curves_of_a_long_run_keep_a_spike(long_run, monkeypatch):
    monkeypatch.setattr(ranges, "_LOCAL_BUDGET", 0)
    [curve] = ask_tab(long_run, "details", name="layers.3", step=5)["curves"]["max"]
    steps, values = shardscope.load(long_run).series("activation.max/layers.3")
    assert set(curve) <= set(zip(steps, values, strict=True)) and len(curve) < 600
    assert (SPIKE[0], values.max()) in curve


def test_a_damaged_index_costs_no_step(tmp_path):
    write_attempt(tmp_path, "a1", range(1, 101))
    write_attempt(tmp_path, "b2", range(76, 201))
    min((tmp_path / names.INDEX_FOLDER).glob("*.index")).write_bytes(b"junk" * 9)
    with pytest.warns(UserWarning, match="`shardscope index` rebuilds it"):
        assert len(shardscope.load(tmp_path, steps=range(9999)).steps) == 200
    assert main(["index", str(tmp_path)]) == 0
    assert len(shardscope.load(tmp_path, steps=range(9999)).steps) == 200


def test_an_index_that_cannot_be_written_costs_no_step_and_no_memory(tmp_path, monkeypatch, caplog):
    """Once it can be, the steps in between are read from the event files."""
    monkeypatch.setattr("shardscope.storage.index._PART_ENTRIES", 40)
    (tmp_path / names.INDEX_FOLDER).touch()
    job = Job(tmp_path, alerts=False, strict=False)
    with job.monitor:
        job.train(range(1, 131))
        (tmp_path / names.INDEX_FOLDER).unlink()
        job.train(range(131, 171))
    assert caplog.text.count("cannot write") == 1 and "no step is lost" in caplog.text
    assert series(tmp_path, steps=range(999)) == counting(1, 170)
    parts = (tmp_path / names.INDEX_FOLDER).glob("*.index")
    listed = np.concatenate([IndexPart.unpack(part.read_bytes()).entries for part in parts])
    assert 100 < listed["step"].min() <= 131 and listed["step"].max() == 170


def test_alerts_that_cannot_be_listed_hold_up_neither_steps_nor_the_index(tmp_path, caplog):
    (tmp_path / names.ALERTS_FILE).mkdir()
    write_run(tmp_path, [1, math.nan, *range(3, 41)], strict=False, alerts={"trend": False})
    assert caplog.text.count("cannot write") == 1 and "have every alert" in caplog.text
    run = shardscope.load(tmp_path)
    assert len(run.steps) == 40 and [alert.step for alert in run.alerts] == [2]
    assert list((tmp_path / names.INDEX_FOLDER).glob("*.index"))


def test_a_run_is_followed_beyond_its_index_and_through_a_rebuild(tmp_path):
    job = Job(tmp_path, alerts=False)
    runs = Runs(str(tmp_path), "")
    with job.monitor:
        for last in (20, 50, 70, 100):
            job.train(range(len(job.reports) + 1, last + 1))
            if last == 70:
                assert main(["index", str(tmp_path)]) == 0
            store = runs.get(".", refresh=True)
            assert store.steps.tolist() == list(range(1, last + 1)) and not store.damage
            assert series(tmp_path, steps=range(999)) == counting(1, last)
    assert series(tmp_path, steps=range(999)) == counting(1, 100)


def test_new_rows_take_their_places_and_only_they_are_stored(tmp_path):
    """The experts wake up in a random order. Each gives its own number."""
    experts = nn.ModuleList(nn.Identity() for _ in range(2000))
    awake = torch.randperm(2000).tolist()
    sizes = []
    with shardscope.watch(experts, logdir=tmp_path, charts=[], kinds="activation") as monitor:
        for count in (1990, 1990, 1995, 2000):
            for number in sorted(awake[:count]):
                experts[number](torch.tensor([float(number)]))
            monitor.step()
            monitor.flush()
            sizes.append(event_file(tmp_path).stat().st_size)
        run = shardscope.load(tmp_path)
    steady, *growing = np.diff(sizes)
    assert max(growing) < steady + 1000
    assert run.present.sum(axis=1).tolist() == [1990, 1990, 1995, 2000]
    numbers = np.array([int(row.name) for row in run.rows])
    assert (run.values["max"] == numbers)[run.present].all() and len(numbers) == 2000
    assert numbers[run.present[0]].tolist() == sorted(awake[:1990])
