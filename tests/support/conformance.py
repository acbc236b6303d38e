"""Hold a third-party stack to the one-process reference, and to its line in the manual's table."""

import fnmatch
import importlib.metadata
import pathlib
import re

import shardscope
from support.attention import assert_same_loads, assert_same_members
from support.jobs import draw_text
from support.reference import assert_matches, read_scalars, without_trainer_logs

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "internals" / "stacks.md"
LONG_RUN = 300
UNCLIPPED = "model/weight_grad.unclipped_norm"


def documented():
    """``{(package, version, case): the globs of the rows that are left out}``"""
    lines = {}
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if len(cells) == 4 and re.fullmatch(r"[0-9.]+", cells[1]):
            lines[tuple(cells[:3])] = re.findall(r"`(\S+:\S+)`", cells[3])
    return lines


def long_text(microbatches, rows, length):
    """Tokens as ``[step, microbatch, sequence, position]``."""
    tokens = draw_text(0, LONG_RUN * microbatches * rows, length - 1)
    return tokens.view(LONG_RUN, microbatches, rows, length)


def assert_long_run_is_quiet(logdir):
    run = shardscope.load(logdir, stats=[])
    assert len(run.steps) == LONG_RUN and not run.alerts, "\n".join(map(str, run.alerts))


def assert_conforms(package, case, logdir, expected, outcomes, *, unclipped=None, **tolerances):
    """No row is wrong, no alert is raised, and only the documented rows are absent, with a reason.

    ``expected`` is a reference's ``steps``. ``unclipped`` has the norm before clipping, by step.
    """
    line = (package, importlib.metadata.version(package), case)
    globs = documented().get(line)

    def is_left_out(kind, name):
        return any(fnmatch.fnmatchcase(f"{kind}:{name}", glob) for glob in globs or ())

    logged = without_trainer_logs(read_scalars(logdir))
    norms = {
        step: scalars.pop(UNCLIPPED) for step, scalars in logged.items() if UNCLIPPED in scalars
    }
    assert_matches(logged, expected, without=is_left_out, **tolerances)
    assert_same_loads(logdir, expected)
    assert_same_members(logdir, expected, is_left_out, tolerances.get("tolerance", 1e-4))
    assert norms.keys() == (unclipped or {}).keys()
    for step, norm in norms.items():
        assert abs(norm / unclipped[step] - 1) < tolerances.get("tolerance", 1e-4)

    run = shardscope.load(logdir)
    assert run.alerts == ()
    absent = {key for tensors in expected.values() for key in tensors if is_left_out(*key)}
    for glob in globs or ():
        assert fnmatch.filter([":".join(key) for key in absent], glob), f"{glob} matches no row"
    reasons = {(row.kind, row.name): getattr(row, "reason", "") for row in run.rows}
    warnings = [text for outcome in outcomes for text in outcome.warnings]
    for key in absent:
        assert reasons.get(key), f"{key} is absent with no reason"
        assert any(reasons[key] in text for text in warnings), f"no warning of {key}"
    assert all("left out" in text for text in warnings) and (absent or not warnings), warnings
    assert globs is not None, f"{PAGE.name} has no line for {line}"
