"""The steps at which each kind is measured."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from shardscope.core import kinds

OTHERS = "*"


@dataclass(frozen=True)
class Schedule:
    periods: Mapping[str, frozenset[int]]
    """Each kind's periods. It is due at the multiples of any of them."""

    @classmethod
    def of(
        cls, every: int | Mapping[str, int], logged: Collection[str], implied: Collection[str] = ()
    ) -> Schedule:
        """The schedule of a checked ``every=``. The ``implied`` kinds are logged unasked.

        Unless they are given an interval, implied kinds and scalars go with any other kind. So they
        cause no step to be measured. A router's bias goes with its experts' load.
        """
        given = every if isinstance(every, Mapping) else {OTHERS: every}
        periods: dict[str, frozenset[int]] = {}
        for kind in logged:
            if kind in given or OTHERS in given or kind not in implied:
                periods[kind] = frozenset([given.get(kind, given.get(OTHERS, 1))])
        with_any: frozenset[int] = frozenset().union(*periods.values())
        for kind in implied:
            periods.setdefault(kind, with_any)
        if kinds.ROUTER_BIAS in implied and kinds.ROUTER_BIAS not in given:
            periods[kinds.ROUTER_BIAS] = periods[kinds.EXPERT_LOAD]
        periods[kinds.SCALAR] = with_any
        if kinds.SCALAR in given:
            periods[kinds.SCALAR] = frozenset([given[kinds.SCALAR]])
        return cls(periods)

    def with_evidence(self, needed_for: Mapping[str, Iterable[str]]) -> Schedule:
        """The schedule in which some kinds are also measured whenever others are."""
        periods = dict(self.periods)
        for kind, kind_periods in self.periods.items():
            for needed in needed_for.get(kind, ()):
                periods[needed] = periods.get(needed, frozenset()) | kind_periods
        return Schedule(periods)

    def kinds_at(self, number: int, or_up_to: int = 0) -> frozenset[str]:
        """The kinds that are due at a step, or at one of so many steps after it."""
        due = []
        for kind, periods in self.periods.items():
            if any(-number % period <= or_up_to for period in periods):
                due.append(kind)
        return frozenset(due)

    def is_due(self, number: int, or_up_to: int = 0) -> bool:
        return bool(self.kinds_at(number, or_up_to))

    @property
    def is_uniform(self) -> bool:
        """Whether all kinds are measured at the same steps."""
        return len(set(self.periods.values())) == 1
