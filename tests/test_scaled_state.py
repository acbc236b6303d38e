"""Optimizer state that is kept in fewer bits is read with its scales, or left out with a reason."""

import pytest
import torch
from torch import nn

from shardscope.adapters.optimizers import true_state

MOMENT = torch.tensor([[3e-9, -4e-9]])


class ScaledAdam(torch.optim.Optimizer):
    """It keeps state as TransformerEngine's ``FusedAdam`` does with ``exp_avg_dtype=float16``."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self._scales = {}

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            scale = MOMENT.abs().max() / torch.finfo(torch.float16).max
            self._scales[parameter] = {"exp_avg": scale}
            self.state[parameter]["exp_avg"] = (MOMENT / scale).half()


class ReadableAdam(ScaledAdam):
    def get_unscaled_state(self, parameter, key):
        return self.state[parameter][key].float() * self._scales[parameter][key]


@pytest.mark.parametrize("cls", [ReadableAdam, ScaledAdam])
def test_fp16_state(watch, reports, caplog, cls):
    model = nn.Linear(2, 1, bias=False)
    optimizer = cls(model.parameters())
    with watch(model, optimizer, kinds=["exp_avg", "weight"]):
        optimizer.step()
    norm = reports[0].scalars().get("exp_avg.norm/weight")
    assert norm == (pytest.approx(5e-9, rel=1e-3) if cls is ReadableAdam else None)
    assert ("with a scale that cannot be read" in caplog.text) == (cls is ScaledAdam)


def test_a_master_weight_is_put_together_from_the_weight_and_its_remainder():
    master = torch.randn(1000) * torch.logspace(-30, 30, 1000)
    remainder, upper = master.view(torch.int16).view(-1, 2).T
    weight = (upper + (remainder < 0)).view(torch.bfloat16)  # Rounded, as by its kernel.
    optimizer = ScaledAdam([weight])
    assert torch.equal(true_state(optimizer, weight, "master_param", remainder), master)
