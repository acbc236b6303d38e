"""The logging rank's one decision on the layout, once every rank's first step has arrived."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkNames, Doubt, Expected, RankEvidence, RunLayout, Stages
from shardscope.core.messages import name_ranks
from shardscope.layout import holdings
from shardscope.layout.finder import (
    CandidateLayout,
    LayoutFinder,
    Pipeline,
    Undecided,
    follow_tensors,
)
from shardscope.layout.names import ModelNames, ProposedNames

_USUAL_ORDER = ("tp", "dp", "pp")
_BUILT_WHOLE = (
    "the stages have built layers that only others run, so watch() has numbered them wrongly; leave"
    " group out, or put nn.Identity in place of the other stages' layers"
)


class ReviewResult(NamedTuple):
    """The layout that the run goes on with."""

    layout: RunLayout
    stages: Stages
    chunks: Mapping[int, ChunkNames]
    """Where each stage lies in the whole model. It is empty if the assumed layout stands."""


@dataclass(frozen=True)
class LayoutReview:
    """What ``watch`` knew of the layout, which :meth:`decide` holds against the evidence."""

    assumed: CandidateLayout
    known_axes: Collection[str]
    """The axes that a framework has shown."""
    is_claimed: bool
    """Whether the assumed layout is a claim to check. If not, it only let the ranks connect."""
    has_parallel_layers: bool
    has_numbered_patterns: bool
    """Whether an option picks layers by number, which needs their global names from the start."""
    proposed: ProposedNames

    def decide(self, ranks: Mapping[int, RankEvidence]) -> ReviewResult:
        weigh = self._check_claim if self.is_claimed else self._find_layout
        result = weigh(ranks, follow_tensors(ranks))
        is_split_by_hand = "tp" not in self.known_axes
        layout = dataclasses.replace(
            result.layout,
            starts_equal=is_split_by_hand and _starts_equal(result.layout.grid, ranks),
            is_found=not self.is_claimed,
        )
        return result._replace(layout=layout)

    def _find_layout(
        self, ranks: Mapping[int, RankEvidence], pipeline: Pipeline | None
    ) -> ReviewResult:
        try:
            found = self._find(ranks, pipeline, self.known_axes)
            names = self._names(found.stages, ranks)
        except (Undecided, ValueError) as error:
            advice = _spell_choices(len(ranks))
            return self._unchanged(Doubt(f"the layout is not known: {error}; {advice}"))
        if "pp" in self.known_axes:  # The ranks have their global names, and keep them.
            chunks = {stage: ChunkNames(stage) for stage in names.chunks}
            return ReviewResult(
                RunLayout(found.grid, expected_modules(names)), found.stages, chunks
            )
        layout = RunLayout(found.grid, expected_modules(names), self._doubt(found, names))
        return ReviewResult(layout, found.stages, names.chunks)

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
    ) -> CandidateLayout:
        finder = LayoutFinder(ranks, pipeline, self.assumed, known_axes, self.has_parallel_layers)
        found = finder.find()
        finding = _contradiction(found, ranks, pipeline, trusts_replicas="dp" in known_axes)
        if finding is not None:
            raise Undecided(finding)
        return found

    def _check_claim(
        self, ranks: Mapping[int, RankEvidence], pipeline: Pipeline | None
    ) -> ReviewResult:
        finding = _contradiction(
            self.assumed, ranks, pipeline, trusts_replicas="dp" in self.known_axes
        )
        if finding is None:
            stages = self.assumed.stages
            were_renumbered = ModelNames(self.proposed, stages, renumbers=True).are_renumbered
            is_wrong = were_renumbered and not self._names(stages, ranks).are_renumbered
            return self._unchanged(Doubt(_BUILT_WHOLE) if is_wrong else None)
        try:
            found = self._find(ranks, pipeline, known_axes=())
            advice = f"leave group out, or pass {_spell_group(found.grid)}"
        except Undecided:
            advice = _spell_choices(len(ranks))
        return self._unchanged(Doubt(f"the run is not {self.assumed.grid}: {finding}; {advice}"))

    def _doubt(self, found: CandidateLayout, names: ModelNames) -> Doubt | None:
        group = _spell_group(found.grid)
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

    def _unchanged(self, doubt: Doubt | None) -> ReviewResult:
        renumbers = self.is_claimed or "pp" in self.known_axes
        names = ModelNames(self.proposed, self.assumed.stages, renumbers=renumbers)
        layout = RunLayout(self.assumed.grid, expected_modules(names), doubt)
        return ReviewResult(layout, self.assumed.stages, {})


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


# Evidence against a layout.


def _contradiction(
    claimed: CandidateLayout,
    ranks: Mapping[int, RankEvidence],
    pipeline: Pipeline | None,
    *,
    trusts_replicas: bool,
) -> str | None:
    """The first finding against a layout. A framework's replicas may hold different experts."""
    findings = [*_against_stages(claimed, pipeline), *_against_model_axes(claimed, ranks, pipeline)]
    if not trusts_replicas:
        findings += _against_replicas(claimed, ranks)
    return findings[0] if findings else None


def _against_stages(claimed: CandidateLayout, pipeline: Pipeline | None) -> Iterator[str]:
    if pipeline is not None and pipeline.stages != claimed.stages:
        rank, sender = next(iter(pipeline.senders.items()))
        yield f"rank {rank} takes the output of rank {sender}, as a later pipeline stage does"


def _against_replicas(claimed: CandidateLayout, ranks: Mapping[int, RankEvidence]) -> Iterator[str]:
    for first, *others in claimed.grid.grid:
        ours = ranks[first]
        for other in others:
            theirs = ranks[other]
            taken = f"{name_ranks([first, other])} are taken for data-parallel replicas"
            unequal = holdings.unequal_weights(ours, theirs)
            if unequal:
                yield f"{taken}, but hold different values of {holdings.name_of(unequal[0])}"
                return
            if ours.weights and theirs.weights and ours.weights.keys().isdisjoint(theirs.weights):
                yield f"{taken}, but have no weight in common"
                return
            if holdings.train_apart(ours, theirs):
                yield f"{taken}, but train no weight in common"
                return


def _against_model_axes(
    claimed: CandidateLayout, ranks: Mapping[int, RankEvidence], pipeline: Pipeline | None
) -> Iterator[str]:
    grid = claimed.grid
    first, *others = (group[0] for group in grid.grid)
    ours = ranks[first]
    for model_index, other in enumerate(others, start=1):
        theirs, pair = ranks[other], name_ranks([first, other])
        if ours.weights.keys() != theirs.weights.keys():
            continue
        has_one_batch = holdings.have_equal_inputs(ours, theirs)
        is_equal = holdings.have_equal_weights(ours, theirs)
        if holdings.communicates_with(ours, other):
            is_stage = model_index >= grid.tp and pipeline is None
            if is_stage and has_one_batch and ours.chunks[0].inputs and not is_equal:
                yield f"{pair} are taken for pipeline stages, but split the same layers"
                return
        elif is_equal and has_one_batch is False and holdings.have_equal_gradients(ours, theirs):
            yield f"{pair} hold the same weights and train on different batches, as replicas do"
            return


# Advice on the group= to pass.


def _spell_group(grid: RankGrid) -> str:
    """The ``group=`` argument that describes a grid with no context parallelism."""
    degrees = {axis: getattr(grid, axis) for axis in _USUAL_ORDER if getattr(grid, axis) > 1}
    arguments = [f"{axis}_degree={degree}" for axis, degree in degrees.items()]
    for order in itertools.permutations(degrees):
        if _is_in_order(grid, [(axis, degrees[axis]) for axis in order]):
            if order != tuple(degrees):
                arguments.append(f'order="{"-".join(order)}"')
            return f"group=shardscope.ProcessGroup({', '.join(arguments)})"

    first = grid.locate(grid.logging_rank)
    stages = [grid.grid[index * grid.tp][0] for index in range(grid.pp)]
    along = {"tp": first.tp_ranks, "dp": first.data_ranks, "pp": stages}
    groups = ", ".join(f"{axis}={axis}_group" for axis in degrees)
    listing = ", ".join(f"{axis}_group has ranks {list(along[axis])}" for axis in degrees)
    return f"group=shardscope.ProcessGroup.from_groups({groups}), where on one rank {listing}"


def _spell_choices(ranks: int) -> str:
    """The ``group=`` arguments to choose from, when the evidence fits no layout."""
    return (
        f"pass group=shardscope.ProcessGroup(tp_degree={ranks}) if the ranks split the weights, or"
        f" group=shardscope.ProcessGroup(pp_degree={ranks}) if they are pipeline stages. Replicas"
        " need the same weights, and experts their global names"
    )


def _is_in_order(grid: RankGrid, axes: list[tuple[str, int]]) -> bool:
    """Whether the axes, of which the first varies fastest, give the grid's data-parallel groups."""
    groups: dict[tuple[int, int], set[int]] = {}
    for position, rank in enumerate(sorted(itertools.chain(*grid.grid))):
        place = dict.fromkeys(_USUAL_ORDER, 0)
        for axis, degree in axes:
            position, place[axis] = divmod(position, degree)
        groups.setdefault((place["pp"], place["tp"]), set()).add(rank)
    return all(set(grid.grid[pp * grid.tp + tp]) == ranks for (pp, tp), ranks in groups.items())


def expected_modules(names: ModelNames) -> dict[str, Expected]:
    """Say of each module that can be called whether a step is expected to call it."""
    modules = {}
    for name in names.whole.callable:
        modules[name] = Expected.ALWAYS if name in names.whole.heads else Expected.IF_TRAINED
        if name in names.whole.never_called:
            modules[name] = Expected.NEVER
    return modules
