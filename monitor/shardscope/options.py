"""The options of ``watch``, checked."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardscope.alerts import rules
from shardscope.core import kinds as kinds_
from shardscope.core import statistics
from shardscope.core.patterns import Globs, list_of_strings, module_of, require_match, split_kind
from shardscope.core.placement import Placement, PlacementHint, Source
from shardscope.core.report import Report
from shardscope.core.settings import CHANGEABLE, OTHERS, Schedule, Settings
from shardscope.sinks import notify, trainer_runs

_LAYER_NUMBER = re.compile(r"(^|[.*\[])[0-9]")
_SHORTEST_TIMEOUT = 0.1
_LONGEST_TIMEOUT = 20 * 24 * 3600  # torch's stores count milliseconds in 32 bits.
MAX_STEP = 2**53
"""The highest step number, which floating-point columns and the tab's JavaScript still hold."""


@dataclass(frozen=True)
class Options:
    """See :func:`shardscope.watch` for what each means."""

    logdir: str | None
    every: int | dict[str, int]
    store_every: int
    start_step: int
    get_step: Callable[[], int] | None
    include: Globs | None
    exclude: Globs
    kinds: tuple[str, ...]
    implied_kinds: tuple[str, ...]
    """The kinds that are logged although the user has not named them."""
    known_kinds: Collection[str]
    """The kinds that are built in or that an extension adds."""
    stats: tuple[str, ...]
    charts: Globs | None
    histograms: Globs
    placements: tuple[tuple[str | None, Globs, Placement], ...]
    """Each entry's kind, if it names one, its glob and its placement, the most specific first."""
    grad_scale: Any
    grad_reduction: str | None
    per_replica: bool
    keep_inputs: bool
    alerts: rules.Settings
    on_report: Callable[[Report], object] | None
    log_to: tuple[str, ...]
    notify: str | None = dataclasses.field(repr=False)
    timeout: float
    revision: int = 0
    first_step: int = 0
    """These two are as in :class:`Settings`."""

    @functools.cached_property
    def settings(self) -> Settings:
        """The options that can change while the job runs."""
        return Settings(
            self.every if isinstance(self.every, dict) else {OTHERS: self.every},
            tuple(self.asked_for_kinds),
            None if self.include is None else self.include.patterns,
            self.exclude.patterns,
            self.histograms.patterns,
            self.revision,
            self.first_step,
        )

    def with_changes(self, changes: Mapping[str, Any]) -> Options:
        """The next revision of the options. Raises ``ValueError`` for a bad change."""
        for option in changes:
            if option not in CHANGEABLE:
                raise ValueError(
                    f"{option}= cannot be changed in a running job; choose from"
                    f" {', '.join(CHANGEABLE)}, or close() the monitor and call watch() again with"
                    " start_step="
                )
        given = {**self.settings.as_options(), "every": self.every, **changes}
        if "every" not in changes and isinstance(self.every, dict):
            gone = set(self.kinds).difference(*_parse_kinds(given["kinds"]))
            given["every"] = {kind: self.every[kind] for kind in self.every if kind not in gone}
        return dataclasses.replace(self, revision=self.revision + 1, **_parse_settings(given))

    @functools.cached_property
    def state_kinds(self) -> tuple[str, ...]:
        """The kinds that are keys of optimizer state."""
        return tuple(kind for kind in self.kinds if kind not in self.known_kinds)

    @property
    def moments(self) -> bool:
        return any(statistics.STATISTICS[name].moments for name in self.stats)

    @property
    def asked_for_kinds(self) -> list[str]:
        """The kinds that the user has named, or else the default ones."""
        return [kind for kind in self.kinds if kind not in self.implied_kinds]

    def has_any_kind(self, kinds: Iterable[str]) -> bool:
        return any(kind in self.kinds for kind in kinds)

    def schedule(self, every: int | Mapping[str, int]) -> Schedule:
        return Schedule.of(every, self.kinds, self.implied_kinds)

    def interval(self, multiple: int) -> int:
        """The distance between steps that are sure to be measured and are multiples of a number."""
        periods = frozenset[int]().union(*self.schedule(self.every).periods.values())
        return min(math.lcm(period, multiple) for period in periods)

    @property
    def built_in_rules(self) -> list[str]:
        return rules.built_in(self.alerts)

    @property
    def evidence(self) -> frozenset[str]:
        """The names of the evidence that the alert rules need."""
        return rules.evidence_for(self.alerts)

    @property
    def has_numbered_patterns(self) -> bool:
        """Whether what is measured depends on the layers' numbers."""
        globs = [self.include, self.exclude, self.histograms]
        globs += [glob for _, glob, _ in self.placements]
        patterns = [pattern for glob in globs if glob for pattern in glob.patterns]
        return any(_LAYER_NUMBER.search(pattern) for pattern in patterns)

    def watches(self, name: str) -> bool:
        return self.settings.watches(name)

    def hooks_module(self, name: str) -> bool:
        """Whether a module is watched, or one of its outputs."""
        included = self._included_modules
        return (included is None or name in included) and name not in self.exclude

    @functools.cached_property
    def _included_modules(self) -> Globs | None:
        return None if self.include is None else self.include.modules()

    def hint(self, kind: str, name: str) -> PlacementHint | None:
        """What ``placements=`` says of a row. A glob without a kind speaks of the tensor itself."""
        for only_kind, glob, placement in self.placements:
            if only_kind is None and kind in kinds_.DERIVED:
                continue
            if only_kind in (kind, None) and name in glob:
                hint = PlacementHint(placement, Source.USER)
                return hint if only_kind else hint.inherited_by(kind)
        return None

    def shared(self) -> dict[str, object]:
        """What all ranks must agree on, as the user would write it."""
        return {
            "every": self.every,
            "start_step": self.start_step,
            "get_step": None if self.get_step is None else "a function",
            "include": self.include and sorted(self.include.patterns),
            "exclude": sorted(self.exclude.patterns),
            "kinds": sorted(self.kinds),
            "stats": sorted(self.stats),
            "histograms": sorted(self.histograms.patterns),
            "placements": {
                (f"{kind}:" if kind else "") + glob.patterns[0]: placement.value
                for kind, glob, placement in self.placements
            },
            "grad_reduction": self.grad_reduction,
            "per_replica": self.per_replica,
            "keep_inputs": self.keep_inputs,
            "alerts": self.built_in_rules,
        }

    def check_patterns(self, names: Collection[str]) -> None:
        """Raise unless every pattern matches one of the names of all ranks together."""
        globs = [(option, getattr(self, option)) for option in ("include", "exclude", "charts")]
        globs += [("placements", glob) for _, glob, _ in self.placements]
        for option, glob in globs:
            for pattern in glob.patterns if glob else ():
                require_match(option, pattern, names)
        watched = list(filter(self.hooks_module, names))
        if not watched:
            raise ValueError(
                f"exclude={list(self.exclude.patterns)} leaves nothing to watch; narrow it"
            )
        for pattern in self.histograms.patterns:
            require_match("histograms", module_of(split_kind(pattern, self.kinds)[1]), watched)

    def has_histogram(self, kind: str, name: str) -> bool:
        if kind in (*kinds_.ROUTING, kinds_.EXPERT_OUTPUT) or kind not in self.kinds:
            return False
        for pattern in self.histograms.patterns:
            only, glob = split_kind(pattern, self.kinds)
            if only in (kind, None) and name in Globs([glob]):
                return True
        return False


def parse(given: Mapping[str, Any], known_kinds: Collection[str], *, logs: bool) -> Options:
    """Check the arguments of ``watch``, and raise ``ValueError`` for the first bad one.

    Kinds beyond ``known_kinds`` are keys of optimizer state. ``logs`` is true on the logging rank.
    """
    settings = _parse_settings(given)
    stats = _strings("stats", given["stats"], may_be_empty=True)
    statistics.require_known("stats", stats)
    logdir, on_report = (given["logdir"], given["on_report"]) if logs else (None, None)
    if not (logdir is None or (isinstance(logdir, (str, os.PathLike)) and os.fspath(logdir))):
        raise ValueError(f"logdir={logdir!r} is not a path; pass a folder such as 'runs/gpt'")
    if on_report is not None and not callable(on_report):
        raise ValueError(f"on_report={on_report!r} is not callable; pass a function of the report")
    if given["get_step"] is not None and not callable(given["get_step"]):
        raise ValueError(
            f"get_step={given['get_step']!r} is not callable; pass a function that returns the"
            " number of the step that is ending, such as lambda: trainer.step"
        )
    if given["grad_reduction"] not in (None, "mean", "sum"):
        raise ValueError(f"grad_reduction={given['grad_reduction']!r} must be 'mean' or 'sum'")
    scale = given["grad_scale"]
    if not (scale is None or callable(scale) or hasattr(scale, "unscale_") or is_positive(scale)):
        raise ValueError(
            f"grad_scale={scale!r} must be a positive number, a callable or a GradScaler"
        )
    if not is_timeout(given["timeout"]):
        raise ValueError(
            f"timeout={given['timeout']!r} must be a positive number of seconds, from"
            f" {_SHORTEST_TIMEOUT:g} to {_LONGEST_TIMEOUT:,} (20 days)"
        )
    flag("strict", given["strict"])
    start_step = whole_number("start_step", given["start_step"], 0)
    return Options(
        logdir=None if logdir is None else os.fspath(logdir),
        store_every=whole_number("store_every", given["store_every"], 1),
        start_step=start_step,
        first_step=start_step + 1,
        get_step=given["get_step"],
        known_kinds=known_kinds,
        stats=stats,
        charts=None if given["charts"] is None else _globs("charts", given["charts"]),
        placements=_placements(given["placements"], {*settings["kinds"], *kinds_.BUILT_IN}),
        grad_scale=scale,
        grad_reduction=given["grad_reduction"],
        per_replica=flag("per_replica", given["per_replica"]),
        keep_inputs=flag("keep_inputs", given["keep_inputs"]),
        alerts=rules.parse(given["alerts"]),
        on_report=on_report,
        log_to=_loggers(given["log_to"], must_be_installed=logs),
        notify=notify.parse_url(given["notify"]),
        timeout=float(given["timeout"]),
        **settings,
    )


def _parse_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options that can change while the job runs, and return their fields."""
    named_kinds, implied_kinds = _parse_kinds(given["kinds"])
    kinds = (*named_kinds, *implied_kinds)
    include = given["include"]
    return {
        "every": _parse_every(given["every"], kinds),
        "kinds": kinds,
        "implied_kinds": implied_kinds,
        "include": None if include is None else Globs(_strings("include", include)),
        "exclude": _globs("exclude", given["exclude"]),
        "histograms": _globs("histograms", given["histograms"]),
    }


def _parse_kinds(value: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The kinds that the user has named, and those that these imply."""
    named = _strings("kinds", value)
    return named, Settings(kinds=named).implied_kinds


def without_prefixes(options: Options, prefixes: Sequence[str]) -> Options:
    """Strip wrappers from the patterns, which may spell one out, as in ``module.layers.*``."""

    def stripped(globs: Globs) -> Globs:
        patterns = []
        for pattern in globs.patterns:
            kind, glob = split_kind(pattern, options.kinds)
            for prefix in prefixes:
                glob = glob.removeprefix(prefix)
            patterns.append(glob if kind is None else f"{kind}:{glob}")
        return Globs(patterns)

    placements = [(kind, stripped(glob), given) for kind, glob, given in options.placements]
    return dataclasses.replace(
        options,
        include=options.include and stripped(options.include),
        exclude=stripped(options.exclude),
        charts=options.charts and stripped(options.charts),
        histograms=stripped(options.histograms),
        placements=tuple(placements),
    )


def _parse_every(value: Any, kinds: Collection[str]) -> int | dict[str, int]:
    if not isinstance(value, Mapping):
        return whole_number("every", value, 1)
    known = [*kinds, kinds_.SCALAR, OTHERS]
    for kind in value:
        if kind not in known:
            raise ValueError(
                f"every={dict(value)!r} names {kind!r}, which is not among the kinds that are"
                f" watched; add it to kinds=, or choose from {', '.join(map(repr, known))}"
            )
    return {kind: whole_number(f"every[{kind!r}]", value[kind], 1) for kind in sorted(value)}


def whole_number(option: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{option}={value!r} must be a whole number, {least} or more")
    if int(value) > MAX_STEP:
        raise ValueError(f"{option}={value!r} is out of range; it must be at most 2**53")
    return int(value)


def flag(option: str, value: Any) -> bool:
    """Read a boolean option. A string is refused, since ``"false"`` would count as true."""
    if isinstance(value, (str, bytes)):
        raise ValueError(f"{option}={value!r} is a string; pass True or False")
    return bool(value)


def is_timeout(value: Any) -> bool:
    return is_positive(value) and _SHORTEST_TIMEOUT <= value <= _LONGEST_TIMEOUT


def is_positive(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and 0 < value < math.inf


def parse_placement(option: str, value: object) -> Placement:
    try:
        return Placement(value)
    except ValueError:
        raise ValueError(
            f"{option}={value!r} must be 'sharded', 'replicated' or 'partial'"
        ) from None


def _strings(option: str, value: Any, *, may_be_empty: bool = False) -> tuple[str, ...]:
    items = list_of_strings(option, value)
    if not (items or may_be_empty):
        raise ValueError(f"{option}={value!r} leaves nothing to watch; name at least one")
    return tuple(dict.fromkeys(items))


def _loggers(value: Any, *, must_be_installed: bool) -> tuple[str, ...]:
    names = () if value is None else _strings("log_to", value, may_be_empty=True)
    loggers = tuple(name for name in names if name != "tensorboard")  # That is always written.
    for name in loggers:
        if name not in trainer_runs.LOGGERS:
            raise ValueError(f"log_to={value!r} must be 'wandb', 'mlflow' or a list of them")
        if must_be_installed and not trainer_runs.is_installed(name):
            raise ValueError(f"log_to={name!r} needs that package; run `pip install {name}`")
    return loggers


def _globs(option: str, value: Any) -> Globs:
    return Globs(() if value is None else _strings(option, value, may_be_empty=True))


def _placements(
    value: Any, kinds: Collection[str]
) -> tuple[tuple[str | None, Globs, Placement], ...]:
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"placements={value!r} must be a dict such as {{'*.qkv': 'sharded'}}")
    entries = []
    for pattern, placement in value.items():
        kind, glob = split_kind(pattern, kinds)
        entries.append(
            (kind, Globs([glob]), parse_placement(f"placements[{pattern!r}]", placement))
        )
    return tuple(sorted(entries, key=_generality))


def _generality(entry: tuple[str | None, Globs, Placement]) -> tuple[bool, int]:
    """The key that sorts placements: the more a glob spells out, the more specific it is."""
    kind, glob, _ = entry
    return kind is None, -len(glob.patterns[0].replace("*", ""))
