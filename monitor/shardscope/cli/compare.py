"""Find the first tensor that differs between two runs, whatever their layouts."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from shardscope.analysis import comparison_text
from shardscope.analysis.compare import Comparison, Filters, Pair
from shardscope.cli import terminal
from shardscope.cli.terminal import say
from shardscope.core.messages import count_of
from shardscope.core.patterns import Globs, require_match
from shardscope.storage.reader import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's logdir")
    parser.add_argument("b", metavar="B", nargs="?", help="another run's logdir (default: A)")
    parser.add_argument(
        "--attempt",
        type=int,
        action="append",
        default=[],
        metavar="N",
        help="the first is A's, and a second B's (default: the one that wrote last)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="relative to a tensor's scale (default: what rounding can do)",
    )
    terminal.add_filter_options(parser, "repeatable (default: all)")
    parser.add_argument(
        "--exclude", action="append", default=[], help="a glob of names to pass over; repeatable"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    if options.tolerance is not None and not 0 <= options.tolerance < math.inf:
        raise ValueError(f"--tolerance {options.tolerance} must be 0 or more, such as 1e-3")
    if len(options.attempt) > 2:
        raise ValueError("--attempt can be given twice: first for A, and then for B")
    if options.b is None and not options.attempt:
        raise ValueError("pass a second run, or --attempt N to compare two attempts of this one")
    attempts: list[int | None] = [*options.attempt, None, None]
    with (
        terminal.open_run(options.a, attempts[0]) as a,
        terminal.open_run(options.b or options.a, attempts[1]) as b,
    ):
        if options.b is None and a.attempt == b.attempt:
            raise ValueError(
                f"that would compare attempt {a.attempt} with itself; pass two of those that"
                " `shardscope report` lists, each with --attempt"
            )
        pair = Pair(a, b, options.tolerance, _filters(options, a, b))
        if not pair.is_chosen.any():
            raise ValueError("--kind, --name and --exclude leave no row that both runs have")
        if not len(pair.positions):
            spans = " and ".join(store.describe_steps() for store in (a, b))
            raise ValueError(
                f"--steps {options.steps} has no step of both runs; they cover {spans}"
            )
        with terminal.progress("comparing") as update:
            result = pair.compare(progress=update)
        pair.require_values(result)
        doubts = comparison_text.doubts(pair, result)
        with terminal.unless_closed(sys.stdout):  # The exit status is the answer, read or not.
            if options.json:
                print(json.dumps(_as_json(pair, result, doubts), indent=2))
            else:
                _print(pair, result, doubts)
    if result.different:
        return 1
    return 2 if doubts else 0


def _filters(options: argparse.Namespace, a: Store, b: Store) -> Filters:
    rows = [*a.rows, *b.rows]
    known = list(dict.fromkeys(row.kind for row in rows))
    for kind in options.kind:
        if kind not in known:
            raise ValueError(f"neither run has the kind {kind!r}; they have {', '.join(known)}")
    names = dict.fromkeys(row.name for row in rows)
    for option, patterns in (("--name", options.name), ("--exclude", options.exclude)):
        for pattern in patterns:
            if pattern not in names:
                require_match(option, pattern, names)
    steps = terminal.span_of_steps(options.steps) or slice(0, None)
    chosen = Globs(options.name) if options.name else None
    return Filters(options.kind, chosen, Globs(options.exclude), steps)


def _print(pair: Pair, result: Comparison, doubts: Sequence[str]) -> None:
    say("A  " + terminal.describe(pair.a))
    say("B  " + terminal.describe(pair.b))
    say()
    say(comparison_text.verdict(pair, result, doubts))
    if result.first_few:
        say()
        lines = [
            (str(d.step), d.kind, d.name, d.stat, f"{d.a:.6g}", f"{d.b:.6g}", f"{d.error:.1e}")
            for d in result.first_few
        ]
        terminal.table([("step", "kind", "name", "stat", "A", "B", "error"), *lines])
        say()
        say(
            f"Of {comparison_text.scope(pair)}, {result.different:,} of {result.compared:,} tensors"
            f" differ, in {count_of(result.steps_different, 'step')}."
        )
    say(
        f"The largest error is {result.largest_error:.1e} of a tensor's scale;"
        f" the tolerance starts at {pair.tolerance:.1e}."
    )
    for line in comparison_text.only_in_one(pair) + comparison_text.not_compared(pair, result):
        say(line)
    if doubts and result.different:
        say(f"Also, {'; '.join(doubts)}.")
    elif doubts and not pair.has_losses:
        say("To compare only the steps before that, pass --steps.")


def _as_json(pair: Pair, result: Comparison, doubts: Sequence[str]) -> dict[str, Any]:
    differences = [
        {key: _number(value) for key, value in difference._asdict().items()}
        for difference in result.first_few
    ]
    only = {}
    for label, store in (("only_in_a", pair.a), ("only_in_b", pair.b)):
        rows, steps = pair.only_in(store)
        only[label] = {"rows": [{"kind": r.kind, "name": r.name} for r in rows], "steps": steps}
    return {
        "first": differences[0] if differences else None,
        "next": differences[1:],
        "tolerance": pair.tolerance,
        "largest_error": _number(result.largest_error),
        "compared": result.compared,
        "different": result.different,
        "unpaired": result.unpaired,
        "doubts": doubts,
        "damage": list(pair.a.damage.findings | pair.b.damage.findings),
        **only,
    }


def _number(value: object) -> object:
    """JSON has no NaN or infinity, so those become strings."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
