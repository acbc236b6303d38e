"""Damaged, copied and oversized files: every step that can be saved, and word of the damage."""

import contextlib
import csv
import functools
import io
import json
import math
import os
import shutil
import struct
import tracemalloc
import warnings
import zlib
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import shardscope
from shardscope.cli import main
from shardscope.plugin.routes import Routes
from shardscope.plugin.runs import Runs
from shardscope.storage import events, limits, names, reader
from shardscope.storage import format as stored
from support.stored import DATA, Job, cells, counting, event_file, series, write_run

WITHOUT_INDEX = shutil.ignore_patterns(names.INDEX_FOLDER)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("healthy")
    write_run(logdir, range(1, 101), alerts=False)
    return logdir


@pytest.fixture(params=["verified", "indexed", "unindexed"])
def logdir(request, healthy, tmp_path, monkeypatch):
    """A small run is checked whole as it is opened. The other two stand for large ones."""
    logdir = shutil.copytree(healthy, tmp_path / "run")
    if request.param != "verified":
        monkeypatch.setattr(reader, "_QUICK_TO_VERIFY", 0)
    if request.param == "unindexed":
        shutil.rmtree(logdir / names.INDEX_FOLDER)
    return logdir


class Record(NamedTuple):
    span: range
    header: stored.Header | None
    body: bytes


def records_in(data):
    """All records of an intact file. Those that are only for TensorBoard have no header."""
    offset = 0
    while offset < len(data):
        [length] = struct.unpack_from("<Q", data, offset)
        span = range(offset, offset + length + 16)
        event = data[span.start + 12 : span.stop - 4]
        if events.peek(event) is None:
            yield Record(span, None, b"")
        else:
            header, body = stored.split_payload(events.payload_of(event))
            yield Record(span, header, bytes(body))
        offset = span.stop


def record_of(data, kind, step):
    return next(r for r in records_in(data) if r.header and r.header[1:3] == (kind, step))


def span_of(data, kind, step):
    return record_of(data, kind, step).span


def test_a_file_cut_anywhere_gives_its_whole_steps(tmp_path):
    write_run(tmp_path, [1, 2, 3])
    file = event_file(tmp_path)
    data = file.read_bytes()
    table_ends = [span_of(data, stored.TABLE, step).stop for step in (1, 2, 3)]
    for span, _, _ in records_in(data):
        # Within the head, the event's start, its middle and its checksum, and at the very end.
        for length in (span[1], span[12], span[20], span[len(span) // 2], span[-1], span.stop):
            file.write_bytes(data[:length])
            whole_steps = sum(end <= length for end in table_ends)
            if whole_steps:
                assert series(tmp_path) == counting(1, whole_steps)
            else:
                with pytest.raises(ValueError, match="has not finished a step"):
                    series(tmp_path)


@pytest.mark.parametrize(("first", "last"), [(5, 7), (1, 60), (90, 100)])
def test_a_span_of_zeros_costs_only_its_own_steps(logdir, healthy, capsys, first, last):
    file = event_file(logdir)
    data = bytearray(file.read_bytes())
    start = 0 if first == 1 else span_of(data, stored.TABLE, first).start + 20
    stop = len(data) if last == 100 else span_of(data, stored.TABLE, last).stop
    data[start:stop] = bytes(stop - start)
    file.write_bytes(data)
    with pytest.warns(UserWarning, match="is damaged"):
        assert series(logdir) == counting(1, first - 1) | counting(last + 1, 100)
    assert main(["compare", str(healthy), str(logdir)]) == 2
    out, error = capsys.readouterr()
    assert "UNKNOWN" in out and "is damaged" in error

    assert main(["index", str(logdir)]) == 1
    with pytest.warns(UserWarning, match="is damaged"):  # The new index remembers it.
        assert len(series(logdir, steps=range(1000))) == 100 - (last - first + 1)


def test_a_job_that_never_closed_can_be_read_without_its_first_half(tmp_path):
    job = Job(tmp_path / "live", alerts=False)
    with job.monitor:
        job.train(range(1, 301))
        file = event_file(shutil.copytree(tmp_path / "live", tmp_path / "killed"))
    data = file.read_bytes()
    stop = span_of(data, stored.TABLE, 150).stop
    file.write_bytes(bytes(stop) + data[stop:])
    with pytest.warns(UserWarning, match="is damaged"):
        assert series(file.parent) == counting(151, 300)


def flipped(data, offset):
    data = bytearray(data)
    data[offset] ^= 1 << offset % 8
    return data


def test_any_flipped_bit_in_a_table_costs_only_that_step(logdir):
    file = event_file(logdir)
    data = file.read_bytes()
    for offset in span_of(data, stored.TABLE, 50)[12::5]:  # With an index, its head is not needed.
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match="checksum is wrong"):
            assert series(logdir) == counting(1, 49) | counting(51, 100)


def test_a_copy_stands_in_for_a_damaged_list_of_rows(logdir, healthy):
    file = event_file(logdir)
    data = file.read_bytes()
    for offset in span_of(data, stored.ROWS, 1)[12::21]:
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match="checksum is wrong"):
            assert series(logdir) == counting(1, 100)
    assert main(["compare", str(healthy), str(logdir)]) == 2


def test_a_damaged_length_costs_only_its_record(tmp_path):
    file = event_file(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    data = file.read_bytes()
    span = span_of(data, stored.TABLE, 1)
    for offset in span[:12]:
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match=f"bytes {span.start:,} to {span.stop:,} .* skipped"):
            assert series(file.parent) == pytest.approx({2: 2.5, 3: math.nan}, abs=0, nan_ok=True)


@pytest.mark.parametrize("place", [0, 100], ids=["head", "data"])
def test_a_run_of_format_1_that_loses_its_only_list_of_rows_is_refused(tmp_path, place):
    file = event_file(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    data = file.read_bytes()
    file.write_bytes(flipped(data, span_of(data, stored.ROWS, 1)[place]))
    with pytest.raises(ValueError, match=r"is damaged: .* skipped"):
        shardscope.load(file.parent)
    assert command("report", file.parent).status == 2


@pytest.mark.parametrize("pattern", ["{}.bak", "{}_.gstmp", ".{}.x8Yz1a", "Copy of {}"])
def test_a_stale_copy_hides_nothing_and_stands_in_for_a_lost_file(logdir, pattern):
    file = event_file(logdir)
    data = file.read_bytes()
    (logdir / pattern.format(file.name)).write_bytes(data[: span_of(data, stored.TABLE, 10).stop])
    assert series(logdir) == counting(1, 100) and len(shardscope.load(logdir).attempts) == 1
    file.rename(logdir / f"{file.name}.old")
    assert series(logdir) == counting(1, 100)


@pytest.fixture(scope="module")
def resumed_twice(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("resumed")
    for start_step in (0, 40, 80):
        write_run(logdir, range(start_step + 1, start_step + 41), start_step=start_step)
    return logdir


@pytest.fixture
def three_attempts(resumed_twice, tmp_path):
    """Each attempt's file, in a copy of the run in ``tmp_path``."""
    shutil.copytree(resumed_twice, tmp_path, dirs_exist_ok=True)
    return sorted(tmp_path.glob("*.shardscope"))


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_renamed_file_keeps_its_place(tmp_path, three_attempts, which):
    three_attempts[which].rename(tmp_path / "my.tfevents")
    assert series(tmp_path) == counting(1, 120)


def test_a_deleted_attempt_is_missed_only_if_it_leaves_a_gap(tmp_path):
    indexed, unindexed = tmp_path / "indexed", tmp_path / "unindexed"
    write_run(indexed, [-1])
    for start_step in (0, 40, 80):
        write_run(indexed, range(start_step + 1, start_step + 41), start_step=start_step)
    shutil.copytree(indexed, unindexed, ignore=WITHOUT_INDEX)
    for logdir in (indexed, unindexed):
        stray, _, middle, _ = sorted(logdir.glob("*.shardscope"))
        stray.unlink()
        assert series(logdir) == counting(1, 120)
        middle.unlink()
        with pytest.warns(UserWarning, match="steps 41 to 80 are missing"):
            assert series(logdir) == counting(1, 40) | counting(81, 120)
        assert main(["index", str(logdir)]) == 1


@pytest.mark.parametrize("last_step", [0, 10])
def test_a_file_that_has_shrunk_is_told_of_until_it_is_restored(
    tmp_path, three_attempts, last_step
):
    file = three_attempts[2]
    data = file.read_bytes()
    os.truncate(file, span_of(data, stored.TABLE, 80 + last_step).stop if last_step else 0)
    for _ in range(2):  # A new index knows what the old one did.
        for steps in (None, range(1000)):
            with pytest.warns(UserWarning, match="cannot be read beyond"):
                assert series(tmp_path, steps=steps) == counting(1, 80 + last_step)
        assert main(["index", str(tmp_path)]) == 1
    file.write_bytes(data)
    assert series(tmp_path) == series(tmp_path, steps=range(1000)) == counting(1, 120)


def test_a_run_that_is_restored_after_it_was_indexed_is_whole(healthy, tmp_path):
    file = event_file(shutil.copytree(healthy, tmp_path / "run"))
    data = file.read_bytes()
    file.write_bytes(flipped(data, span_of(data, stored.TABLE, 50)[100]))
    assert main(["index", str(file.parent)]) == 1
    file.write_bytes(data)
    assert main(["compare", str(healthy), str(file.parent)]) == 0


def test_steps_that_a_replay_has_lost_are_not_filled_from_the_incident(tmp_path):
    write_run(tmp_path / "run", [-1] * 60)
    job = Job(tmp_path / "run", start_step=40)
    with job.monitor:
        job.train(range(41, 81))
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    for logdir in (tmp_path / "run", tmp_path / "killed"):
        file = max(logdir.glob("*.shardscope"))
        data = file.read_bytes()
        stop = span_of(data, stored.TABLE, 48).stop
        file.write_bytes(bytes(stop) + data[stop:])
        with pytest.warns(UserWarning, match="is damaged"):
            assert series(logdir) == dict.fromkeys(range(1, 41), -1) | counting(49, 80)


def event(kind, step, body, version=stored.VERSION):
    payload = stored.HEADER.pack(stored.MAGIC, version, kind, step, len(body)) + body
    return events.summary(1.0, step, events.blob(stored.TAGS[kind], payload))


@functools.cache
def compressed(piece, times):
    compressor = zlib.compressobj(1)
    return b"".join([*(compressor.compress(piece) for _ in range(times)), compressor.flush()])


@pytest.mark.parametrize(
    ("kind", "body", "megabytes"),
    [
        (stored.ROWS, lambda: compressed(b" " * 2**20, 300), 20),
        (stored.NOTES, lambda: compressed(b" " * 2**20, 300), 20),
        (stored.ROWS, lambda: compressed(b"[]," * 2**20, 10), 100),
        (stored.TABLE, lambda: struct.pack("<I16s", 2**32 - 1, b""), 20),
    ],
)
def test_a_record_beyond_the_limits_is_refused_without_the_memory_it_asks_for(
    tmp_path, kind, body, megabytes
):
    write_run(tmp_path, [1])
    file = event_file(tmp_path)
    if kind == stored.NOTES:
        file = tmp_path / names.next_name(file.name, "unfinished-ab-0")
    with file.open("ab") as stream:
        stream.write(event(kind, 2, body()))
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="more than the limit of"):
            assert series(tmp_path) == {1: 1}
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def test_rows_beyond_the_limit_are_left_out_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    write_run(tmp_path, range(1, 41), ["0", "1"])
    assert "only the first 3 rows are stored" in caplog.text
    assert len(shardscope.load(tmp_path).rows) == 3 and series(tmp_path) == counting(1, 40)


def test_links_in_circles_and_deep_folders_hang_nothing(tmp_path, capsys):
    write_run(tmp_path / "a" / "run", [1])
    write_run(tmp_path.joinpath(*["deep"] * limits.MAX_FOLDER_DEPTH, "run"), [1])
    for name, target in {"one": ".", "two": ".", "a/up": "..", "self": "self"}.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "latest").symlink_to("a/run")
    assert main(["report", str(tmp_path)]) == 2 and "holds 2 runs" in capsys.readouterr().err
    assert sorted(Runs(str(tmp_path), "").names()) == ["a/run", "latest"]


class Outcome(NamedTuple):
    status: int
    output: str
    tells_of_damage: bool


def command(*words):
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main([str(word) for word in words])
    return Outcome(status, output.getvalue(), "is damaged" in errors.getvalue())


def with_damage_warning(read, *args, **options):
    """The result of a reader, and whether it has warned of damage."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = read(*args, **options)
    return result, any("is damaged" in str(warning.message) for warning in caught)


def tab_of(logdir):
    """The tab's description of a run, and its picture of the activations' means, if it has one."""
    routes = Routes(Runs(str(logdir), ""))
    query = {"run": ".", "kind": "activation", "stat": "mean", "columns": "100"}
    run = routes.run(query)
    heatmap = routes.heatmap(query) if run["count"] else None
    json.dumps([run, heatmap])
    return run, heatmap


def spared_records(original, damaged, lost_bytes):
    """The records that a reader has to find in a damaged file.

    Where bytes were lost from within a record, its length leads up to so far into the next ones.
    """
    records = list(records_in(original))
    for record in records:
        start = record.span.start
        if lost_bytes:
            start = next(r.span.start for r in records if r.span.stop > start - lost_bytes)
        if original[start : record.span.stop] in damaged:
            yield record


# The event file gets half of the edits. Each edit overwrites some bytes, or replaces them.
FILES = st.sampled_from(["*.shardscope", "*.shardscope", "*/*.index", "*/*.summaries"])
EDITS = st.tuples(FILES, st.integers(0, 10**6), st.integers(0, 600), st.binary(), st.booleans())


@settings(max_examples=100)
@given(st.lists(EDITS, min_size=1, max_size=4))
def test_any_damage_is_reported_and_spares_the_other_records(healthy, tmp_path_factory, edits):
    logdir = shutil.copytree(healthy, tmp_path_factory.mktemp("fuzz") / "run")
    lost_bytes, has_shifted = 0, False
    for pattern, where, removed, inserted, overwrites in edits:
        [file] = logdir.glob(pattern)
        data = file.read_bytes()
        start = where % max(len(data), 1)
        if overwrites:
            inserted = inserted.ljust(removed, b"\0")[: min(removed, len(data) - start)]
        elif file.suffix == ".shardscope":
            lost_bytes += max(removed - len(inserted), 0)
            has_shifted = True
        file.write_bytes(data[:start] + inserted + data[start + removed :])

    original, damaged = (event_file(run).read_bytes() for run in (healthy, logdir))
    old_index, index = (next(run.glob("*/*.index")).read_bytes() for run in (healthy, logdir))
    has_loss = damaged != original
    # The index needs no head, and the summaries of so short a run are not read.
    has_damage = has_loss or index[12:] != old_index[12:]
    # Only the index can tell a damaged end from one that is still being written.
    assume(index == old_index or damaged[-2400:] == original[-2400:])
    spared = [r.header for r in spared_records(original, damaged, lost_bytes) if r.header]
    assume(any(header.type == stored.ROWS for header in spared))
    spared_steps = {header.step: header.step for header in spared if header.type == stored.TABLE}

    found, has_warned = with_damage_warning(series, logdir)
    assert spared_steps.items() <= found.items() <= counting(1, 100).items()
    assert has_warned == has_damage

    report = command("report", logdir)
    export = command("export", logdir, "--kind", "activation", "--stat", "mean")
    compare = command("compare", healthy, logdir)
    assert (report.status, export.status, compare.status) == (0, 0, 2 if has_loss else 0)
    assert report.tells_of_damage == export.tells_of_damage == compare.tells_of_damage == has_damage
    assert ("UNKNOWN" if has_loss else "SAME") in compare.output
    lines = csv.DictReader(io.StringIO(export.output))
    assert {int(line["step"]): float(line["value"]) for line in lines} == found

    run, heatmap = tab_of(logdir)
    assert bool(run["damage"]) == has_damage
    assert cells(heatmap, "values").tolist() == [list(found.values())]

    # A reader of some steps trusts the index, whose offsets are wrong after a shift.
    if not has_shifted:
        by_index, has_warned = with_damage_warning(series, logdir, steps=range(1000))
        assert found.items() <= by_index.items() <= counting(1, 100).items()
        assert has_warned or len(by_index) == 100


def test_a_file_whose_records_have_shifted_gives_no_wrong_number(logdir):
    file = event_file(logdir)
    data = file.read_bytes()
    table = span_of(data, stored.TABLE, 50)
    for start, extra in ((table.start, data[table.start : table.stop]), (table.stop, bytes(7))):
        file.write_bytes(data[:start] + extra + data[start:])
        found, has_warned = with_damage_warning(series, logdir, steps=range(1000))
        assert counting(1, 50).items() <= found.items() <= counting(1, 100).items()
        assert has_warned or len(found) == 100


def replace_body(file, record, body):
    """Give a record another body, with the right checksums."""
    data, (version, kind, step, _) = file.read_bytes(), record.header
    changed = event(kind, step, body, version)
    file.write_bytes(data[: record.span.start] + changed + data[record.span.stop :])


@pytest.mark.parametrize(
    ("kind", "step"), [(stored.ROWS, 1), (stored.TABLE, 50), (stored.ATTEMPT, 1)]
)
def test_a_record_that_cannot_be_parsed_is_reported_and_skipped(healthy, tmp_path, kind, step):
    logdir = shutil.copytree(healthy, tmp_path / "run", ignore=WITHOUT_INDEX)
    file = event_file(logdir)
    replace_body(file, record_of(file.read_bytes(), kind, step), b"[7]")
    expected = counting(1, 100)
    if kind == stored.TABLE:
        del expected[step]
    with pytest.warns(UserWarning, match="is skipped"):
        assert series(logdir) == expected
    assert command("compare", healthy, logdir).status == 2


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def with_one_item_replaced(content, path, value):
    if not (path and content and isinstance(content, (list, dict))):
        return value
    key = list(content if isinstance(content, dict) else range(len(content)))[
        path[0] % len(content)
    ]
    content[key] = with_one_item_replaced(content[key], path[1:], value)
    return content


def tables_of(logdir, attempt=None):
    """Each step of one attempt or of all, with its rows' means in a form that compares NaNs."""
    run = shardscope.load(logdir, stats="mean", attempt=attempt)
    tables = {
        (step, frozenset(map(repr, means[present].tolist())))
        for step, means, present in zip(run.steps, run.values["mean"], run.present, strict=True)
    }
    others = run.attempts.keys() - {run.attempt} if attempt is None else ()
    return tables.union(*(tables_of(logdir, number) for number in others))


@functools.cache
def tables_by_file(name):
    """The tables that each event file of a stored run holds. Each file is one attempt."""
    files = [
        file for file in sorted((DATA / name).glob("*.shardscope")) if "unfin" not in file.name
    ]
    by_file = {}
    for number, file in enumerate(files, start=1):
        headers = [record.header for record in records_in(file.read_bytes()) if record.header]
        steps = {header.step for header in headers if header.type == stored.TABLE}
        by_file[file.name] = {t for t in tables_of(DATA / name, number) if t[0] in steps}
    return by_file


@settings(max_examples=200)
@given(
    st.sampled_from(
        [
            "format-1",
            "format-1-unfinished",
            "format-2-resumed",
            "format-3-configured",
            "format-3-causes",
        ]
    ),
    st.integers(0, 10**6),
    st.lists(st.integers(0, 30), min_size=3, max_size=6),
    st.integers(0, 6),
    JSON,
)
@example(name="format-1-unfinished", which=2, path=[2, 0, 0], depth=1, value=[])  # No notes.
def test_a_record_with_right_checksums_and_wrong_content_spares_the_others(
    tmp_path_factory, name, which, path, depth, value
):
    """The content may still be valid, so the readers need only agree on whether it is damaged."""
    logdir = tmp_path_factory.mktemp("fuzz") / "run"
    shutil.copytree(DATA / name, logdir, ignore=WITHOUT_INDEX)
    candidates = [
        (file, record)
        for file in sorted(logdir.glob("*.shardscope"))
        for record in records_in(file.read_bytes())
        if record.header and (record.header.type != stored.TABLE or record.header.step == 1)
    ]
    file, record = candidates[which % len(candidates)]
    kind, body = record.header.type, record.body
    if kind == stored.TABLE:
        body = body[: path[0]] + bytes([path[1]]) + body[path[0] + 1 :]
    else:
        is_compressed = kind in (stored.ROWS, stored.NOTES)
        content = json.loads(zlib.decompress(body) if is_compressed else body)
        body = json.dumps(with_one_item_replaced(content, path[:depth], value)).encode()
        body = zlib.compress(body) if is_compressed else body
    replace_body(file, record, body)

    report, export = command("report", logdir), command("export", logdir)
    compare = command("compare", logdir, logdir)
    if (name, kind) == ("format-1", stored.ROWS) and report.status:  # Its only list is lost.
        assert report.status == export.status == compare.status == 2 and report.tells_of_damage
        with pytest.raises(ValueError, match="is damaged"):
            shardscope.load(logdir)
        return

    spared = set()
    for file_name, tables in tables_by_file(name).items():
        if kind == stored.TRAINER_LOGS:  # Its values are rows of the steps that it names.
            steps = {step for step, _ in json.loads(bytes(record.body))}
            spared |= {table for table in tables if table[0] not in steps}
        elif file_name != file.name or kind not in (stored.ROWS, stored.TABLE):
            spared |= tables
        elif kind == stored.TABLE:
            spared |= {table for table in tables if table[0] != 1}
    found, _ = with_damage_warning(tables_of, logdir)
    assert spared <= found

    run, has_warned = with_damage_warning(shardscope.load, logdir)
    assert (report.status, export.status) == (0, 0)
    assert export.tells_of_damage == has_warned
    is_broken = run.unfinished or np.isnan(run.values["mean"][run.present]).any()
    is_open = compare.tells_of_damage or is_broken or not run.present.any()
    assert compare.status == (2 if is_open else 0)
    assert tab_of(logdir)[0]["count"] >= len(run.steps)
