"""What is measured, and at which steps: the options that can change while a job runs.

They are plain data, which is sent between ranks and stored.
"""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardscope.core import kinds as kinds_
from shardscope.core.patterns import Globs

CHANGEABLE = ("every", "kinds", "include", "exclude", "histograms")
OTHERS = "*"
"""The key of ``every=`` for all kinds that it does not name."""


class Request(NamedTuple):
    """A change that reaches one rank, from a shell or another thread, and is meant for all."""

    name: str
    changes: Mapping[str, Any]
    """New values of options, as plain data that ``Monitor.configure`` would take."""
    add_kinds: tuple[str, ...] = ()
    drop_kinds: tuple[str, ...] = ()

    def changes_to(self, settings: Settings) -> dict[str, Any]:
        """The arguments of ``configure`` that do what is asked, given the current settings."""
        changes = dict(self.changes)
        if self.add_kinds or self.drop_kinds:
            current = list(settings.kinds)
            if kinds_.EXPERT_LOAD in settings.implied_kinds:  # The new kinds may not imply it.
                current.append(kinds_.EXPERT_LOAD)
            for kind in self.drop_kinds:
                if kind not in current:
                    raise ValueError(f"{kind!r} is not among the kinds, {', '.join(current)}")
            kept = [kind for kind in current if kind not in self.drop_kinds]
            changes["kinds"] = [*kept, *self.add_kinds]
        return changes


@dataclass(frozen=True)
class Settings:
    """What is measured, and how often. See :func:`shardscope.watch` for what each option means."""

    every: Mapping[str, int] = field(default_factory=lambda: {OTHERS: 1})
    kinds: tuple[str, ...] = kinds_.DEFAULT
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    histograms: tuple[str, ...] = ()
    revision: int = 0
    """How many changes have led to these settings. Where ranks differ, the highest wins."""
    first_step: int = 0
    """The step from which the settings hold."""

    @functools.cached_property
    def implied_kinds(self) -> tuple[str, ...]:
        """The kinds that are logged although the user has not named them."""
        has_experts = kinds_.EXPERT_LOAD in self.kinds or kinds_.EXPERT_OUTPUT in self.kinds
        if has_experts or set(self.kinds) == set(kinds_.DEFAULT):
            return tuple(kind for kind in kinds_.ROUTING if kind not in self.kinds)
        return ()

    @functools.cached_property
    def selection(self) -> tuple[object, ...]:
        """A value that changes whenever other modules or weights are watched."""
        return self.include and sorted(self.include), sorted(self.exclude)

    @property
    def watches_everything(self) -> bool:
        return self.include is None and not self.exclude

    def watches(self, name: str) -> bool:
        include, exclude = self._globs
        return (include is None or name in include) and name not in exclude

    def as_options(self) -> dict[str, Any]:
        """The settings as the arguments of ``watch`` that would give them."""
        return {
            "every": self.every[OTHERS] if set(self.every) == {OTHERS} else dict(self.every),
            "kinds": list(self.kinds),
            "include": None if self.include is None else list(self.include),
            "exclude": list(self.exclude) or None,
            "histograms": list(self.histograms) or None,
        }

    def describe_change(self, before: Settings) -> str:
        """Say what differs from earlier settings, as in ``every=1 (was 10); adds update``."""
        old, new = before.as_options(), self.as_options()
        parts = []
        for option in CHANGEABLE:
            if option != "kinds" and old[option] != new[option]:
                parts.append(f"{option}={new[option]} (was {old[option]})")
        for verb, these, those in (("adds", self, before), ("drops", before, self)):
            others = (*those.kinds, *those.implied_kinds)
            if kinds := [kind for kind in these.kinds if kind not in others]:
                parts.append(f"{verb} {', '.join(kinds)}")
        return "; ".join(parts)

    @functools.cached_property
    def fingerprint(self) -> int:
        """A number by which ranks see whether they have the same settings."""
        every = sorted(self.every.items())
        return self.fingerprint_with(every, sorted(self.kinds), self.revision)

    def fingerprint_with(self, *more: object) -> int:
        """A hash of which tensors are watched and binned, and of some further values."""
        return zlib.crc32(json.dumps([self.selection, sorted(self.histograms), more]).encode())

    @functools.cached_property
    def _globs(self) -> tuple[Globs | None, Globs]:
        return None if self.include is None else Globs(self.include), Globs(self.exclude)


@dataclass(frozen=True)
class Schedule:
    """The steps at which each kind is measured."""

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
        if kinds_.ROUTER_BIAS in implied and kinds_.ROUTER_BIAS not in given:
            periods[kinds_.ROUTER_BIAS] = periods[kinds_.EXPERT_LOAD]
        periods[kinds_.SCALAR] = with_any
        if kinds_.SCALAR in given:
            periods[kinds_.SCALAR] = frozenset([given[kinds_.SCALAR]])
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
