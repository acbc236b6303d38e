"""Handled overflows, ranks against their peers, and rows that are left out."""

import math

import pytest
import torch
import torch.distributed as dist
from playwright.sync_api import expect
from torch import nn

import shardscope
from support.architectures import training
from support.browser import usually_on
from support.loops import unit


def test_a_nan_comes_before_hundreds_of_handled_overflows(open_tab, tmp_path):
    model, optimizer = unit()
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    with shardscope.watch(
        model, optimizer, logdir=tmp_path, grad_scale=scaler, charts=[]
    ) as monitor:
        for step in range(1, 2 * 596 + 2):
            optimizer.zero_grad()
            output = model(torch.tensor([[math.nan if step > 2 * 596 else 0.0]]))
            scaler.scale(output.sum() * (1 if step % 2 else math.inf)).backward()
            scaler.step(optimizer)
            scaler.update()
            monitor.flush()
    tab = open_tab()
    expect(tab.alerts.first).to_contain_text("step 1193 · nonfiniteactivation")
    expect(tab.find(".alerts")).to_contain_text("97 more are in alerts.jsonl")
    assert tab.find(".flag").count() == tab.columns
    tab.find("label", has_text="Hide 596 handled").click()
    tab.settle()
    tab.page.reload()
    expect(tab.find(".alerts li")).to_have_count(1)
    expect(tab.find(".flag")).to_have_count(1)


def train_replica(logdir, per_replica):
    """Rank 2's inputs are ten times as large from step 12 on."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(16, 16))
    replica = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    options = {"per_replica": per_replica, "alerts": {"spike": False}, "strict": True}
    with shardscope.watch(replica, optimizer, logdir=logdir, **options) as monitor:
        for step in range(1, 16):
            signs = torch.randn(8, 16, generator=torch.Generator().manual_seed(4 * step + rank))
            size = 10 if rank == 2 and step >= 12 else 1 + rank / 10
            optimizer.zero_grad()
            replica(size * signs.sign()).square().mean().backward()
            optimizer.step()
            monitor.flush()


@pytest.mark.parametrize("per_replica", [False, True])
def test_a_rank_alert_shows_that_rank_against_its_peers(open_tab, ranks, tmp_path, per_replica):
    ranks(4, train_replica, str(tmp_path / "run"), per_replica)
    tab = open_tab()
    tab.follow("rank_outlier")
    tab.page.reload()
    peers = tab.find(".peers")
    expect(peers).to_contain_text("rms by rank, at step 12━ rank 2: 10━ the others: 1 to 1.3")
    replicas = "replica 2━ replica 0━ replica 1━ replica 3"
    colours = (
        peers.locator(".keys")
        .last.locator("span")
        .evaluate_all("keys => keys.map(key => key.style.color)")
    )
    assert len(set(colours)) == len(colours) == (4 if per_replica else 2)
    expect(peers).to_contain_text(replicas if per_replica else "With per_replica=True")
    expect(peers.locator("canvas")).to_have_count(1 + per_replica)


@usually_on("resnet")
def test_a_row_that_is_left_out_says_why(open_tab, tmp_path, model):
    name = f"{model.path[0]}.odd"
    with training(model.build, tmp_path / "run") as job:
        for _ in range(3):
            job.monitor.observe(name, torch.ones(2, device="meta"))
            job.step()
    [row] = shardscope.load(tmp_path / "run", names=name, kinds="activation").rows
    assert row.reason
    tab = open_tab()
    expect(tab.find(".label.withheld")).to_have_text([model.path[0]])
    tab.toggle(model.path[0])
    expect(tab.find(".reason")).to_have_text(f"Left out: {row.reason}")
    tab.click(name, 1)
    expect(tab.tip).to_contain_text(f"step 2: no valueLeft out: {row.reason}")
    expect(tab.details).to_contain_text(f"Left out at step 2: {row.reason}")
