"""Lead from a spike of a loss or of a weight's gradient, which have no tokens, into the batch.

The *lead* is the largest element of the activation's gradient that has risen most. Under a mean
loss, a shorter batch has larger gradients. So a rank or a microbatch is picked only if it stays the
largest once each size is multiplied by its number of elements.
"""

from __future__ import annotations

import math

import numpy as np

from shardscope.alerts.builtin.jumps import JumpFinder, Jumps
from shardscope.alerts.builtin.sizes import log_sizes
from shardscope.alerts.context import AlertContext
from shardscope.core.positions import Lead
from shardscope_hooks import fields as f


def follow_lead(context: AlertContext, finder: JumpFinder, jumps: Jumps, first: int) -> list[str]:
    """Note the lead of the row that has jumped first, and return any sentences on it."""
    plan = context.step.plan
    traits = plan.rows.traits
    if not (context.run.is_live and (traits["is_loss"] | traits["is_weight_grad"])[first]):
        return []
    is_candidate = traits["is_flowing"] & traits["runs_backward"] & ~traits["is_of_expert"]
    # A tensor with fewer dims than most may be one that all samples share.
    dims = np.minimum([spec.dims for spec in plan.rows.index], 3)
    is_candidate &= dims == max(dims[is_candidate].max(initial=0), 2)
    found = finder.most_risen(is_candidate, jumps.sizes)
    if found is None:
        return []
    number, usual = found
    rank = _leading_rank(context, number)
    microbatch = None if rank is None else _leading_microbatch(context, number, rank)
    if rank is None or microbatch is None:
        return []
    position, where = context.locate(number, (rank,), microbatch, is_nonfinite=False)
    name = plan.name_of(number)
    context.leads[plan.kind_of(first), plan.name_of(first)] = Lead(name, rank, microbatch, position)
    lead = (
        f"Of the gradients that have tokens, {plan.kind_of(number)} {name} has risen most:"
        f" {math.exp(jumps.sizes[number] - usual):.2g} times, on rank {rank}, in microbatch"
        f" {microbatch}"
    )
    return [lead, where]


def _leading_rank(context: AlertContext, number: int) -> int | None:
    by_rank = context.fetch_row(number)
    if by_rank is None:
        return None
    peak, counts = by_rank[f.PEAK], by_rank[f.COUNT]
    rank = context.ranks_where(peak == peak.max())[0]
    view = context.step.grid.locate(rank)
    place = (view.model_index, view.data_index)
    with np.errstate(all="ignore"):
        weighted = log_sizes(by_rank) + np.log(counts)
    has_rival = (weighted[counts > counts[place]] > weighted[place]).any()
    return None if has_rival else rank


def _leading_microbatch(context: AlertContext, number: int, rank: int) -> int | None:
    sizes = context.microbatch_sizes(number, rank)
    if not sizes:
        return None
    microbatch, rms, elements = max(sizes, key=lambda size: size.rms)
    has_rival = any(size.rms * size.elements > rms * elements for size in sizes)
    return None if has_rival else microbatch
