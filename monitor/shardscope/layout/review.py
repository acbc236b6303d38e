"""The logging rank's one decision on the layout, once every rank's first step has arrived."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardscope.core.grid import RankGrid
from shardscope.core.layout import Doubt, RankEvidence, RunLayout
from shardscope.core.stages import ChunkNames
from shardscope.layout import holdings
from shardscope.layout.advice import spell_choices, spell_group
from shardscope.layout.claims import contradiction
from shardscope.layout.finder import Found, LayoutFinder, Undecided
from shardscope.layout.names import ModelNames, ProposedNames
from shardscope.layout.pipeline import Pipeline, Stages, follow_tensors

_BUILT_WHOLE = (
    "the stages have built layers that only others run, so watch() has numbered them wrongly; leave"
    " group out, or put nn.Identity in place of the other stages' layers"
)


class Verdict(NamedTuple):
    layout: RunLayout
    stages: Stages
    chunks: Mapping[int, ChunkNames]
    """By stage. It is empty if the assumed layout stands."""


@dataclass(frozen=True)
class LayoutReview:
    """What ``watch`` knew."""

    assumed: Found
    known_axes: Collection[str]
    """Those that a framework has shown."""
    is_claimed: bool
    """If so, the assumed layout is checked. If not, it was only a way for the ranks to meet."""
    has_parallel_layers: bool
    assumes_mean: bool
    """Whether nobody has said how the replicas' gradients are reduced."""
    has_numbered_patterns: bool
    """Whether an option picks layers by number, which needs their global names from the start."""
    proposed: ProposedNames
    watched_modules: Callable[[ModelNames], Mapping[str, bool]]

    def decide(self, ranks: Mapping[int, RankEvidence]) -> Verdict:
        weigh = self._check_claim if self.is_claimed else self._find_layout
        verdict = weigh(ranks, follow_tensors(ranks))
        is_split_by_hand = "tp" not in self.known_axes
        layout = dataclasses.replace(
            verdict.layout,
            starts_equal=is_split_by_hand and _starts_equal(verdict.layout.grid, ranks),
            is_found=not self.is_claimed,
            adds_gradients=self.assumes_mean and _adds_gradients(verdict.layout.grid, ranks),
        )
        return verdict._replace(layout=layout)

    def _find_layout(self, ranks: Mapping[int, RankEvidence], pipeline: Pipeline | None) -> Verdict:
        try:
            found = self._find(ranks, pipeline, self.known_axes)
            names = self._names(found.stages, ranks)
        except (Undecided, ValueError) as error:
            advice = spell_choices(len(ranks))
            return self._unchanged(Doubt(f"the layout is not known: {error}; {advice}"))
        if "pp" in self.known_axes:  # The ranks have their global names, and keep them.
            chunks = {stage: ChunkNames(stage, {}, ()) for stage in names.chunks}
            return Verdict(RunLayout(found.grid, self.watched_modules(names)), found.stages, chunks)
        layout = RunLayout(found.grid, self.watched_modules(names), self._doubt(found, names))
        return Verdict(layout, found.stages, names.chunks)

    def _names(self, stages: Stages, ranks: Mapping[int, RankEvidence]) -> ModelNames:
        used: dict[int, set[str]] = {}
        for rank, evidence in ranks.items():
            for stage, chunk in zip(stages[rank], evidence.chunks, strict=True):
                used.setdefault(stage, set()).update(chunk.used_layers)
        return ModelNames(self.proposed, stages, renumbers=True, used_layers=used)

    def _find(
        self,
        ranks: Mapping[int, RankEvidence],
        pipeline: Pipeline | None,
        known_axes: Collection[str],
    ) -> Found:
        found = LayoutFinder(
            ranks, pipeline, self.assumed, known_axes, self.has_parallel_layers
        ).find()
        finding = contradiction(found, ranks, pipeline, trusts_replicas="dp" in known_axes)
        if finding is not None:
            raise Undecided(finding)
        return found

    def _check_claim(self, ranks: Mapping[int, RankEvidence], pipeline: Pipeline | None) -> Verdict:
        finding = contradiction(
            self.assumed, ranks, pipeline, trusts_replicas="dp" in self.known_axes
        )
        if finding is None:
            stages = self.assumed.stages
            were_renumbered = ModelNames(self.proposed, stages, renumbers=True).are_renumbered
            is_wrong = were_renumbered and not self._names(stages, ranks).are_renumbered
            return self._unchanged(Doubt(_BUILT_WHOLE) if is_wrong else None)
        try:
            advice = f"leave group out, or pass {spell_group(self._find(ranks, pipeline, ()).grid)}"
        except Undecided:
            advice = spell_choices(len(ranks))
        return self._unchanged(Doubt(f"the run is not {self.assumed.grid}: {finding}; {advice}"))

    def _doubt(self, found: Found, names: ModelNames) -> Doubt | None:
        group = spell_group(found.grid)
        if not found.is_ordered:
            reason = (
                "the order of the pipeline's stages is not known, since no stage's input was"
                f" another one's output; if it is that of the ranks, pass {group}"
            )
            return Doubt(reason, None if names.are_renumbered else names.on_several_stages())
        if names.are_renumbered and found.grid.pp == 1:
            return Doubt(
                f"several models of the list have {names.clashes()[0]!r}; pass separate models in a"
                f" torch.nn.ModuleDict, or for stages pass {group}"
            )
        if names.are_renumbered and self.has_numbered_patterns:
            return Doubt(
                "a pattern picks layers by number, but the stages number their own from the start,"
                f" and their order was not known in watch(); pass {group}"
            )
        return None

    def _unchanged(self, doubt: Doubt | None) -> Verdict:
        renumbers = self.is_claimed or "pp" in self.known_axes
        names = ModelNames(self.proposed, self.assumed.stages, renumbers=renumbers)
        layout = RunLayout(self.assumed.grid, self.watched_modules(names), doubt)
        return Verdict(layout, self.assumed.stages, {})


def _starts_equal(grid: RankGrid, ranks: Mapping[int, RankEvidence]) -> bool:
    """Whether tensor-parallel ranks communicate, though none holds other weights than its peers."""
    communicates = False
    for model_index, (rank, *_) in enumerate(grid.grid):
        first = grid.grid[model_index - model_index % grid.tp][0]
        ours, theirs = ranks[first], ranks[rank]
        if ours.weights.keys() != theirs.weights.keys() or holdings.unequal_weights(ours, theirs):
            return False
        if rank != first and ours.weights:
            communicates |= holdings.communicates_with(ours, rank)
    return communicates


def _adds_gradients(grid: RankGrid, ranks: Mapping[int, RankEvidence]) -> bool:
    """Whether the gradients that the optimizer got are the sums of the replicas' own."""
    replicas = [ranks[rank] for rank in grid.grid[0]]
    findings = []
    for key, weight in replicas[0].weights.items():
        terms = [own.own_gradients[key] for own in replicas if key in own.own_gradients]
        if weight.gradient is not None and weight.gradient.norm and len(terms) == len(replicas) > 1:
            total = weight.gradient.projection
            findings.append(abs(sum(terms) - total) < abs(total) / 100)
    return 2 * sum(findings) > len(findings)
