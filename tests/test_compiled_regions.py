"""A model trains as it would unwatched if torch traces some modules where no hook can be."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from shardscope.core import kinds
from support.reference import read_statistics

X = torch.linspace(-1, 2, 24).view(2, 3, 4)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def in_cond(module, x):
    return torch.cond(x.square().sum() > 0, lambda y: module(y), lambda y: module(y) * 2, (x,))


def in_checkpoint_in_cond(module, x):
    return in_cond(lambda y: checkpoint(module, y, use_reentrant=False), x)


def in_scan(module, x):
    def add(total, part):
        return total + module(part), total * part

    return torch._higher_order_ops.scan(add, torch.zeros(3, 4), x)[0] + x


@torch.compiler.nested_compile_region
def in_nested_region(module, x):
    return module(x).sin()


def in_vmap(module, x):
    return torch.vmap(module)(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 4)

    def forward(self, x):
        heads = self.query(x).unsqueeze(-3)
        return F.scaled_dot_product_attention(heads, heads, heads).squeeze(-3).contiguous()


class Block(nn.Module):
    def __init__(self, region, inner):
        super().__init__()
        self.region = region
        self.inside, self.both, self.outside = inner(), nn.Linear(4, 4), Attention()

    def forward(self, x):
        x = self.region(self.inside, self.outside(x))
        return self.region(self.both, self.both(x))


def build(region, inner, backend):
    torch.manual_seed(0)
    model = nn.Sequential(Block(region, inner), Block(region, inner))
    for block in model if backend is not None else ():
        block.compile(backend=backend, fullgraph=True)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def train(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        model(X.clone().requires_grad_()).square().mean().backward()
        optimizer.step()


def linear():
    return nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("region", "inner", "backend"),
    [
        (in_cond, linear, None),
        (in_cond, linear, "aot_eager"),
        (in_cond, Attention, "aot_eager"),
        (in_checkpoint_in_cond, linear, "aot_eager"),
        (in_scan, linear, "aot_eager"),
        (in_nested_region, linear, "aot_eager"),
        (in_nested_region, Attention, "aot_eager"),
        (in_nested_region, Attention, "inductor"),
        (in_cond, Attention, "inductor"),
        (in_vmap, linear, "aot_eager"),
        (in_vmap, Attention, "aot_eager"),
    ],
)
def test_only_the_calls_in_a_region_are_left_out(watch, tmp_path, caplog, region, inner, backend):
    counter = None if backend is None else CompileCounterWithBackend(backend)
    model, optimizer = build(region, inner, counter)
    with watch(model, optimizer, kinds=[*kinds.DEFAULT, "attention_logit"]) as monitor:
        train(model, optimizer)
        monitor.flush()
        explained = str(monitor.explain())
    assert counter is None or counter.frame_count == 1

    torch.compiler.reset()
    bare, bare_optimizer = build(region, inner, backend)
    train(bare, bare_optimizer)
    torch.testing.assert_close(model.state_dict(), bare.state_dict(), rtol=0, atol=0)

    values = read_statistics(tmp_path)[1]
    of_calls = {tag.partition("/")[2] for tag in values if not tag.startswith(("weight", "model"))}
    assert of_calls - {"(root)"} == {
        f"{number}{part}" for number in (0, 1) for part in ("", ".outside", ".outside.query")
    }
    with_logits = {tag.partition("/")[2] for tag in values if tag.startswith("attention_logit")}
    assert with_logits == {"0.outside", "1.outside"}
    first = build(region, inner, None)[0][0].outside
    queries = first.query(X)
    logits = queries @ queries.mT / 2
    assert values["activation.norm/0.outside"] == pytest.approx(first(X).norm().item(), rel=1e-5)
    assert values["attention_logit.max/0.outside"] == pytest.approx(logits.max().item(), rel=1e-5)
    assert "weight_grad.norm/1.both.weight" in values
    assert caplog.text.count("nor those of anything else that is called inside torch.cond") == 1
    assert "the same part of another layer" in explained
