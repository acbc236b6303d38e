"""What ranks settle inside ``watch``: that they agree, who is where, and the layers' numbers.

Every rank makes a proposal, the logging rank decides, and every rank reads its answer.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardscope.adapters.frameworks import Frameworks
from shardscope.capture.names import ChunkNames
from shardscope.core.grid import RankGrid
from shardscope.core.messages import name_ranks
from shardscope.core.patterns import split_number
from shardscope.core.stages import Offsets, layer_offsets, renumber
from shardscope.exchange.rendezvous import Message
from shardscope.group import Place, ProcessGroup, build_grid, degrees_of, place_of
from shardscope.options import Options

Names = dict[str, None]
"""A set that keeps its order."""


@dataclass
class _Stage:
    """The names that any rank of one pipeline stage has."""

    modules: Names = field(default_factory=dict)
    callable: Names = field(default_factory=dict)
    never_called: Names = field(default_factory=dict)
    placeholders: Names = field(default_factory=dict)
    weights: Names = field(default_factory=dict)

    def add(self, names: Mapping[str, list[str]]) -> None:
        for key, own in names.items():
            getattr(self, key).update(dict.fromkeys(own))

    def renumbered(self, offsets: Offsets) -> _Stage:
        stage = _Stage()
        stage.add(
            {key: [renumber(name, offsets) for name in own] for key, own in vars(self).items()}
        )
        return stage


@dataclass(frozen=True)
class Decision:
    """What the logging rank has worked out."""

    answers: dict[int, Message]
    modules: dict[str, bool]
    """The global names of the watched modules that can be called, and whether each should be."""
    warnings: list[str]


def propose(options: Options, frameworks: Frameworks, group: ProcessGroup) -> Message:
    place, model = place_of(group), frameworks.model
    chunks = []
    for chunk in frameworks.chunks:
        interleaved = chunk.index * group.pp_degree + place.pp
        names = {
            "modules": [node.name for node in chunk.nodes],
            "callable": [node.name for node in chunk.nodes if node.is_callable],
            "never_called": [node.name for node in chunk.nodes if node in model.never_called],
            "placeholders": [n.name for n in chunk.nodes if isinstance(n.module, nn.Identity)],
            "weights": [weight.name for weight in chunk.weights],
        }
        chunks.append({"stage": model.stages.get(chunk, interleaved), "names": names})
    degrees = {f"{axis}_degree": degree for axis, degree in degrees_of(group).items()}
    return {"place": place, "bulk": {"shared": options.shared() | degrees, "chunks": chunks}}


def decide(
    proposals: Mapping[int, Message],
    options: Options,
    group: ProcessGroup,
    *,
    is_known_pipeline: bool,
    is_group_given: bool,
) -> Decision:
    """Raises ``ValueError`` unless the ranks' proposals fit together."""
    _require_agreement({rank: proposal["bulk"]["shared"] for rank, proposal in proposals.items()})
    grid = build_grid(group, {rank: Place(*own["place"]) for rank, own in proposals.items()})
    _require_pipeline(proposals, grid)
    local_stages = _stages(proposals)
    warnings = _warn_of_mismatched_replicas(proposals, grid)
    if grid.pp == 1 and not is_known_pipeline:
        warnings += _check_list_of_models(local_stages, is_group_given)

    offsets = layer_offsets(
        {number: stage.modules for number, stage in local_stages.items()},
        {number: stage.placeholders for number, stage in local_stages.items()},
    )
    stages = {number: stage.renumbered(offsets[number]) for number, stage in local_stages.items()}
    whole = _Stage()
    on_earlier_stages = {}
    working: set[str] = set()
    for number, stage in stages.items():
        whole.add({key: list(names) for key, names in vars(stage).items()})
        on_earlier_stages[number] = [name for name in stage.modules if name in working]
        working.update(stage.modules.keys() - stage.placeholders.keys())
    options.check_patterns(whole.modules | whole.weights)

    answers: dict[int, Message] = {}
    for rank, proposal in proposals.items():
        numbers = [chunk["stage"] for chunk in proposal["bulk"]["chunks"]]
        chunks = [[number, offsets[number], on_earlier_stages[number]] for number in numbers]
        answers[rank] = {"bulk": {"grid": grid.grid, "chunks": chunks}}
    watched = [name for name in whole.callable if options.watches(name)]
    return Decision(answers, {name: name not in whole.never_called for name in watched}, warnings)


def read_answer(answer: Message, group: ProcessGroup) -> tuple[RankGrid, list[ChunkNames]]:
    ranks = tuple(tuple(own) for own in answer["bulk"]["grid"])
    grid = RankGrid(group.tp_degree, group.cp_degree, group.dp_degree, group.pp_degree, ranks)
    chunks = answer["bulk"]["chunks"]
    return grid, [ChunkNames(stage, offsets, set(names)) for stage, offsets, names in chunks]


def _require_agreement(shared: Mapping[int, Mapping[str, object]]) -> None:
    for option in next(iter(shared.values())):
        holders: dict[str, list[int]] = {}
        for rank, values in shared.items():
            holders.setdefault(repr(values[option]), []).append(rank)
        if len(holders) > 1:
            listing = ", but ".join(
                f"{option}={value} on {name_ranks(ranks)}" for value, ranks in holders.items()
            )
            what = "group" if option.endswith("_degree") else option
            raise ValueError(f"ranks disagree: {listing}; pass the same {what} on every rank")


def _require_pipeline(proposals: Mapping[int, Message], grid: RankGrid) -> None:
    """Every stage is on exactly one pipeline rank, and all ranks of that have the same stages."""
    holders: dict[tuple[int, ...], list[int]] = {}
    pipeline_ranks = set()
    for rank, proposal in proposals.items():
        own = tuple(chunk["stage"] for chunk in proposal["bulk"]["chunks"])
        holders.setdefault(own, []).append(rank)
        pipeline_ranks.add((Place(*proposal["place"]).pp, own))
    numbers = sorted(number for own in holders for number in own)
    if numbers != list(range(len(numbers))) or len(pipeline_ranks) != grid.pp:
        listing = "; ".join(
            f"stages {list(own)} on {name_ranks(ranks)}" for own, ranks in holders.items()
        )
        raise ValueError(
            f"the chunks do not form a pipeline over {grid}: they would be {listing}. Pass"
            " every rank's chunks, in order, and as many on each"
        )


def _stages(proposals: Mapping[int, Message]) -> dict[int, _Stage]:
    """In pipeline order."""
    stages: dict[int, _Stage] = collections.defaultdict(_Stage)
    # The rendezvous gives ranks that have sent the same the very same object.
    distinct: dict[int, Any] = {id(own["bulk"]): own["bulk"] for own in proposals.values()}
    for bulk in distinct.values():
        for chunk in bulk["chunks"]:
            stages[chunk["stage"]].add(chunk["names"])
    return dict(sorted(stages.items()))


def _warn_of_mismatched_replicas(proposals: Mapping[int, Message], grid: RankGrid) -> list[str]:
    def weights_of(rank: int) -> set[str]:
        chunks = proposals[rank]["bulk"]["chunks"]
        return {name for chunk in chunks for name in chunk["names"]["weights"]}

    ends = [grid.grid[0][0], grid.grid[0][-1]]
    first, last = map(weights_of, ends)
    if not (first and last) or first & last:
        return []
    return [
        f"{name_ranks(ends)} are taken for data-parallel replicas, but have no weight in common. If"
        " they are pipeline stages, build the PipelineStages before watch(), or pass"
        " group=shardscope.ProcessGroup(pp_degree=...)"
    ]


def _check_list_of_models(stages: Mapping[int, _Stage], is_group_given: bool) -> list[str]:
    """Without a pipeline, a list may be of separate models, whose layers must not be renumbered."""
    counts: collections.Counter[str] = collections.Counter()
    for stage in stages.values():
        counts.update(stage.weights.keys())
        counts.update(filter(split_number, stage.modules.keys() - stage.placeholders.keys()))
    clashes = sorted(name for name, count in counts.items() if count > 1)
    if not clashes:
        return []
    fact = f"a list is taken for the stages of one pipeline, but several have {clashes[0]!r}"
    advice = 'pass separate models as torch.nn.ModuleDict({"generator": ..., "discriminator": ...})'
    if is_group_given:
        return [f"{fact}, so later stages' layers are numbered on from the earlier ones; {advice}"]
    raise ValueError(
        f"{fact}; {advice}. If they are stages, say so with"
        " group=shardscope.ProcessGroup(pp_degree=1)"
    )
