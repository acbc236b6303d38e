"""Quantised tensors are measured exactly, and widened only a few at a time."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardscope_hooks import private

LIMIT = 128 << 20


class Quantised(torch.Tensor):
    """Bytes and a scale, as in TransformerEngine. Like its clones, its views share the scale."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, data, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=torch.bfloat16)
        tensor.bytes, tensor.scale = data, scale
        return tensor

    @classmethod
    def full(cls, shape, value):
        return cls(torch.ones(shape, dtype=torch.int8), torch.tensor(float(value)))

    def dequantize(self):
        return self.bytes.bfloat16().mul_(self.scale)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.slice.Tensor):
            return cls(operator(args[0].bytes, *args[1:]), args[0].scale)
        raise NotImplementedError(operator)


Float8Tensor = type("Float8Tensor", (Quantised,), {"__module__": "transformer_engine.pytorch"})


class GroupedTensor(torch.Tensor):
    """As Megatron leaves TransformerEngine's: it has to be asked for its members."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    quantized_tensors = None

    @staticmethod
    def __new__(cls, members):
        shape = (len(members), *members[0].shape)
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bfloat16)
        tensor.members = members
        return tensor

    def split_into_quantized_tensors(self):
        return self.members

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].members)
        raise NotImplementedError(operator)


class Doubling(torch.optim.Optimizer):
    """It doubles each scale in place, and keeps a state that is quantised too."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["moment"] = weight.grad
            for member in getattr(weight, "members", [weight]):
                member.scale.mul_(2)


class PeakMemory(TorchDispatchMode):
    """The most bytes of new floating-point tensors that are alive at once."""

    alive = peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_new = not (operator.is_view or operator._schema.is_mutable)
        if is_new and type(result) is torch.Tensor and result.is_floating_point():
            storage = result.untyped_storage()
            self.alive += storage.nbytes()
            self.peak = max(self.peak, self.alive)
            weakref.finalize(storage, self._free, storage.nbytes())
        return result

    def _free(self, nbytes):
        self.alive -= nbytes


LAYOUTS = {
    "many weights": lambda value: [Quantised.full((1024, 4096), value) for _ in range(24)],
    "one large weight": lambda value: [Float8Tensor.full((24 * 1024, 4096), value)],
    "grouped experts": lambda value: [GroupedTensor(LAYOUTS["many weights"](value))],
}
"""Each would take 192 MB if it were widened whole."""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "value"), [("weight", 3), ("weight_grad", 5), ("update", 3), ("moment", 5)]
)
def test_each_kind_is_exact_and_widens_little_at_once(
    watch, reports, monkeypatch, layout, kind, value
):
    model = nn.ParameterList(map(nn.Parameter, LAYOUTS[layout](3)))
    for weight, gradient in zip(model, LAYOUTS[layout](5), strict=True):
        weight.grad = gradient
    optimizer = Doubling(list(model))
    with watch(model, optimizer, kinds=kind, stats=["min", "max", "count"]):
        # The count has to see what the monitor hides from dispatch modes.
        monkeypatch.setattr(private, "outside_dispatch_modes", lambda: private._NOTHING)
        with PeakMemory() as memory:
            optimizer.step()
    values = reports[0].scalars()
    assert values[f"{kind}.min/0"] == values[f"{kind}.max/0"] == value
    assert values[f"{kind}.count/0"] == model[0].numel()
    assert 8 << 20 <= memory.peak <= LIMIT


def test_grouped_experts_in_bf16_have_their_rows(watch, reports):
    members = [torch.full((2, 2), value, dtype=torch.bfloat16) for value in (3, 4)]
    model = nn.ParameterList([nn.Parameter(GroupedTensor(members))])
    with watch(model) as monitor:
        monitor.step()
    assert reports[0].scalars()["weight.norm/0"] == 10


def test_a_grouped_tensor_whose_sizes_are_on_the_device_is_not_asked_for_them(watch, caplog):
    grouped = GroupedTensor([torch.ones(2)])
    grouped.first_dims, grouped.tensor_shapes, grouped.offsets = torch.tensor([2]), None, None
    model = nn.Linear(1, 1)
    with watch(model) as monitor:
        monitor.observe("experts", grouped)
        monitor.step()
    assert "left out activation experts" in caplog.text
