"""Numbers that a trainer logs after a step has ended, such as a reward or an evaluation's loss.

They come too late for that step's table, and at steps that may have none. So they have records of
their own, each for several steps.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from shardscope.core.table import Floats, Ints
from shardscope.storage import events, limits
from shardscope.storage import format as stored


class TrainerLog(NamedTuple):
    step: int
    wall_time: float
    values: Mapping[str, float]


def payload(step: int, logs: Sequence[TrainerLog]) -> bytes:
    content = [(log.step, log.values) for log in logs]
    return stored.payload(stored.TRAINER_LOGS, step, json.dumps(content).encode())


def charts(log: TrainerLog) -> bytes:
    """The event that shows a log among TensorBoard's scalars."""
    template = events.ScalarTemplate([f"model/{name}" for name in log.values])
    values = np.array(list(log.values.values()), np.float64)
    filled = template.fill(values, np.ones(len(values), bool))
    return events.summary(log.wall_time, log.step, filled)


def parse(body: memoryview) -> list[TrainerLog]:
    logs = []
    for step, values in limits.parsed_json(bytes(body)):
        stored.require_all([step], int)
        numbers = {name: float(value) for name, value in values.items()}
        logs.append(TrainerLog(int(np.int64(step)), 0.0, numbers))
    return logs


def as_series(logs: Iterable[TrainerLog]) -> dict[str, tuple[Ints, Floats]]:
    """Each name's steps and values. Of two values at one step, the later counts."""
    by_name: dict[str, dict[int, float]] = {}
    for log in logs:
        for name, value in log.values.items():
            by_name.setdefault(name, {})[log.step] = value
    series = {}
    for name, by_step in by_name.items():
        steps = sorted(by_step)
        series[name] = np.array(steps, np.int64), np.array([by_step[step] for step in steps])
    return series


class _Arriving(Protocol):
    """A number on its way from a device."""

    def is_ready(self) -> bool: ...

    def item(self) -> float: ...


class PendingLog(NamedTuple):
    """What a trainer has logged, as the training thread hands it over."""

    step: int
    wall_time: float
    values: Mapping[str, float | _Arriving]

    def is_ready(self) -> bool:
        return all(isinstance(value, float) or value.is_ready() for value in self.values.values())

    def result(self, without: Collection[str]) -> TrainerLog:
        numbers = {}
        for name, value in self.values.items():
            if name not in without:
                numbers[name] = value if isinstance(value, float) else value.item()
        return TrainerLog(self.step, self.wall_time, numbers)


TrainerLogs = collections.deque[PendingLog]
