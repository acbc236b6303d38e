"""Find the steps that belong together, although ranks count their steps on their own.

Each rank presents its oldest waiting step, and a header of fixed size is reduced. A rank whose
step proves to be older than another's drops it, and presents the next.

Usually the counts decide. But a rank that has abandoned an iteration, or sat one out, is in doubt:
it may have redone a microbatch, or have left out a step that the others took. Evidence tells:

- Replicas take part in the same collectives, so at one iteration their data-parallel group has
  started the same number of them.
- Replicas that communicate in some other way have the same gradients at one iteration.
- Ranks that hold parts of one model cannot redo a pass alone. Among them, it was a step.
"""

from __future__ import annotations

import enum
import zlib
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.steps import Calibration, LocalStep, Progress
from shardscope.exchange.channel import Channel
from shardscope.exchange.network import Network
from shardscope_hooks import fields as f

_MAX_OVERTAKES = 8
"""How often replicas may overtake each other without meeting, before the evidence is distrusted."""


class Pair(NamedTuple):
    """A step that all ranks have been found to be at."""

    number: int
    is_due: bool
    """Whether the step is one to log, and was not measured only in case it would be."""
    has_new_rows: bool
    has_warnings: bool
    """Whether some rank has warnings that the logging rank has not heard of."""
    lagging_rank: int | None
    """A rank that has left out a step since the previous pair."""
    is_mixed: bool
    """Whether the lagging rank kept the gradients of the step it left out, so this covers both."""
    has_guessed_passes: bool
    """Whether some rank needs its replicas to confirm which of its passes count."""
    has_reduction_samples: bool
    trained_microbatches: int
    """The most microbatches that count on any rank that has gradients."""
    has_request: bool
    """Whether any rank has a request for new settings to pass on."""
    has_unequal_settings: bool


class News(NamedTuple):
    """What a rank has to tell the others, beyond its step."""

    has_new_rows: bool
    has_warnings: bool
    has_request: bool


class _Header(NamedTuple):
    """What a rank says of the step that it presents. Flags are 0 or 1."""

    step: int
    """The rank's count of steps, with all corrections so far."""
    number: int
    """The step's number: that count, or what ``get_step`` said."""
    abandoned: int
    """The iterations abandoned since the previous pair."""
    iteration: int
    """The count of iterations: ``step + abandoned``."""
    collectives: int
    communicated: int
    gradients: int
    """A fingerprint, or 0 if the step needs none."""
    is_in_doubt: int
    is_unseen: int
    """Whether the rank may have missed an abandoned iteration."""
    is_due: int
    has_new_rows: int
    has_warnings: int
    has_guessed_passes: int
    has_reduction_samples: int
    trained_microbatches: int
    has_request: int
    settings: int
    """The fingerprint of the step's settings."""
    # What its data-parallel group has concluded:
    is_apart: int = 0
    agreed_step: int = 0
    agreed_iteration: int = 0


class _Range(NamedTuple):
    """Each item's lowest and highest value among some ranks."""

    low: _Header
    high: _Header


class _Trust(enum.Enum):
    """Whether a kind of evidence has been the same on all replicas at the steps paired so far."""

    UNTESTED = enum.auto()
    HAS_AGREED = enum.auto()
    HAS_DIFFERED = enum.auto()


class Pairing:
    """One rank's side of the pairing, with what it has learnt from earlier steps."""

    def __init__(self, network: Network, calibration: Calibration) -> None:
        self._network = network
        self.calibration = calibration
        self._collectives = _Trust.UNTESTED
        """The trust in counts of collectives. gloo counts sends and receives, which may differ."""
        self._gradients = _Trust.UNTESTED
        """The trust in fingerprints of gradients. Under local SGD, they differ."""
        self._collectives_at_start = 0
        self._highest_step = 0
        self._overtakes = 0

    def pair(self, step: LocalStep, news: News) -> Pair | None:
        """Wait until all ranks are at this step. None if some rank has gone past it."""
        since = step.progress.since(self.calibration.progress)
        header = self._header(step, since, news)
        while True:
            self._network.rounds += 1
            group = _reduce(self._network.data, _Range(header, header))
            is_apart, is_behind = self._compare_replicas(header, group)
            # Of replicas that are together, those that have left out no step have the right count.
            concluded = {
                "is_apart": is_apart,
                "agreed_step": group.high.step,
                "agreed_iteration": group.high.step + group.low.abandoned,
            }
            concluded_group = _Range(
                group.low._replace(**concluded), group.high._replace(**concluded)
            )
            run = _reduce(self._network.model, concluded_group)
            if is_behind:
                return None
            if run.high.is_apart:
                continue

            # Abandoned iterations are compared only if every rank would have noticed them.
            bounds = (run.low, concluded_group.high, run.high)
            if run.high.is_unseen:
                earliest, position, latest = (bound.agreed_step for bound in bounds)
            else:
                earliest, position, latest = (bound.agreed_iteration for bound in bounds)
            if position < latest:
                return None
            if earliest == latest:
                self._test_evidence(step, group)
                return self._settle(step, since, run)

    def _header(self, step: LocalStep, since: Progress, news: News) -> _Header:
        count = step.progress.step + self.calibration.offset
        number, abandoned = count, since.abandoned
        if step.given_number is not None:
            number, abandoned = step.given_number, 0
        needs_fingerprint = self._network.data.size > 1 and not step.communicated
        return _Header(
            step=count,
            number=number,
            abandoned=abandoned,
            iteration=count + abandoned,
            collectives=step.progress.collectives - self._collectives_at_start,
            communicated=step.communicated,
            gradients=_fingerprint_gradients(step) if needs_fingerprint else 0,
            is_in_doubt=since.most_steps_missed > 0,
            is_unseen=since.unseen > 0,
            is_due=step.plan.logged.is_due(number),
            has_new_rows=news.has_new_rows,
            has_warnings=news.has_warnings,
            has_guessed_passes=step.passes.is_guessed,
            has_reduction_samples=step.reduction is not None,
            trained_microbatches=step.passes.microbatches if step.passes.holds_gradients else 0,
            has_request=news.has_request,
            settings=step.plan.settings.fingerprint,
        )

    def _compare_replicas(self, header: _Header, group: _Range) -> tuple[bool, bool]:
        """Whether the group's ranks are at different iterations, and this one at an earlier one."""
        low, high = group
        by_counts = (low.step != high.step, header.step < high.step)
        if self._overtakes > _MAX_OVERTAKES:
            return by_counts
        if self._believes_collectives(group):
            result = (low.collectives != high.collectives, header.collectives < high.collectives)
        elif not self._believes_gradients(group):
            return by_counts
        elif low.gradients == high.gradients:
            result = (False, False)
        elif low.iteration != high.iteration:
            result = (True, header.iteration < high.iteration)
        else:
            result = by_counts
        if high.step > self._highest_step:
            self._highest_step = high.step
            self._overtakes += 1
        return result

    def _believes_collectives(self, group: _Range) -> bool:
        """Whether collectives overrule the counts: only if a rank may be behind, aware or not."""
        if not group.low.communicated or self._collectives is _Trust.HAS_DIFFERED:
            return False
        may_be_unaware = group.high.is_unseen and self._collectives is _Trust.HAS_AGREED
        return bool(group.high.is_in_doubt or may_be_unaware)

    def _believes_gradients(self, group: _Range) -> bool:
        are_known = group.low.gradients and self._gradients is not _Trust.HAS_DIFFERED
        return bool(are_known and group.high.abandoned)

    def _test_evidence(self, step: LocalStep, group: _Range) -> None:
        """Update the trust in each evidence, which should agree at a step that all ranks took."""
        low, high = group
        self._overtakes = 0
        if low.gradients:
            has_agreed = low.gradients == high.gradients
            self._gradients = _Trust.HAS_AGREED if has_agreed else _Trust.HAS_DIFFERED
        if low.communicated and low.collectives == high.collectives:
            self._collectives = _Trust.HAS_AGREED
        elif low.communicated:
            self._collectives = _Trust.HAS_DIFFERED
            self._collectives_at_start = step.progress.collectives  # They may agree from here on.

    def _settle(self, step: LocalStep, since: Progress, run: _Range) -> Pair:
        missed = run.high.step - (step.progress.step + self.calibration.offset)
        self.calibration = Calibration(step.progress, run.high.step - step.progress.step)

        lagging_rank, is_mixed = None, False
        if run.low.step != run.high.step:
            rank_if_lagging = self._network.view.rank if missed else -1
            kept_gradients = missed > since.abandoned + since.shadowed and since.longer > 0
            lag = np.array([rank_if_lagging, kept_gradients])
            lagging_rank, is_mixed = self._network.maximum(lag).tolist()
        return Pair(
            run.high.number,
            bool(run.high.is_due),
            bool(run.high.has_new_rows),
            bool(run.high.has_warnings),
            lagging_rank,
            bool(is_mixed),
            bool(run.high.has_guessed_passes),
            bool(run.high.has_reduction_samples),
            run.high.trained_microbatches,
            bool(run.high.has_request),
            run.low.settings != run.high.settings,
        )


def _reduce(channel: Channel, local: _Range) -> _Range:
    """The range over all members, from one MAX of the highs and the negated lows."""
    negated_low, high = channel.maximum(np.array(local, np.int64) * [[-1], [1]])
    return _Range(_Header(*(-negated_low).tolist()), _Header(*high.tolist()))


def _fingerprint_gradients(step: LocalStep) -> int:
    """A hash of the weight gradients' extremes, which are exact in any kernel. 0 without any."""
    table = step.values.scalars
    gradients = table.at(step.rows_of([kinds.WEIGHT_GRAD]) & table.has_elements())
    extremes = np.sort(np.concatenate([gradients[f.MAX], gradients[f.NEGMIN]]) + 0.0)
    return 1 + zlib.crc32(extremes.tobytes()) if len(extremes) else 0
