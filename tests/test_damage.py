"""Damaged, copied and oversized files: every step that can be saved, and word of the damage."""

import contextlib
import io
import json
import os
import shutil
import struct
import tracemalloc
import warnings
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardscope
from shardscope.cli import main
from shardscope.plugin.answers import Answers
from shardscope.plugin.runs import Runs
from shardscope.storage import entries, events, limits, names, reader
from shardscope.storage import format as stored
from support.stored import DATA, Job, counting, event_file, series, write_run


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


def records_in(data):
    """The offset and the data of each."""
    offset = 0
    while offset < len(data):
        [length] = struct.unpack_from("<Q", data, offset)
        yield offset, data[offset + 12 : offset + 12 + length]
        offset += length + 16


def span_of(data, kind, step):
    for offset, record in records_in(data):
        header = entries.header_of(record)
        if header is not None and (header.type, header.step) == (kind, step):
            return range(offset, offset + len(record) + 16)
    raise LookupError


def test_a_file_cut_anywhere_gives_its_whole_steps(tmp_path):
    write_run(tmp_path, [1, 2, 3])
    file = event_file(tmp_path)
    data, seen = file.read_bytes(), set()
    for length in range(len(data), 0, -13):
        file.write_bytes(data[:length])
        try:
            found = series(tmp_path)
        except ValueError as error:
            assert "has not finished a step" in str(error)
            found = {}
        assert found == counting(1, len(found))
        seen.add(len(found))
    assert seen == {0, 1, 2, 3}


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


def test_any_flipped_bit_in_a_table_costs_only_that_step(logdir):
    file = event_file(logdir)
    data = file.read_bytes()
    for offset in span_of(data, stored.TABLE, 50)[12::5]:  # Its head is not needed.
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match="checksum is wrong"):
            assert series(logdir) == counting(1, 49) | counting(51, 100)


def flipped(data, offset):
    data = bytearray(data)
    data[offset] ^= 1 << offset % 8
    return data


def test_a_flipped_bit_in_the_list_of_rows_costs_nothing(logdir, healthy):
    file = event_file(logdir)
    data = file.read_bytes()
    for offset in span_of(data, stored.ROWS, 1)[12::7]:
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match="has been corrected"):
            assert series(logdir) == counting(1, 100)
    assert main(["compare", str(healthy), str(logdir)]) == 0


@pytest.mark.parametrize("kind", [stored.ROWS, stored.TABLE])
def test_a_damaged_length_costs_nothing(tmp_path, kind):
    file = event_file(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    data = file.read_bytes()
    for offset in span_of(data, kind, 1)[:12]:
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match="has been corrected"):
            assert list(series(file.parent)) == [1, 2, 3]


def test_format_1_has_its_rows_only_once_and_a_flipped_bit_there_is_corrected(tmp_path):
    file = event_file(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    data = file.read_bytes()
    for offset in span_of(data, stored.ROWS, 1)[12::3]:
        file.write_bytes(flipped(data, offset))
        with pytest.warns(UserWarning, match="has been corrected"):
            assert list(series(file.parent)) == [1, 2, 3]


@pytest.mark.parametrize("pattern", ["{}.bak", "{}_.gstmp", ".{}.x8Yz1a", "Copy of {}"])
def test_a_stale_copy_hides_nothing_and_stands_in_for_a_lost_file(logdir, pattern):
    file = event_file(logdir)
    data = file.read_bytes()
    (logdir / pattern.format(file.name)).write_bytes(data[: span_of(data, stored.TABLE, 10).stop])
    assert series(logdir) == counting(1, 100) and len(shardscope.load(logdir).attempts) == 1
    file.rename(logdir / f"{file.name}.old")
    assert series(logdir) == counting(1, 100)


def three_attempts(logdir):
    """Returns each one's file."""
    for start_step in (0, 40, 80):
        write_run(logdir, range(start_step + 1, start_step + 41), start_step=start_step)
    return sorted(logdir.glob("*.shardscope"))


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_renamed_file_keeps_its_place(tmp_path, which):
    three_attempts(tmp_path)[which].rename(tmp_path / "my.tfevents")
    assert series(tmp_path) == counting(1, 120)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_deleted_attempt_is_missed_only_if_it_leaves_a_gap(tmp_path, has_index):
    write_run(tmp_path, [-1])
    stray, _, middle, _ = three_attempts(tmp_path)
    if not has_index:
        shutil.rmtree(tmp_path / names.INDEX_FOLDER)
    stray.unlink()
    assert series(tmp_path) == counting(1, 120)
    middle.unlink()
    with pytest.warns(UserWarning, match="steps 41 to 80 are missing"):
        assert series(tmp_path) == counting(1, 40) | counting(81, 120)
    assert main(["index", str(tmp_path)]) == 1


@pytest.mark.parametrize("last_step", [0, 10])
def test_a_file_that_has_shrunk_is_told_of_until_it_is_restored(tmp_path, last_step):
    file = three_attempts(tmp_path)[2]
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


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_steps_that_a_replay_has_lost_are_not_filled_from_the_incident(tmp_path, ending):
    write_run(tmp_path / "run", [-1] * 60)
    job = Job(tmp_path / "run", start_step=40)
    with job.monitor:
        job.train(range(41, 81))
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    logdir = tmp_path / ("run" if ending == "closed" else "killed")
    file = max(logdir.glob("*.shardscope"))
    data = file.read_bytes()
    stop = span_of(data, stored.TABLE, 48).stop
    file.write_bytes(bytes(stop) + data[stop:])
    with pytest.warns(UserWarning, match="is damaged"):
        assert series(logdir) == dict.fromkeys(range(1, 41), -1) | counting(49, 80)


def event(kind, step, body):
    return events.summary(
        1.0, step, events.blob(stored.TAGS[kind], stored.payload(kind, step, body))
    )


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


def read_in_every_way(logdir):
    """Returns the mean at each step that is left. Only the documented errors may come out."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for command in (["report"], ["compare", str(logdir)], ["export"]):
            assert main([*command, str(logdir)]) in (0, 1, 2)
    with contextlib.suppress(ValueError):
        answers = Answers(Runs(str(logdir), ""))
        query = {"run": ".", "kind": "activation", "stat": "rms", "columns": "9"}
        if answers.run(query)["count"]:
            json.dumps(answers.heatmap(query))
    with warnings.catch_warnings(), contextlib.suppress(ValueError, KeyError):
        warnings.simplefilter("ignore")
        return series(logdir, steps=range(1000))
    return {}


EDITS = st.tuples(st.integers(0, 10**6), st.integers(0, 10**6), st.integers(0, 600), st.binary())


@settings(max_examples=100)
@given(st.lists(EDITS, min_size=1, max_size=4))
def test_no_damage_to_any_file_gives_a_wrong_number(healthy, tmp_path_factory, edits):
    logdir = shutil.copytree(healthy, tmp_path_factory.mktemp("fuzz") / "run")
    files = sorted(file for file in logdir.rglob("*") if file.is_file())
    for which, where, removed, inserted in edits:
        file = files[which % len(files)]
        data = file.read_bytes()
        start = where % (len(data) + 1)
        inserted = inserted if which % 2 else inserted.ljust(removed, b"\0")[:removed]
        file.write_bytes(data[:start] + inserted + data[start + removed :])
    assert read_in_every_way(logdir).items() <= counting(1, 100).items()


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


@settings(max_examples=200)
@given(
    st.sampled_from(["format-1", "format-1-unfinished", "format-2-resumed"]),
    st.integers(0, 10**6),
    st.lists(st.integers(0, 30), min_size=3, max_size=6),
    st.integers(0, 6),
    JSON,
)
def test_a_record_with_right_checksums_and_wrong_content_breaks_no_reader(
    tmp_path_factory, name, which, path, depth, value
):
    logdir = shutil.copytree(DATA / name, tmp_path_factory.mktemp("fuzz") / "run")
    shutil.rmtree(logdir / names.INDEX_FOLDER, ignore_errors=True)
    candidates = []
    for file in sorted(logdir.glob("*.shardscope")):
        for offset, record in records_in(file.read_bytes()):
            header = entries.header_of(record)
            if header is not None and (header.type != stored.TABLE or header.step == 1):
                candidates.append((file, offset, record, header))
    file, offset, record, header = candidates[which % len(candidates)]
    body = record[header.body]
    if header.type == stored.TABLE:
        body = body[: path[0]] + bytes([path[1]]) + body[path[0] + 1 :]
    else:
        is_compressed = header.type in (stored.ROWS, stored.NOTES)
        content = json.loads(zlib.decompress(body) if is_compressed else body)
        body = json.dumps(with_one_item_replaced(content, path[:depth], value)).encode()
        body = zlib.compress(body) if is_compressed else body
    payload = stored.HEADER.pack(stored.MAGIC, *header[:3], len(body)) + body
    changed = events.summary(1.0, header.step, events.blob(stored.TAGS[header.type], payload))
    data = file.read_bytes()
    file.write_bytes(data[:offset] + changed + data[offset + len(record) + 16 :])
    assert all(isinstance(step, int) for step in read_in_every_way(logdir))
