"""The logging rank's one decision on the layout, once every rank's first step has arrived."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardscope.core.layout import Doubt, RankEvidence, RunLayout
from shardscope.core.stages import ChunkNames
from shardscope.layout.advice import spell_choices, spell_group
from shardscope.layout.claims import contradiction
from shardscope.layout.finder import Found, LayoutFinder, Undecided
from shardscope.layout.names import ModelNames, ProposedNames
from shardscope.layout.pipeline import Stages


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
    has_numbered_patterns: bool
    """Whether an option picks layers by number, which needs their global names from the start."""
    proposed: ProposedNames
    watched_modules: Callable[[ModelNames], Mapping[str, bool]]

    def decide(self, ranks: Mapping[int, RankEvidence]) -> Verdict:
        if self.is_claimed:
            return self._check_claim(ranks)
        try:
            found = self._find(ranks, self.known_axes)
            names = ModelNames(self.proposed, found.stages, renumbers=True)
        except (Undecided, ValueError) as error:
            advice = spell_choices(len(ranks))
            return self._unchanged(Doubt(f"the layout is not known: {error}; {advice}"))
        if "pp" in self.known_axes:  # The ranks have their global names, and keep them.
            chunks = {stage: ChunkNames(stage, {}, ()) for stage in names.chunks}
            return Verdict(RunLayout(found.grid, self.watched_modules(names)), found.stages, chunks)
        layout = RunLayout(found.grid, self.watched_modules(names), self._doubt(found, names))
        return Verdict(layout, found.stages, names.chunks)

    def _find(self, ranks: Mapping[int, RankEvidence], known_axes: Collection[str]) -> Found:
        found = LayoutFinder(ranks, self.assumed, known_axes, self.has_parallel_layers).find()
        finding = contradiction(found, ranks, trusts_replicas="dp" in known_axes)
        if finding is not None:
            raise Undecided(finding)
        return found

    def _check_claim(self, ranks: Mapping[int, RankEvidence]) -> Verdict:
        finding = contradiction(self.assumed, ranks, trusts_replicas="dp" in self.known_axes)
        if finding is None:
            return self._unchanged(None)
        try:
            advice = f"leave group out, or pass {spell_group(self._find(ranks, ()).grid)}"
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
