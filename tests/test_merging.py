"""Merging any split of any tensor, in any order, gives the whole tensor's statistics."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import shardscope
from shardscope.core import reduction
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Table
from shardscope.exchange import algorithms
from shardscope_hooks import fields
from shardscope_hooks.kernels.cpu import NumbaKernel
from support.kernels import CPU, EVERYTHING, workspace
from support.reference import FORMULAS, read_scalars
from test_tensor_and_data_parallel import ALL_KINDS, run

FIELDS = fields.scalar_fields(moments=True)


def row_of(tensor):
    if not len(tensor):
        return Table.blank(FIELDS)
    kernel = NumbaKernel(CPU, EVERYTHING)
    out = workspace(kernel, width=FIELDS.slot_width)
    kernel.measure(tensor, out, 0)
    return Table.from_slots(FIELDS, out.table.numpy(), np.zeros(1)).at(0)


def stack_of(rows):
    return Table(FIELDS, np.stack([row.values for row in rows]))


def assert_statistics(row, tensor):
    x = tensor.double()
    scale = float(x.nan_to_num(0, 0, 0).abs().max())
    for name, formula in FORMULAS.items():
        [value], [present] = STATISTICS[name](row.at(None))
        if name == "kurtosis" and not present:
            assert x.std(correction=0) <= 1e-2 * scale  # Left out only if the values barely differ.
        else:
            slack = 1e-6 * scale if name == "mean" else 0
            assert present and value == pytest.approx(
                float(formula(x)), rel=1e-5, abs=slack, nan_ok=True
            ), name


@given(st.lists(st.floats(width=32), min_size=1, max_size=40), st.randoms())
def test_any_split_in_any_order(values, random):
    tensor = torch.tensor(values)
    cuts = sorted(random.randint(0, len(values)) for _ in range(random.randint(0, 6)))
    rows = [row_of(piece.contiguous()) for piece in tensor.tensor_split(cuts)]
    while len(rows) > 1:
        random.shuffle(rows)
        count = random.randint(2, len(rows))
        stack = stack_of(rows[:count])
        grouped = reduction.merge_groups(stack, np.ones(count, np.int64), 2).at(1)
        rows = [random.choice([reduction.merge(stack), grouped]), *rows[count:]]
    assert_statistics(rows[0], tensor)


def test_the_spread_of_values_near_one_does_not_cancel():
    tensor = 1 + 1e-5 * torch.randn(100_000)
    row = reduction.merge(stack_of([row_of(piece) for piece in tensor.tensor_split([3, 60_000])]))
    assert_statistics(row, tensor)
    assert STATISTICS["kurtosis"](row.at(None))[1]


def test_dividing_a_row_is_dividing_its_tensor():
    tensor = torch.randn(100) + 2
    rows = stack_of([row_of(tensor * 3)])
    reduction.divide_tensors(rows, np.array([3.0]))
    assert_statistics(rows.at(0), tensor)


def with_limit(logdir, limit):
    algorithms.GATHER_LIMIT = limit
    run(logdir, 2, options={"kinds": ALL_KINDS, "stats": list(FORMULAS), "histograms": "*up*"})


def test_both_exchange_algorithms_give_the_same_results(ranks, tmp_path):
    ranks(6, with_limit, tmp_path / "gather", math.inf)
    ranks(6, with_limit, tmp_path / "all-reduce", 0)
    gathered, reduced = (read_scalars(tmp_path / name) for name in ("gather", "all-reduce"))
    assert len(gathered) == 3
    for step, scalars in gathered.items():
        assert reduced[step] == pytest.approx(scalars, rel=1e-6, abs=1e-12)


def count_collectives(logdir, layers):
    model = nn.Sequential(*(nn.Identity() for _ in range(layers)))
    group = shardscope.ProcessGroup(tp_degree=2)
    with shardscope.watch(model, logdir=logdir, group=group, every=2) as monitor:
        network, counts = monitor._threads.gatherer.network, []
        for _ in range(4):
            model(torch.arange(3.0))
            monitor.step()
            monitor.flush()
            counts.append(network.model.collectives + network.data.collectives)
    return np.diff(counts).tolist()


def test_the_number_of_collectives_does_not_depend_on_the_layers(ranks, tmp_path):
    few, many = (ranks(4, count_collectives, tmp_path, layers)[0].value for layers in (2, 200))
    assert few == many == [6, 0, 6]


VALUES = [0.0, 0.75, 1.0, -1.0, -3.0, 2.0**-12, -(2.0**-30), 449.0, 6e4, 7e4, math.inf, 1.5]


def with_histograms(logdir, fused):
    if not fused:
        del NumbaKernel.measure
    model = nn.ModuleDict(
        {"shard": nn.Identity(), "replica": nn.Identity(), "other": nn.Identity()}
    )
    options = {"histograms": ["shard", "activation:replica"], "grad_scale": 3.0, "alerts": False}
    placements = {"shard": "sharded", "replica": "replicated"}
    group = shardscope.ProcessGroup(tp_degree=2)
    with shardscope.watch(
        model, logdir=logdir, group=group, placements=placements, **options
    ) as monitor:
        shard = torch.tensor(VALUES).chunk(2)[dist.get_rank()].requires_grad_()
        model["shard"](shard).backward(3 * shard.detach())
        model["replica"](torch.tensor(VALUES))
        model["other"](shard.detach())
        monitor.step()


@pytest.mark.parametrize("fused", [True, False])
def test_histograms_merge_exactly_and_give_the_range_of_narrow_formats(ranks, tmp_path, fused):
    ranks(2, with_histograms, tmp_path, fused)
    events = EventAccumulator(str(tmp_path)).Reload()
    rows = ["activation.{}/shard", "activation_grad.{}/shard", "activation.{}/replica"]
    assert {*events.Tags()["histograms"]} == {row.format("histogram") for row in rows}
    scalars, x = read_scalars(tmp_path)[1], torch.tensor(VALUES)
    formats = {
        "fp16": torch.float16,
        "fp8_e4m3": torch.float8_e4m3fn,
        "fp8_e5m2": torch.float8_e5m2,
    }
    for row in rows:
        [event] = events.Histograms(row.format("histogram"))
        histogram = event.histogram_value
        bins = {
            edge: n for edge, n in zip(histogram.bucket_limit, histogram.bucket, strict=True) if n
        }
        assert bins == {
            -2: 1,
            -1: 1,
            -(2.0**-30): 1,
            0: 1,
            2.0**-11: 1,
            1: 1,
            2: 2,
            512: 1,
            2**16: 1,
            7e4: 1,
        }
        for name, dtype in formats.items():
            scale = (
                1 if name == "fp16" else 2 ** math.floor(math.log2(torch.finfo(dtype).max / 7e4))
            )
            lost = ((x * scale).to(dtype).float() == 0) & (x != 0)
            beyond = x.abs() > torch.finfo(dtype).max
            assert scalars[row.format(f"underflow_{name}")] == pytest.approx(
                lost.float().mean().item()
            )
            assert scalars[
                row.format(f"overflow_{name}".replace("fp8", "unscaled_fp8"))
            ] == pytest.approx(beyond.float().mean().item())


@pytest.mark.parametrize("size", [1e-8, 1.0, 3e7])
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_fp8_underflow_is_what_a_scaled_cast_loses(watch, reports, size, name, dtype):
    model = torch.nn.Identity()
    x = size * torch.randn(5000) * 2.0 ** torch.randint(-40, 1, (5000,))
    with watch(model, histograms="*") as monitor:
        model(x)
        monitor.step()
    scale = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / x.abs().max()))
    lost = ((x * scale).to(dtype).float() == 0).float().mean().item()
    assert 0.1 < lost < 0.9
    assert reports[0].scalars()[f"activation.underflow_{name}/(root)"] == pytest.approx(lost)


def test_fp8_underflow_is_absent_where_the_lowest_bin_hides_it(watch, reports):
    model = torch.nn.Identity()
    with watch(model, histograms="*") as monitor:
        model(torch.tensor([1e-20, 1e-30]))
        monitor.step()
    scalars = reports[0].scalars()
    assert scalars["activation.underflow_fp16/(root)"] == 1
    assert "activation.underflow_fp8_e4m3/(root)" not in scalars
