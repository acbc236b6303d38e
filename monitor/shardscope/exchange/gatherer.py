"""The thread that communicates: it pairs each step with the other ranks', and gathers it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shardscope.core.layout import ChunkNames, RunLayout
from shardscope.core.members import Members
from shardscope.core.messages import Messages, count_of
from shardscope.core.report import Alert
from shardscope.core.steps import (
    Calibration,
    Feedback,
    FinalPlace,
    GatheredStep,
    LocalStep,
    PendingStep,
)
from shardscope.core.table import Floats, RowValues
from shardscope.core.waiting import Backoff, wait_until
from shardscope.exchange import algorithms, sums, survey
from shardscope.exchange.alert_feed import AlertFeed
from shardscope.exchange.algorithms import GroupTables
from shardscope.exchange.audit import Audit
from shardscope.exchange.channel import ExchangeError
from shardscope.exchange.network import Abandoned, Network, Notice, WarningRelay
from shardscope.exchange.pairing import News, Pair, Pairing
from shardscope.exchange.pieces import review_pieces
from shardscope.exchange.requests import RuleRequests, RuleService
from shardscope.exchange.rows import GroupRows, RunRowsBuilder
from shardscope.exchange.settings import SettingsAgreement
from shardscope.layout.relocation import Relocation
from shardscope.layout.review import LayoutReview
from shardscope.runtime.worker import Worker

_MAX_RULE_WAIT = 30.0
"""The most seconds that all ranks are kept waiting in case a rule wants their rows."""
_DEVICE_BACKOFF = Backoff(shortest=0.001, longest=0.001)


class Receiver(Protocol):
    """The stage that takes gathered steps on the logging rank. None of its methods blocks."""

    def offer(self, step: GatheredStep, requests: RuleRequests) -> bool:
        """Hand over a step. Returns whether there was room for it."""

    def take_alerts(self) -> list[Alert]:
        """The alerts that the rules have raised since the last call."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class AssumedLayout:
    """What a rank has learnt in ``watch``."""

    stages: Sequence[int]
    """The stage of each of the rank's chunks."""
    is_final: bool
    """Whether the layout is certain. If not, the ranks compare evidence at their first step."""
    run: RunLayout | None
    review: LayoutReview | None
    """The check of that evidence. Like ``run``, it is None except on the logging rank."""


class Gatherer:
    """One rank's part in every collective of the monitor. :meth:`_gather` is the path of a step."""

    def __init__(
        self,
        network: Network,
        assumed: AssumedLayout,
        receiver: Receiver | None,
        messages: Messages,
        *,
        per_replica: bool,
        serves_rules: bool,
        timeout: float,
    ) -> None:
        self.network = network
        self._assumed = assumed
        self._layout = assumed.run
        self._feedback = Feedback()
        self._relocation: Relocation | None = None
        self._receiver = receiver
        self._messages = messages
        self._per_replica = per_replica
        self._serves_rules = serves_rules
        self._rule_wait = min(timeout / 4, _MAX_RULE_WAIT)
        self._pairing = Pairing(network, Calibration())
        self._audit = Audit(network)
        self._group_rows = GroupRows(network)
        self._warnings = WarningRelay(network, messages)
        self.settings = SettingsAgreement(network, messages)
        self._run_rows = RunRowsBuilder(network.view.grid)
        self._overdue: RuleRequests | None = None
        """The requests of a step that the rules did not finish in time."""
        self._number = -1
        """The number of the step that is being gathered."""
        self._last_offered = -1
        self._unpaired = 0
        """How many steps have found no partner since the last that did."""
        self._dropped = 0
        self._has_stopped = False
        self._stranded: list[PendingStep] = []
        """The steps that were waiting when the gatherer stopped."""
        self.worker: Worker[PendingStep] = Worker("the gatherer", self._handle, self._finish)
        self.alerts = AlertFeed(self.worker, 2 * self._rule_wait, messages)

    def offer(self, step: PendingStep, count: int, nbytes: int, is_due: bool) -> None:
        """Queue a finished step. The training thread calls this, and it never blocks."""
        if is_due:
            self._last_offered = count
        self.worker.offer(step, nbytes, is_awaited=is_due)

    def latest_feedback(self) -> Feedback:
        """What this rank's training thread has to know. Any thread may ask."""
        return self._feedback

    def ungathered(self) -> list[PendingStep]:
        """The steps that this rank has finished and others may not have. Any thread may ask."""
        return self._stranded or self.worker.items()

    def close(self) -> None:
        """Take no more steps. The thread ends when it has gathered those that it has."""
        self.worker.close()

    def abandon(self) -> None:
        """Stop waiting for the other ranks."""
        self.worker.abandon()
        self.network.abandon()

    def _handle(self, pending: PendingStep) -> None:
        def is_on_host() -> bool:
            if pending.is_ready():
                return True
            self.network.keep_waiting(0.0)
            return False

        try:
            wait_until(is_on_host, math.inf, _DEVICE_BACKOFF)
            self._gather(pending)
            pending.is_gathered = True
            self._warn_of_drops(is_final=False)
        except Abandoned:
            self._stop(Notice(f"rank {self.network.view.rank} is exiting"))
            self._messages.warn(
                f"gave up waiting for the other ranks to finish step {self._number}"
            )
        except ExchangeError as error:
            self._lose_peer(error)
        except Exception as error:
            self._stop(Notice(f"the monitor failed on rank {self.network.view.rank}: {error!r}"))
            self._messages.fault("the exchange failed, and logging has stopped", error)

    def _gather(self, pending: PendingStep) -> None:
        step = pending.result()
        if step.float64_rows:
            rows = self._feedback.float64_rows | step.float64_rows
            self._feedback = self._feedback._replace(float64_rows=rows)
        calibration = self._pairing.calibration
        if step.given_number is not None:
            self._number = step.given_number
        elif step.plan.logged.is_due(*calibration.possible_numbers(step.progress)):
            self._number = step.progress.step + calibration.offset
        else:
            return  # The step was measured only because its number was in doubt.

        # Wait until all ranks are at this step.
        has_new_rows = self._group_rows.has_news(step.rows)
        news = News(has_new_rows, self._warnings.has_news(), self.settings.has_request())
        pair = self._pairing.pair(step, news)
        self._feedback = self._feedback._replace(calibration=self._pairing.calibration)
        if pair is None:
            self._unpaired += step.plan.logged.is_due(self._number)
            return
        self._number = pair.number
        self._account_for_gap(pair)
        if pair.has_warnings:
            self._warnings.send()
        is_alike = self.settings.review(step, pair, self._pairing.calibration.offset)
        self._feedback = self._feedback._replace(settings_changes=self.settings.changes)
        if pair.is_mixed or not (pair.is_due and is_alike):
            return

        # Bring the rows to their final place and names, and agree on the new ones.
        step = step.as_step(pair.number)
        if self._feedback.place is None and not self._assumed.is_final:
            self._settle_layout(step)
        if self._relocation is not None:
            step = self._relocation.apply(step)
        if pair.has_new_rows:
            specs = self._group_rows.agree(step.rows)
            if specs is not None:
                self._run_rows.add(specs)

        # Settle what no rank can know alone.
        in_pieces, sizes = self._group_rows.rows_with_pieces()
        are_sums = len(sizes) > 0 and review_pieces(self.network.data, step, in_pieces, sizes)
        step = self._audit.review(step, pair, are_sums)
        self._feedback = self._feedback._replace(adds_gradients=self._audit.adds_gradients)

        # Merge the replicas on the way to the logging rank.
        local = self._group_rows.arrange(step)
        replicas = self.network.view.grid.dp if self._per_replica else 0
        algorithm = algorithms.choose(self.network, local, replicas)
        gathered = algorithm(self.network, local, replicas)
        terms = self._gather_terms(step)
        service = RuleService(
            self.network, self._group_rows, self._relocation, self._messages, pending, step, local
        )
        if gathered is not None:
            members = [self._run_rows.align_members(tables) for tables in gathered]
            self._hand_over(step, service, self._align(gathered, terms), members)
        elif self._serves_rules:
            self.alerts.add(step.due_steps, service.serve_until_alerts())

    def _settle_layout(self, step: LocalStep) -> None:
        """Compare the ranks' evidence, and regroup if they are not where they were assumed."""
        network, result = self.network, None
        assert step.evidence is not None
        evidence = survey.gather_evidence(network, step.evidence)
        if evidence is not None:
            assert self._assumed.review is not None
            result = self._assumed.review.decide(evidence)
            self._layout = result.layout
        update = survey.share_result(network, result)
        grid = update.grid

        has_moved = grid != network.view.grid
        if has_moved:
            network.regroup(grid.locate(network.view.rank))
            self._pairing = Pairing(network, self._pairing.calibration)
            self._run_rows = RunRowsBuilder(grid)
        place = FinalPlace(network.view, {})
        chunks = update.chunks_at(network.view.model_index)
        is_renamed = chunks and (len(chunks) > 1 or grid.pp > 1)
        if has_moved or is_renamed:
            stages = self._assumed.stages
            chunks = chunks or [ChunkNames(stage) for stage in stages]
            place = place._replace(chunks=dict(zip(stages, chunks, strict=True)))
            self._relocation = Relocation(place)
        self._feedback = self._feedback._replace(place=place)

    def _gather_terms(self, step: LocalStep) -> Floats | None:
        rows = self._group_rows
        if not (rows.carried_length and self.network.leads_data_group):
            return None
        terms = {rows.number_of(row): term for row, term in step.terms.items()}
        return sums.gather_terms(self.network, rows.index, terms, rows.carried_length)

    def _align(self, gathered: list[GroupTables], terms: Floats | None) -> list[RowValues]:
        aligned = [self._run_rows.align(values) for values in gathered]
        if terms is None:
            return aligned
        totals = sums.add_up_terms(terms, self._run_rows.rows.index, self._run_rows.numbers)
        return [sums.put_sums(values, totals) for values in aligned]

    def _hand_over(
        self,
        step: LocalStep,
        service: RuleService,
        aligned: list[RowValues],
        members: list[Members],
    ) -> None:
        """Pass the step on, and fetch what rules ask for while the other ranks still have it."""
        assert self._receiver is not None and self._layout is not None
        shards, *replicas = aligned
        self._run_rows.follow_calls(shards.scalars)
        rows = self._run_rows.rows
        whole = GatheredStep(
            self._number,
            step.plan.logged.kinds_at(self._number),
            step.wall_time,
            step.skips_overflows,
            self._layout,
            rows,
            shards,
            replicas,
            members,
            self._audit.adds_gradients,
            step.due_steps,
            step.plan.settings,
        )
        requests = RuleRequests()
        is_taken = self._receiver.offer(whole, requests)
        self._dropped += not is_taken

        is_stalled = self._overdue is not None and not self._overdue.is_finished
        is_worth_waiting = self._serves_rules and is_taken and not is_stalled
        ask = functools.partial(service.ask, rows.index)
        requests.serve(ask, self._rule_wait if is_worth_waiting else 0.0)
        if is_worth_waiting:
            self._overdue = requests
        if self._serves_rules:
            alerts = self._receiver.take_alerts()
            service.end_with(alerts)
            self.alerts.add(step.due_steps, alerts)

    def _account_for_gap(self, pair: Pair) -> None:
        """Say why the steps before this one found no partner."""
        if pair.lagging_rank is None:
            self._dropped += self._unpaired
        else:
            self._messages.warn_for_run(
                f"rank {pair.lagging_rank} left out an optimizer step that other ranks took, before"
                f" step {pair.number}. Such steps are not logged, and later ones are",
                key="left out a step",
            )
        self._unpaired = 0

    def _lose_peer(self, error: ExchangeError) -> None:
        notice = self.network.find_notice()
        forgotten = self._stop(notice or Notice(str(error)))
        if notice is not None and self._last_number() <= notice.last_step:
            self._dropped += 1 + forgotten  # That rank finished them too, but had no room for them.
            return
        cause = str(error) if notice is None else notice.cause
        text = f"logging has stopped at step {self._number}: {cause}"
        if self._messages.strict:
            self._messages.fault(text, RuntimeError(text))
        else:
            self._messages.warn(text + "; training goes on")

    def _stop(self, notice: Notice) -> int:
        """Leave the exchange. Returns how many steps were still waiting."""
        self._has_stopped = True
        self._stranded = self.worker.items()
        self.network.post_notice(notice)
        return self.worker.abandon()

    def _last_number(self) -> int:
        return self._last_offered + self._pairing.calibration.offset

    def _finish(self) -> None:
        if not self._has_stopped:
            last = self._last_number()
            when = "before any step" if last < 0 else f"after step {last}"
            cause = f"rank {self.network.view.rank} closed its monitor {when}"
            self.network.post_notice(Notice(cause, self.network.rounds, last))
        self._dropped += self._unpaired
        self._warn_of_drops(is_final=True)
        self.network.close()
        if self._receiver is not None:
            self._receiver.close()

    def _warn_of_drops(self, is_final: bool) -> None:
        """Warn of dropped steps: once when dropping starts, and once with the total."""
        dropped = self._dropped + self.worker.dropped
        if dropped:
            self._messages.warn_for_run(
                f"dropped {count_of(dropped, 'step')} {'in all' if is_final else 'so far'}, on all"
                " ranks alike: a rank or a rule is slower than training, or ranks measure"
                " different steps; a higher every= gives them more time",
                key=("dropped", is_final),
            )
