"""Make torchtitan 0.4 run on a CPU. Import this first, and only in the ranks' processes."""

import functools
import sys
from unittest import mock

import spmd_types as spmd
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import AuxOutput, create_block_mask, create_mask
from torchtitan.tools import utils

from support.titan import no_memory_monitor

# torchtitan's other modules copy the device when they are imported.
utils.device_type = "cpu"
utils.device_module = mock.Mock(wraps=torch.cpu, empty_cache=lambda: None, current_device=lambda: 0)
utils.get_peak_flops = lambda device_name: 1.0
utils.get_local_device = lambda: torch.device("cpu")

# Its trainer imports these for a data loader and a tokenizer that are not used here.
for name in (
    "datasets",
    "datasets.distributed",
    "grain",
    "grain.python",
    "renderers",
    "renderers.configs",
    "tokenizers",
):
    sys.modules[name] = mock.MagicMock()

from torchtitan import trainer, training_engine  # noqa: E402
from torchtitan.models.common import moe  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.observability.metrics import DeviceMemStats  # noqa: E402


def dense_attention(queries, keys, values, **options):
    """Stands in for FlexAttention's kernel, which has no backward pass on a CPU."""
    with spmd.no_typecheck():
        output = attend(queries, keys, values, **options)
    if spmd.is_type_checking():
        spmd.assert_type(output, spmd.get_local_type(queries), spmd.get_partition_spec(queries))
    return output, AuxOutput()


def attend(queries, keys, values, *, block_mask, scale, **unused):
    group = queries.shape[1] // keys.shape[1]
    keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    logits = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
    is_seen = create_mask(block_mask.mask_mod, 1, 1, *logits.shape[-2:], device="cpu")
    return logits.masked_fill(~is_seen, -torch.inf).softmax(dim=-1) @ values


def in_float32(forward):
    """The experts cast to bfloat16, whose rounding would hide errors."""

    @functools.wraps(forward)
    def without_casts(*args, **kwargs):
        with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor):
            return forward(*args, **kwargs)

    return without_casts


def uneven_all_to_all(outputs, inputs, group):
    """gloo exchanges pieces of different sizes only as parts of one tensor."""
    sizes, joined = [len(output) for output in outputs], torch.cat(outputs)
    dist.all_to_all_single(joined, torch.cat(inputs), sizes, list(map(len, inputs)), group)
    for output, piece in zip(outputs, joined.split(sizes), strict=True):
        output.copy_(piece)


dist.all_to_all = uneven_all_to_all
training_engine.build_device_memory_monitor = lambda: no_memory_monitor(DeviceMemStats)
trainer.time = mock.Mock(wraps=trainer.time, sleep=lambda seconds: None)
attention.FlexInnerAttention.compiled_flex_attn = staticmethod(dense_attention)
attention._compiled_create_block_mask = create_block_mask
moe.RoutedExperts.forward = in_float32(moe.RoutedExperts.forward)
