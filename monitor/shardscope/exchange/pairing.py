"""Find the steps that belong together, although ranks count their steps on their own.

Each rank presents its oldest waiting step, and a header of fixed size is reduced. A rank whose
step proves to be older than another's drops it, and presents the next. Two kinds of evidence
correct a rank whose count has fallen behind:

- Replicas take part in the same collectives, so at one iteration their data-parallel group has
  started the same number of them. That tells a microbatch that was redone from a step that was
  left out, and it follows DDP's ``join()``.
- Ranks that hold parts of one model cannot run a pass alone. So there, and between replicas that
  do not communicate, an iteration that one rank has abandoned is a step that it has left out.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from shardscope.core.steps import Calibration, LocalStep, Progress
from shardscope.exchange.channel import Channel
from shardscope.exchange.network import Network

_MAX_OVERTAKES = 8
"""If ranks overtake each other so often without meeting, their collectives are no common clock."""


class Pair(NamedTuple):
    """All ranks are at the same step."""

    number: int
    is_due: bool
    """False for a step that was measured only in case it would be the one to log."""
    has_new_rows: bool
    lagging_rank: int | None
    """A rank that has left out a step since the previous pair."""
    is_mixed: bool
    """That rank kept the gradients of the step that it left out, so this step covers both."""


class _Span(NamedTuple):
    """The lowest and the highest value among some ranks."""

    low: int
    high: int

    @classmethod
    def of(cls, value: int) -> _Span:
        return cls(value, value)

    @property
    def is_unanimous(self) -> bool:
        return self.low == self.high


class _Clock(enum.Enum):
    """Whether the ranks of a group agree on their collectives. Sends and receives may not."""

    UNTESTED = enum.auto()
    RELIABLE = enum.auto()
    UNRELIABLE = enum.auto()


class _Standing(NamedTuple):
    """Where this rank's data-parallel group is."""

    counts: _Span
    iterations: _Span
    """The count plus the abandoned iterations."""
    own_count: int
    own_iteration: int
    is_apart: bool = False
    """Its collectives show that its ranks are not at the same iteration."""
    is_behind: bool = False
    """And this rank is at an earlier one than another."""


class Pairing:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.calibration = Calibration()
        self._clock = _Clock.UNTESTED
        self._clock_origin = 0
        self._highest_collectives = 0
        self._overtakes = 0
        self._redone = 0

    def pair(self, step: LocalStep, has_new_rows: bool) -> Pair | None:
        """Wait until all ranks are at this step. None if some rank has gone past it."""
        self._redone += step.repeated_a_pass
        since = step.progress.since(self.calibration.progress)
        header = self._header(step, since, has_new_rows)
        while True:
            self._network.rounds += 1
            group = _reduce(self._network.data, **{k: _Span.of(v) for k, v in header.items()})
            standing = self._standing(header, group)
            run = _reduce(
                self._network.model,
                count=standing.counts,
                iteration=standing.iterations,
                is_apart=_Span.of(standing.is_apart),
                **{name: group[name] for name in ("own_count", "number", "unseen", "due", "news")},
            )
            if standing.is_behind:
                return None
            if run["is_apart"].high:
                continue
            if run["unseen"].high:  # Some rank's abandoned iterations would be missing.
                own, everyone = standing.own_count, run["count"]
            else:
                own, everyone = standing.own_iteration, run["iteration"]
            if own < everyone.high:
                return None
            if everyone.is_unanimous:
                self._test_clock(step, group)
                return self._settle(step, since, run)

    def _header(self, step: LocalStep, since: Progress, has_new_rows: bool) -> dict[str, int]:
        count = step.progress.step + self.calibration.offset
        number = count if step.given_number is None else step.given_number
        abandoned = since.abandoned if step.given_number is None else 0
        iteration = count + abandoned
        if self._network.model.size == 1:  # Only a whole model can redo a pass alone.
            iteration -= min(self._redone, abandoned)
        return {
            "own_count": count,
            "number": number,
            "iteration": iteration,
            "abandoned": abandoned,
            "collectives": step.progress.collectives - self._clock_origin,
            "communicated": step.communicated,
            "in_doubt": since.most_steps_missed > 0,
            "unseen": since.unseen,
            "due": number % step.every == 0,
            "news": has_new_rows,
        }

    def _standing(self, header: dict[str, int], group: dict[str, _Span]) -> _Standing:
        count, iteration = header["own_count"], header["iteration"]
        by_counting = _Standing(group["own_count"], group["iteration"], count, iteration)
        if not self._trusts_clock(group):
            return by_counting

        collectives = group["collectives"]
        if collectives.is_unanimous:
            count = group["own_count"].high
            iteration = count + group["abandoned"].low
            return _Standing(_Span.of(count), _Span.of(iteration), count, iteration)

        self._overtakes += collectives.high > self._highest_collectives
        self._highest_collectives = collectives.high
        if self._overtakes > _MAX_OVERTAKES:
            self._clock = _Clock.UNRELIABLE
            return by_counting
        is_behind = header["collectives"] < collectives.high
        return by_counting._replace(is_apart=True, is_behind=is_behind)

    def _trusts_clock(self, group: dict[str, _Span]) -> bool:
        """Counters can differ for other reasons, so they overrule the ranks' own counts only if a
        rank has reason to think that it is behind, or could not have noticed.
        """
        if not group["communicated"].low or self._clock is _Clock.UNRELIABLE:
            return False
        may_be_behind_unawares = group["unseen"].high and self._clock is _Clock.RELIABLE
        return bool(group["in_doubt"].high or may_be_behind_unawares)

    def _test_clock(self, step: LocalStep, group: dict[str, _Span]) -> None:
        """At a step that all ranks took together, a reliable clock is the same on all of them."""
        self._overtakes = self._highest_collectives = 0
        if not group["communicated"].low:
            return
        if group["collectives"].is_unanimous:
            self._clock = _Clock.RELIABLE
        else:
            self._clock = _Clock.UNRELIABLE
            self._clock_origin = step.progress.collectives  # It may yet agree from here on.

    def _settle(self, step: LocalStep, since: Progress, run: dict[str, _Span]) -> Pair:
        count = run["own_count"].high
        missed = count - (step.progress.step + self.calibration.offset)
        self.calibration = Calibration(step.progress, count - step.progress.step)
        self._redone = 0

        lagging_rank, is_mixed = None, False
        if not run["own_count"].is_unanimous:
            own_rank = self._network.view.rank if missed else -1
            is_unexplained = missed > since.abandoned + since.shadowed and since.longer > 0
            own = np.array([own_rank, is_unexplained])
            lagging_rank, is_mixed = self._network.maximum(own).tolist()
        is_due, has_new_rows = bool(run["due"].high), bool(run["news"].high)
        return Pair(run["number"].high, is_due, has_new_rows, lagging_rank, bool(is_mixed))


def _reduce(channel: Channel, **spans: _Span) -> dict[str, _Span]:
    """Each span over all members, from one MAX of the highs and the negated lows."""
    header = np.array([(-span.low, span.high) for span in spans.values()], np.int64)
    reduced = channel.maximum(header).tolist()
    return {name: _Span(-low, high) for name, (low, high) in zip(spans, reduced, strict=True)}
