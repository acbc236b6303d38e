"""What ranks settle inside ``watch``: that they agree, who sits where, and the layers' numbers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardscope.adapters.base import Position
from shardscope.adapters.stack import Stack
from shardscope.capture.stages import Offsets, layer_offsets, renumber
from shardscope.core.grid import RankGrid, RankView
from shardscope.core.messages import name_ranks
from shardscope.exchange.rendezvous import Message
from shardscope.group import ProcessGroup, anchor_of, coordinates_of, degrees_of
from shardscope.options import Options


@dataclass(frozen=True)
class Plan:
    """What the logging rank has worked out."""

    layout: RankGrid
    modules: list[str]
    """The global names of the watched modules that can be called."""
    answers: dict[int, Message]
    strangers: list[int]
    """Two data-parallel replicas that have no weight in common, if there are any."""


def propose(options: Options, stack: Stack, group: ProcessGroup) -> Message:
    degrees, place = degrees_of(group), coordinates_of(group)
    chunks = []
    for chunk in stack.chunks:
        known = stack.first(lambda adapter, chunk=chunk: adapter.stage(chunk))  # type: ignore[misc]
        interleaved = chunk.index * degrees["pp"] + (place["pp"] or 0)
        chunk.stage = interleaved if known is None else known
        chunks.append(
            {
                "stage": chunk.stage,
                "modules": [node.name for node in chunk.nodes],
                "callable": [node.name for node in chunk.nodes if node.is_callable],
                "placeholders": [n.name for n in chunk.nodes if isinstance(n.module, nn.Identity)],
                "weights": [weight.name for weight in chunk.weights],
            }
        )
    shared = {**options.shared(), **{f"{axis}_degree": n for axis, n in degrees.items()}}
    return {
        "place": place,
        "anchor": anchor_of(group),
        "bulk": {"shared": shared, "chunks": chunks},
    }


def decide(proposals: Mapping[int, Message], options: Options) -> Plan:
    """Raises ``ValueError`` unless the ranks' proposals fit together."""
    _require_agreement({rank: p["bulk"]["shared"] for rank, p in proposals.items()})
    layout = _lay_out(proposals)
    stages = _stages(proposals, layout)
    offsets = layer_offsets(
        {number: stage["modules"] for number, stage in stages.items()},
        {number: stage["placeholders"] for number, stage in stages.items()},
    )
    for number, stage in stages.items():
        for key, names in stage.items():
            stage[key] = {renumber(name, offsets[number]): None for name in names}
    names = {n: None for stage in stages.values() for n in (*stage["modules"], *stage["weights"])}
    options.check_patterns(names)

    seen: set[str] = set()
    repeated = {}
    for number, stage in stages.items():
        repeated[number] = [name for name in stage["modules"] if name in seen]
        seen.update(name for name in stage["modules"] if name not in stage["placeholders"])
    answers: dict[int, Message] = {}
    for rank, proposal in proposals.items():
        own = [chunk["stage"] for chunk in proposal["bulk"]["chunks"]]
        answers[rank] = {"bulk": {"chunks": [[offsets[n], repeated[n]] for n in own]}}
    for (model_index, line), data_index in itertools.product(
        enumerate(layout.grid), range(len(layout.grid[0]))
    ):
        first = model_index - model_index % layout.tp
        answer = answers[line[data_index]]
        answer["bulk"]["data_ranks"] = line
        answer["model_index"] = model_index
        answer["tp_ranks"] = [other[data_index] for other in layout.grid[first : first + layout.tp]]
    for answer in answers.values():
        answer["bulk"] |= {"grid": layout.grid, "stages": len(stages)}
    callable_names = {name: None for stage in stages.values() for name in stage["callable"]}
    watched = [name for name in callable_names if options.watches(name)]
    return Plan(layout, watched, answers, _strangers(proposals, layout))


def accept(
    answer: Message, stack: Stack, group: ProcessGroup
) -> tuple[RankView, Position, set[tuple[int, str]]]:
    """Rename this rank's modules. Also returns those that an earlier stage has too."""
    bulk = answer["bulk"]
    repeated: set[tuple[int, str]] = set()
    for chunk, (offsets, names) in zip(stack.chunks, bulk["chunks"], strict=True):
        _rename(chunk.nodes, offsets)
        _rename(chunk.weights, offsets)
        repeated.update((chunk.stage, name) for name in names)
    data_ranks = tuple(bulk["data_ranks"])
    degrees = group.tp_degree, group.cp_degree, group.dp_degree, group.pp_degree
    view = RankGrid(*degrees, tuple(map(tuple, bulk["grid"]))).locate(group.rank)
    position = Position(
        group.rank,
        len(group.ranks),
        group.cp_degree,
        group.pp_degree,
        bulk["stages"],
        tuple(answer["tp_ranks"]),
        data_ranks,
    )
    return view, position, repeated


def _strangers(proposals: Mapping[int, Message], layout: RankGrid) -> list[int]:
    ends = [layout.grid[0][0], layout.grid[0][-1]]
    first, last = (
        {name for chunk in proposals[rank]["bulk"]["chunks"] for name in chunk["weights"]}
        for rank in ends
    )
    return ends if first and last and not first & last else []


def _rename(things: list[Any], offsets: Offsets) -> None:
    for thing in things:
        thing.name = renumber(thing.name, offsets)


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


def _lay_out(proposals: Mapping[int, Message]) -> RankGrid:
    shared = next(iter(proposals.values()))["bulk"]["shared"]
    tp, cp, dp, pp = (shared[f"{axis}_degree"] for axis in ("tp", "cp", "dp", "pp"))
    seated: dict[tuple[int, int], int] = {}
    replicas_so_far: dict[tuple[int, int], int] = {}
    for rank, proposal in sorted(proposals.items(), key=lambda item: item[1]["anchor"]):
        place = proposal["place"]
        line, replica = place["pp"] * tp + place["tp"], place["dp"]
        if replica is None:
            replica = replicas_so_far.get((line, place["cp"]), 0)
            replicas_so_far[line, place["cp"]] = replica + 1
        other = seated.setdefault((line, replica * cp + place["cp"]), rank)
        if other != rank or replica >= dp:
            raise ValueError(
                f"ranks disagree on the arrangement: rank {rank} is not the only one at {place};"
                " pass the same group, with the same order, on every rank"
            )
    grid = tuple(tuple(seated[line, index] for index in range(dp * cp)) for line in range(pp * tp))
    return RankGrid(tp, cp, dp, pp, grid)


def _stages(proposals: Mapping[int, Message], layout: RankGrid) -> dict[int, dict[str, Any]]:
    """For each stage in order, the names that any of its ranks has."""
    stages: dict[int, dict[str, Any]] = {}
    holders: dict[tuple[int, ...], dict[int, list[int]]] = {}
    merged: set[int] = set()
    for rank, proposal in proposals.items():
        chunks = proposal["bulk"]["chunks"]
        own = holders.setdefault(tuple(chunk["stage"] for chunk in chunks), {})
        own.setdefault(proposal["place"]["pp"], []).append(rank)
        if id(chunks) not in merged:  # Identical proposals are one object.
            merged.add(id(chunks))
            for chunk in chunks:
                stage = stages.setdefault(chunk["stage"], {})
                for key in ("modules", "callable", "placeholders", "weights"):
                    stage.setdefault(key, {}).update(dict.fromkeys(chunk[key]))
    numbers = sorted(number for own in holders for number in own)
    if numbers != list(range(len(numbers))) or sum(map(len, holders.values())) != layout.pp:
        listing = "; ".join(
            f"stages {list(own)} on {name_ranks(r for ranks in by_pp.values() for r in ranks)}"
            for own, by_pp in holders.items()
        )
        raise ValueError(
            f"the chunks do not form a pipeline over {layout}: they would be {listing}. Pass"
            " every rank's chunks, in order, and as many on each"
        )
    return dict(sorted(stages.items()))
