"""What the logging rank knows about one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardscope.core import kinds, reduction, statistics
from shardscope.core.grid import RankGrid
from shardscope.core.messages import printable_lines
from shardscope.core.positions import Position
from shardscope.core.rows import Row
from shardscope.core.settings import Settings
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask, RowValues, Table
from shardscope_hooks import fields as f

TOTALS = {"weight.norm": kinds.WEIGHT, "weight_grad.norm": kinds.WEIGHT_GRAD}
"""The tags under ``model/`` that cover all rows of a kind."""
UNCLIPPED_TOTAL = "weight_grad.unclipped_norm"
ALL_TOTALS = (*TOTALS, UNCLIPPED_TOTAL)
_KIND_CODES = {kind: code for code, kind in enumerate((*kinds.BUILT_IN, kinds.SCALAR), start=1)}


@dataclass(frozen=True)
class Alert:
    """Something that went wrong: at which step, in which tensor, and on which ranks."""

    step: int
    rule: str
    kind: str
    name: str
    ranks: tuple[int, ...]
    message: str
    """A short first line on what happened and where. Indented details and advice follow."""
    microbatch: int | None = None
    """The microbatch, counted from 0 within the step, where the rule can tell."""
    handled: bool = False
    """Whether the loop deals with it: a loss scaler with an overflow, or clipping with a jump."""
    position: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None
    """The index of the first non-finite element or else of the largest, and the tensor's shape, as
    the first of ``ranks`` held it in that microbatch. They are None if they are not known."""
    global_position: tuple[int, ...] | None = None
    """That element's index in the joined shards, if the rank held a shard whose place is known."""
    inputs_file: str | None = None
    """The file that ``Run.inputs`` reads, with ``keep_inputs=True``."""

    def at(self, position: Position | None) -> Alert:
        """A copy with a position, if there is one."""
        if position is None:
            return self
        return dataclasses.replace(
            self, position=position.element, shape=position.shape, global_position=position.in_whole
        )

    def as_dict(self) -> dict[str, Any]:
        """The object that ``alerts.jsonl`` holds."""
        plain = self.with_plain_types()
        content = dataclasses.asdict(plain)
        for name, value in content.items():
            content[name] = list(value) if isinstance(value, tuple) else value
        return {**content, "ranks": sorted(plain.ranks)}

    def with_plain_types(self) -> Alert:
        """A copy that can be sent and stored, whatever types a rule has made it of."""
        rule, kind, name, message = map(str, (self.rule, self.kind, self.name, self.message))
        ranks = tuple(map(int, self.ranks))
        microbatch = None if self.microbatch is None else int(self.microbatch)
        position, shape, global_position = (
            None if indices is None else tuple(map(int, indices))
            for indices in (self.position, self.shape, self.global_position)
        )
        return Alert(
            int(self.step),
            rule,
            kind,
            name,
            ranks,
            message,
            microbatch,
            bool(self.handled),
            position,
            shape,
            global_position,
            None if self.inputs_file is None else str(self.inputs_file),
        )

    def __str__(self) -> str:
        return printable_lines(f"step {self.step}, {self.rule}: {self.message}")


class RankValues(NamedTuple):
    """The tensor that an alert names, as each rank had it at that step."""

    kind: str
    name: str
    ranks: tuple[int, ...]
    """The ranks that held any of the tensor, in order."""
    values: tuple[float, ...]
    """The statistic that :meth:`stat_of` names, over each rank's elements."""

    @staticmethod
    def stat_of(kind: str) -> str:
        return "mean" if kind == kinds.SCALAR else "rms"


def tag_of(row: Row, stat: str) -> str:
    if row.kind == kinds.SCALAR:
        return f"model/{row.name}"
    return f"{row.kind}.{stat}/{row.name}"


class _RowsInOrder(Sequence[Row]):
    """A reordered view of rows. Copying a long list would take longer than the rest of a step."""

    def __init__(self, by_id: Sequence[Row], ids: Ints) -> None:
        self._by_id = by_id
        self._ids = ids

    def __getitem__(self, place: Any) -> Any:
        return self._by_id[self._ids[place]]

    def __len__(self) -> int:
        return len(self._ids)


class Tags:
    """The scalar tags of a list of rows. Steps share it until their rows change."""

    def __init__(
        self, by_id: tuple[Row, ...], ids: Ints, stats: Sequence[str], earlier: Tags | None = None
    ) -> None:
        """``earlier`` has the tags that these replace."""
        self.by_id = by_id
        """All rows that have ever been logged. A row keeps its id for good."""
        self.ids = ids
        """The ids of the rows that are logged, in order of execution."""
        self.rows: Sequence[Row] = _RowsInOrder(by_id, ids)
        self.version: int = 0 if earlier is None else earlier.version + 1
        known = b"" if earlier is None else earlier._kind_codes
        new = bytes(_KIND_CODES.get(row.kind, 0) for row in by_id[len(known) :])
        self._kind_codes: bytes = known + new
        codes = np.frombuffer(self._kind_codes, np.uint8)[ids]
        is_scalar = codes == _KIND_CODES[kinds.SCALAR]
        self._in_total = {kind: codes == _KIND_CODES[kind] for kind in TOTALS.values()}
        self._rows_by_stat = []
        for name, statistic in STATISTICS.items():
            if statistic.kind is not None:
                is_of_kind = codes == _KIND_CODES[statistic.kind]
                self._rows_by_stat.append((name, np.flatnonzero(is_of_kind)))
            elif name in stats:
                self._rows_by_stat.append((name, np.flatnonzero(~is_scalar)))
        self._rows_by_stat.append(("mean", np.flatnonzero(is_scalar)))
        numbers = [rows for _, rows in self._rows_by_stat]
        self.row_of = np.concatenate([*numbers, np.full(len(ALL_TOTALS), -1)]).astype(np.int32)
        """The number of each tag's row, or -1 for the model's totals."""

    def scalar_names(self) -> list[str]:
        _, of_scalars = self._rows_by_stat[-1]
        return [self.rows[place].name for place in of_scalars.tolist()]

    def names(self, wanted: Mask) -> list[str]:
        """The tags where ``wanted``. They are not kept, since they would outweigh the table."""
        names = []
        start = 0
        for stat, numbers in self._rows_by_stat:
            chosen = numbers[wanted[start : start + len(numbers)]]
            names += [tag_of(self.by_id[row_id], stat) for row_id in self.ids[chosen].tolist()]
            start += len(numbers)
        for total, is_wanted in zip(ALL_TOTALS, wanted[start:], strict=True):
            if is_wanted:
                names.append(f"model/{total}")
        return names

    def values(self, table: Table) -> tuple[Floats, Mask]:
        """Each tag's value, and whether it has one."""
        values, present = [], []
        for name, numbers in self._rows_by_stat:
            if len(numbers):
                value, exists = STATISTICS[name](table)
                values.append(value[numbers])
                present.append(exists[numbers])
        for members in self._in_total.values():
            total = Table.blank(table.fields, 1)
            if members.any():
                total = reduction.merge(table.at(members, None))
            value, exists = STATISTICS["norm"](total)
            values.append(value)
            present.append(exists & ~total.is_missed())

        # The gradients' total came last, and whatever it lacks, its unclipped version lacks too.
        is_gradient = self._in_total[kinds.WEIGHT_GRAD]
        was_clipped = table[f.UNCLIPPED][is_gradient].any()
        unclipped = np.sqrt(table.unclipped_squares()[is_gradient].sum(keepdims=True))
        is_known = present[-1] & np.isfinite(values[-1]) & np.isfinite(unclipped)
        values.append(unclipped)
        present.append(is_known & was_clipped)
        return np.concatenate(values), np.concatenate(present)


@dataclass(frozen=True, eq=False)
class Report:
    """The merged statistics of one step. It is immutable, so it can be kept or passed on."""

    step: int
    alerts: tuple[Alert, ...]
    """The step's alerts, of which the cause comes first."""
    _contents: ReportContents = field(repr=False)

    def scalars(self) -> dict[str, float]:
        """Every row's statistics by tag, such as ``activation.norm/layers.3``, for any logger."""
        tags, rows = self._contents.tags, self._contents.values
        values, present = tags.values(rows.scalars)
        scalars = dict(zip(tags.names(present), values[present].tolist(), strict=True))
        return {**scalars, **range_scalars(tags.rows, rows)}


@dataclass(frozen=True)
class ReportContents:
    """The part of a report that is for the library's own sinks."""

    wall_time: float
    grid: RankGrid
    tags: Tags
    values: RowValues
    replicas: Sequence[RowValues] = ()
    rank_values: Sequence[RankValues] = ()
    due_steps: int = 0
    """How many steps up to this one were to be logged. A jump shows that some were dropped."""
    settings: Settings = field(default_factory=Settings)
    input_files: Mapping[str, bytes] = field(default_factory=dict)
    """The kept inputs that the step's alerts refer to, by the name of their file."""

    @property
    def version(self) -> tuple[int, int]:
        """A value that changes with the tags or the settings, and so with what may be charted."""
        return self.tags.version, self.settings.revision

    @property
    def nbytes(self) -> int:
        inputs = sum(map(len, self.input_files.values()))
        return self.values.nbytes * (1 + len(self.replicas)) + inputs


def contents_of(report: Report) -> ReportContents:
    return report._contents


def range_scalars(rows: Sequence[Row], values: RowValues) -> Mapping[str, float]:
    """The underflow and overflow fractions of the rows that have a histogram."""
    scalars = {}
    for bins, number in zip(values.vectors[f.HISTOGRAM], values.vector_rows, strict=True):
        for stat, value in statistics.range_fractions(bins, values.scalars.at(number)).items():
            scalars[tag_of(rows[number], stat)] = value
    return scalars
