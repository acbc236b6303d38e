"""What ranks settle inside ``watch``: that they agree, who is where, and the layers' numbers.

Every rank makes a proposal, the logging rank decides, and every rank reads its assignment.
"""

from __future__ import annotations

import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from shardscope.adapters.descriptions import ModelDescription
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Chunk
from shardscope.adapters.private import direct_weight
from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkNames, RunLayout, Stages, UnsupportedLayout
from shardscope.core.messages import name_ranks
from shardscope.core.records import Shared
from shardscope.group import Place, build_grid, degrees_of, place_of
from shardscope.layout.finder import CandidateLayout
from shardscope.layout.names import LocalNames, ModelNames
from shardscope.layout.review import LayoutReview, expected_modules
from shardscope.options import Options
from shardscope.sinks import trainer_runs
from shardscope.startup.arrangement import Arrangement
from shardscope.storage.files import Folder

_HEAD_NAMES = ("lm_head", "head", "output", "output_layer", "embed_out", "unembed")


class SharedProposal(NamedTuple):
    """The large part of a proposal, which is the same on many ranks."""

    options: Mapping[str, Any]
    """The options and degrees that all ranks must agree on."""
    chunks: Sequence[LocalNames]


class Proposal(NamedTuple):
    """What one rank tells the logging rank."""

    place: Place
    host: str
    stages: Sequence[int | None]
    """The stage of each chunk, where a framework has numbered it."""
    has_parallel_layers: bool
    trainer_runs: Mapping[str, Mapping[str, str]]
    """The run that the trainer has on this rank, in each logger of ``log_to=``."""
    shared: Shared[SharedProposal]


class Assignment(NamedTuple):
    """What the logging rank tells one rank."""

    grid: RankGrid
    chunks: Sequence[ChunkNames]
    needs_evidence: bool
    """Whether the ranks will compare what they hold at their first step."""
    is_open: bool
    """Whether that comparison may move the ranks to another grid."""
    logdir: str
    """The logging rank's folder."""
    run_name: str
    watch_id: str
    has_rules: bool
    """Whether the logging rank runs any alert rule. Only it need have the user's own."""


@dataclass(frozen=True)
class Decision:
    """What the logging rank has worked out."""

    assignments: dict[int, Assignment]
    layout: RunLayout
    review: LayoutReview | None
    warnings: list[str]
    folder: Folder
    hosts: dict[int, str]
    names: list[str]
    """The modules and weights of all ranks."""
    trainer_runs: dict[str, Mapping[str, str]]


def propose(options: Options, frameworks: Frameworks, arrangement: Arrangement) -> Proposal:
    model, chunks = frameworks.model, []
    for chunk in frameworks.chunks:
        names = LocalNames(
            modules=[node.name for node in chunk.nodes],
            callable=[node.name for node in chunk.nodes if node.is_callable],
            never_called=[node.name for node in chunk.nodes if node in model.never_called],
            heads=_heads(chunk),
            placeholders=[n.name for n in chunk.nodes if isinstance(n.module, nn.Identity)],
            weights=[weight.name for weight in chunk.weights],
        )
        chunks.append(names)
    degrees = {f"{axis}_degree": degree for axis, degree in degrees_of(arrangement.group).items()}
    return Proposal(
        place=place_of(arrangement.group),
        host=socket.gethostname(),
        stages=[model.stages.get(chunk) for chunk in frameworks.chunks],
        has_parallel_layers=arrangement.has_parallel_layers,
        trainer_runs={logger: trainer_runs.find(logger) for logger in options.log_to},
        shared=SharedProposal(options.shared() | degrees, chunks),
    )


def decide(
    proposals: Mapping[int, Proposal],
    options: Options,
    arrangement: Arrangement,
    model: ModelDescription,
) -> Decision:
    """Give every rank its place. Raises ``ValueError`` unless the proposals fit together."""
    _require_agreement({rank: proposal.shared.options for rank, proposal in proposals.items()})
    places = {rank: proposal.place for rank, proposal in proposals.items()}
    grid = build_grid(arrangement.group, places)
    stages = _stages(proposals, grid)
    needs_evidence = grid.size > 1 and not arrangement.is_complete
    is_open = needs_evidence and not arrangement.is_given and grid.cp == 1

    proposed = {rank: proposal.shared.chunks for rank, proposal in proposals.items()}
    warnings = []
    # Equal proposals are one object, so several objects mean that the ranks' chunks differ.
    may_be_pipeline = is_open and len(set(map(id, proposed.values()))) > 1
    if grid.pp == 1 and not (model.is_pipeline or may_be_pipeline):
        clashes = ModelNames(proposed, stages, renumbers=False).clashes()
        warnings += _check_list_of_models(clashes, arrangement.is_given)
    names = ModelNames(proposed, stages, renumbers=not is_open or "pp" in arrangement.known_axes)
    all_names = list(names.whole.modules | names.whole.weights)
    options.check_patterns(all_names)

    review = None
    if needs_evidence:
        review = LayoutReview(
            assumed=CandidateLayout(grid, stages),
            known_axes=arrangement.known_axes,
            is_claimed=not is_open,
            has_parallel_layers=any(
                proposal.has_parallel_layers for proposal in proposals.values()
            ),
            has_numbered_patterns=options.has_numbered_patterns,
            proposed=proposed,
        )
    folder = Folder.for_writing(options.logdir)
    watch_id = uuid.uuid4().hex[:12]
    # Ranks with the same stages get the very same object, which is then encoded and stored once.
    by_stages = {}
    for held in set(stages.values()):
        chunks = [names.chunks[stage] for stage in held]
        by_stages[held] = Assignment(
            grid,
            chunks,
            needs_evidence,
            is_open,
            folder.location,
            folder.label,
            watch_id,
            bool(options.alerts),
        )
    assignments = {rank: by_stages[held] for rank, held in stages.items()}
    hosts = {rank: proposal.host for rank, proposal in proposals.items()}
    layout = RunLayout(grid, expected_modules(names))
    runs = {}
    for logger in options.log_to:
        found = [proposal.trainer_runs.get(logger, {}) for proposal in proposals.values()]
        runs[logger] = trainer_runs.choose(found)
    return Decision(assignments, layout, review, warnings, folder, hosts, all_names, runs)


def _heads(chunk: Chunk) -> list[str]:
    """The modules with a weight that are named like a model's head, or share it with another."""
    owners = {weight.owner for weight in chunk.weights}
    heads = []
    for node in chunk.nodes:
        is_named = node.name.rpartition(".")[2] in _HEAD_NAMES
        if direct_weight(node.module) is not None and (is_named or node not in owners):
            heads.append(node.name)
    return heads


def _require_agreement(shared: Mapping[int, Mapping[str, object]]) -> None:
    distinct = {id(values): values for values in shared.values()}  # Most ranks share one object.
    if len(set(map(repr, distinct.values()))) == 1:
        return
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


def _stages(proposals: Mapping[int, Proposal], grid: RankGrid) -> Stages:
    """Number every rank's chunks, as an interleaved pipeline unless a framework has numbered them.

    Every stage must be on exactly one pipeline rank, all ranks of which have the same stages.
    """
    stages: Stages = {}
    holders: dict[tuple[int, ...], list[int]] = {}
    pipeline_ranks = set()
    for pipeline_rank in range(grid.pp):
        for rank in grid.ranks_at(pipeline_rank):
            stages[rank] = tuple(
                index * grid.pp + pipeline_rank if stage is None else stage
                for index, stage in enumerate(proposals[rank].stages)
            )
            holders.setdefault(stages[rank], []).append(rank)
            pipeline_ranks.add((pipeline_rank, stages[rank]))
    numbers = sorted(number for held in holders for number in held)
    if numbers != list(range(len(numbers))) or len(pipeline_ranks) != grid.pp:
        listing = "; ".join(
            f"stages {list(held)} on {name_ranks(ranks)}" for held, ranks in holders.items()
        )
        raise UnsupportedLayout(
            f"the chunks do not form a pipeline over {grid}: they would be {listing}. Pass"
            " every rank's chunks, in order, and as many on each"
        )
    return stages


def _check_list_of_models(clashes: list[str], is_group_given: bool) -> list[str]:
    """Refuse or warn of a list that may hold separate models, whose layers would be renumbered."""
    if not clashes:
        return []
    fact = f"a list is taken for the stages of one pipeline, but several have {clashes[0]!r}"
    advice = 'pass separate models as torch.nn.ModuleDict({"generator": ..., "discriminator": ...})'
    if is_group_given:
        return [f"{fact}, so later stages' layers are numbered on from the earlier ones; {advice}"]
    raise UnsupportedLayout(
        f"{fact}; {advice}. If they are stages, say so with"
        " group=shardscope.ProcessGroup(pp_degree=1)"
    )
