"""On random hand-written layouts, the one call gets every row right but for partial sums."""

import os

import pytest

import shardscope
from support import layouts
from support.reference import assert_matches, read_scalars

SEEDS = range(int(os.environ.get("LAYOUT_SEEDS", 24)))


def train(logdir, seed):
    rank = layouts.Rank(layouts.Plan(seed))
    options = {"logdir": logdir, "grad_scale": rank.plan.loss_scale, "strict": True}
    with shardscope.watch(rank.model, rank.optimizer, **options):
        rank.train()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_row_is_wrong_and_only_partial_sums_are_left_out(ranks, tmp_path, seed):
    plan = layouts.Plan(seed)
    outcomes = ranks(plan.size, train, tmp_path, seed)
    expected, partial = layouts.train_whole(plan)
    print(vars(plan), outcomes[0].warnings)

    run = shardscope.load(tmp_path)
    assert (run.layout.tp, run.layout.pp, run.layout.dp) == (plan.tp, plan.pp, plan.dp)
    assert_matches(
        read_scalars(tmp_path), expected, without=lambda *row: row in partial, noise=1e-7
    )
    assert {(row.kind, row.name) for row in run.rows if row.reason} == partial
    assert run.alerts == ()
    assert all("partial sum" in text for outcome in outcomes for text in outcome.warnings)
