"""The codec for the records that ranks exchange, and that runs store."""

import dataclasses
import json
import random
from typing import NamedTuple

import pytest

from shardscope.core import records
from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkNames
from shardscope.core.placement import DataPlacement, Placement, PlacementHint, Source
from shardscope.core.records import Packed, RecordError, Shared
from shardscope.core.rows import RowKey, RowSpec, Treatment
from shardscope.postmortem.verdict import FirstNonFinite, RankNote


class Everything(NamedTuple):
    specs: list[RowSpec]
    chunks: dict[int, Shared[ChunkNames]]
    grid: RankGrid | None
    groups: list[Packed[tuple[int, ...]]]
    note: RankNote


def random_record(rng):
    def text():
        return "".join(rng.choices('a.0"\\\n×', k=rng.randrange(4)))

    def some(make):
        return [make() for _ in range(rng.randrange(4))]

    def ranks():
        return tuple(some(lambda: rng.randrange(2**20)))

    def spec():
        hint = PlacementHint(rng.choice([*Placement]), rng.choice([*Source]), ranks())
        return RowSpec(
            text(),
            text(),
            rng.randrange(9),
            hint=rng.choice([None, hint]),
            data_placement=rng.choice([*DataPlacement]),
            treatment=rng.choice([*Treatment]),
        )

    def chunk():
        return ChunkNames(rng.randrange(9), dict.fromkeys(some(text), 3), frozenset(some(text)))

    order = tuple(rng.sample(range(6), 6))
    findings = some(lambda: FirstNonFinite(1, text(), text(), "NaN", rng.getrandbits(60)))
    wall_time = rng.choice([rng.random(), float("inf")])
    return Everything(
        some(spec),
        dict(enumerate(some(chunk))),
        rng.choice([None, RankGrid(2, 1, 3, 1, (order[:3], order[3:]))]),
        some(ranks),
        RankNote(0, text(), wall_time, 1, True, False, tuple(findings)),
    )


def test_records_come_back_as_they_were_alone_or_together():
    rng = random.Random(0)
    sent = [random_record(rng) for _ in range(100)]
    messages = [records.encode(record, Everything) for record in sent]
    assert [records.decode(message, Everything) for message in messages] == sent
    received = records.decode_all(messages, Everything)
    assert received == sent
    # A plain tuple equals a NamedTuple, and a string an enum, but their reprs differ.
    assert [repr(record.specs) for record in received] == [repr(record.specs) for record in sent]


def test_equal_shared_values_travel_once_and_become_one_object():
    store = {}

    def put(data):
        store["key"] = data
        return "key"

    annotation = list[Shared[ChunkNames]]
    messages = [records.encode([ChunkNames(1, {"layers.": 4})], annotation, put) for _ in range(2)]
    [first], [second] = records.decode_all(messages, annotation, store.pop)
    assert first is second and first.offsets == {"layers.": 4} and b"layers" not in messages[0]


@pytest.mark.parametrize(
    ("message", "annotation", "words"),
    [
        (b'["weight","w","0",0]', RowKey, "RowKey.stage is '0', not of the type int"),
        (b'["weight","w",true,0]', RowKey, "RowKey.stage is True"),
        (b'["weight","w"]', RowKey, "RowKey does not have the fields kind, name, stage, call"),
        (b'["weight"', RowKey, "RowKey is not JSON"),
        (b'["split",1,[]]', PlacementHint, "PlacementHint.placement does not fit: 'split'"),
        (b'[1,1,1,1,"1:AAAA"]', RankGrid, "RankGrid.grid does not fit"),
    ],
)
def test_a_record_that_does_not_fit_names_the_field(message, annotation, words):
    with pytest.raises(RecordError, match=words):
        records.decode(message, annotation)


def test_a_stored_record_is_checked_and_may_have_unknown_keys_or_lack_defaults():
    note = RankNote(0, "", 1.0, 2, True, True, (FirstNonFinite(2, "weight", "w", "NaN", 0),))
    content = json.loads(json.dumps(dataclasses.asdict(note)))
    del content["findings"][0]["is_gathered"]
    assert records.from_record(RankNote, content | {"later": 1}) == note
    content["findings"][0]["step"] = None
    with pytest.raises(RecordError, match=r"RankNote\.findings\.step is None"):
        records.from_record(RankNote, content)
    packed = {"tp": 1, "cp": 1, "dp": 1, "pp": 1, "grid": records.pack_ranks([[0]])}
    with pytest.raises(RecordError, match="not of the type list"):
        records.from_record(RankGrid, packed)
