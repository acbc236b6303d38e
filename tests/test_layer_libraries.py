"""Stand-ins for layers that cannot run here, with the names and attributes of their sources.

Every rank holds the same tensors, so only the rules can tell a shard from a replica.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope


class Layer(nn.Module):
    def __init__(self, tensors, marked=(), **attributes):
        super().__init__()
        for name in tensors:
            setattr(self, name, nn.Parameter(torch.tensor([3.0, 4.0])))
        for name in marked:
            getattr(self, name).tensor_model_parallel = True
        vars(self).update(attributes)

    def forward(self):
        return next(self.parameters()) * 1, None


def stand_in(name, base="Layer", module="megatron.core.extensions.transformer_engine"):
    parent = type(base, (Layer,), {"__module__": "transformer_engine.pytorch.module"})
    return type(name, (parent,), {"__module__": module})


PLAIN, NORMED = ["weight", "bias"], ["layer_norm_weight", "weight", "bias"]
# The class, its tensors, those that it marks as parallel, its attributes, and what is sharded.
LAYERS = {
    "te column": (
        ("TEColumnParallelLinear", "Linear"),
        PLAIN,
        PLAIN,
        {"parallel_mode": "column"},
        [*PLAIN, "output"],
    ),
    "te normed column": (
        ("TELayerNormColumnParallelLinear", "LayerNormLinear"),
        NORMED,
        PLAIN,
        {"parallel_mode": "column"},
        [*PLAIN, "output"],
    ),
    "te row": (
        ("TERowParallelLinear", "Linear"),
        PLAIN,
        ["weight"],
        {"parallel_mode": "row"},
        ["weight"],
    ),
    "te duplicated": (("TELinear", "Linear"), PLAIN, ["weight"], {"parallel_mode": None}, []),
    "te's own column": (
        ("Custom", "Linear", "user"),
        PLAIN,
        PLAIN,
        {"parallel_mode": "column"},
        [*PLAIN, "output"],
    ),
    "te's own mlp": (
        ("Custom", "LayerNormMLP", "user"),
        ["fc1_weight", "fc2_bias"],
        ["fc1_weight"],
        {},
        ["fc1_weight"],
    ),
    "unmarked megatron": (("ColumnParallelLinear",), PLAIN, [], {}, [*PLAIN, "output"]),
    "gathering fairscale": (
        ("ColumnParallelLinear", "Layer", "fairscale"),
        PLAIN,
        [],
        {"gather_output": True},
        PLAIN,
    ),
    "colossalai column": (
        ("Linear1D_Col", "Layer", "colossalai"),
        PLAIN,
        [],
        {},
        [*PLAIN, "output"],
    ),
    "colossalai row": (("Linear1D_Row", "Layer", "colossalai"), PLAIN, [], {}, ["weight"]),
    "subclass": (("Mine", "RowParallelLinear", "user"), PLAIN, [], {}, ["weight"]),
}


def norms(logdir, model, call, **options):
    reports = []
    with shardscope.watch(
        model, logdir=logdir, on_report=reports.append, strict=True, **options
    ) as monitor:
        call()
        monitor.step()
    return reports and {
        tag: value for tag, value in reports[0].scalars().items() if ".norm/" in tag
    }


def measure_layer(logdir, key):
    names, tensors, marked, attributes, _ = LAYERS[key]
    layer = stand_in(*names)(tensors, marked, _tp_group=dist.group.WORLD, **attributes)
    return norms(logdir, layer, layer)


@pytest.mark.parametrize("key", LAYERS)
def test_placements_follow_the_class(ranks, tmp_path, key):
    _, tensors, *_, sharded = LAYERS[key]
    tags = {**{name: f"weight.norm/{name}" for name in tensors}, "output": "activation.norm/(root)"}
    expected = {tag: 50**0.5 if name in sharded else 5 for name, tag in tags.items()}
    assert ranks(2, measure_layer, tmp_path, key)[0].value == pytest.approx(expected)


def measure_grouped_experts(logdir):
    rank, moe = dist.get_rank(), nn.Module()
    alone = dist.new_subgroups(1)[0]
    moe.pg_collection = type(
        "Groups", (), {"tp": alone, "dp": dist.group.WORLD, "expt_tp": alone, "expt_dp": alone}
    )
    moe.local_expert_indices, moe.experts = [2 * rank, 2 * rank + 1], nn.Module()
    grouped = stand_in("TEColumnParallelGroupedLinear", "GroupedLinear")
    moe.experts.linear_fc1 = grouped(["weight0", "weight1"], num_gemms=2, parallel_mode=None)
    moe.experts.linear_fc1.weight1.data *= 1 + rank
    return norms(logdir, moe, lambda: None, kinds="weight")


def test_grouped_experts_get_their_global_numbers(ranks, tmp_path):
    expected = {
        f"weight.norm/experts.linear_fc1.weight{n}": norm for n, norm in enumerate([5, 5, 5, 10])
    }
    assert ranks(2, measure_grouped_experts, tmp_path)[0].value == expected


class GroupedTensor(torch.Tensor):
    """Like TransformerEngine's, it has no memory of its own, and no ``dequantize()``."""

    @staticmethod
    def __new__(cls, members):
        tensor = torch.Tensor._make_wrapper_subclass(cls, (len(members), *members[0].shape))
        tensor.quantized_tensors = members
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise NotImplementedError(operator)


def test_a_grouped_tensor_is_read_through_its_members(watch, reports):
    model = nn.Linear(1, 1)
    with watch(model) as monitor:
        monitor.observe("experts", GroupedTensor([torch.tensor([3.0]), torch.tensor([4.0])]))
        monitor.step()
    assert reports[0].scalars()["activation.norm/experts"] == 5
