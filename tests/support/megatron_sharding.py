"""Lets Megatron's weight shards and its FSDP wrappers train on a CPU.

Import it only in ranks: it patches torch for good.
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

import pretrain_tiny

pretrain_tiny.enable()

from megatron.core import parallel_state
from megatron.core.distributed import fsdp
from megatron.core.distributed.fsdp.src import megatron_fsdp
from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp
from megatron.core.tensor_parallel import gtp_api

import shardscope


def _gather_rows(shard, group, *, output_tensor, **unused):
    dist.all_gather_into_tensor(output_tensor.data, shard.data, group=group)
    return output_tensor, None


def _reduce_and_scatter_rows(whole, group, *, output=None, **unused):
    total = whole.clone()
    dist.all_reduce(total, group=group)
    shard = total.chunk(group.size())[group.rank()]
    return shard if output is None else output.copy_(shard), None


def _placeholder_gradient(shape, dtype, zero=False):
    """Its memory is arbitrary, and must never be taken for a gradient."""
    return torch.full(shape, 0.0 if zero else 1234.0, dtype=dtype)


# Weight shards take these from TransformerEngine.
gtp_api.HAVE_GTP = True
gtp.gather_along_first_dim = _gather_rows
gtp.reduce_scatter_along_first_dim = _reduce_and_scatter_rows
gtp.get_dummy_wgrad = _placeholder_gradient
gtp.in_activation_recompute_phase = lambda: torch._C._current_graph_task_id() != -1
gtp.nvtx_range_push = gtp.nvtx_range_pop = lambda *args: None
for name in ("QuantizedTensor", "MXFP8TensorStorage", "NVFP4TensorStorage"):
    setattr(gtp, name, type(name, (), {}))

_from_group = DeviceMesh.from_group
DeviceMesh.from_group = staticmethod(
    lambda group, device_type, *args, **kwargs: _from_group(group, "cpu", *args, **kwargs)
)
parallel_state.get_nccl_options = lambda *args: None


class _TorchWithoutCuda:
    """Stands for ``torch`` in Megatron-FSDP's files, which build CUDA devices by name."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *args):
        return torch.device("cpu")


for name, module in list(sys.modules.items()):
    if name.startswith(fsdp.__name__) and hasattr(module, "torch"):
        module.torch = _TorchWithoutCuda()
        if name.endswith("experimental.context"):  # It only makes streams, and insists on CUDA.
            module.torch.device = lambda *args: torch.device("cuda")
torch.cuda.Stream.device = torch.device("cpu")
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *args: None


def size_before_sharding(weight):
    """The size of a weight under tensor parallelism alone."""
    return getattr(weight, "_unsharded_shape", weight.shape)


def fill(weight, values):
    """Give a weight its part of values that have the size before sharding."""
    if isinstance(weight, DTensor):
        values = distribute_tensor(values, weight.device_mesh, weight.placements)
    elif isinstance(weight, gtp.GTPShardedParam):
        values = gtp._gtp_slice_one_param(torch.nn.Parameter(values), weight.group)
    weight.data.copy_(values.data)


def local_copy(weight):
    local = weight.to_local() if isinstance(weight, DTensor) else weight
    return local.detach().clone().as_subclass(torch.Tensor)


def watch_standalone_fsdp(logdir, is_inner, degrees):
    """Megatron-FSDP around a model that has nothing else of Megatron's."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    wrapper, optimizer = megatron_fsdp.fully_shard(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[torch.nn.Linear],
        preproc_state_dict_for_dcp_ckpt=False,
    )
    group = shardscope.ProcessGroup(**degrees) if degrees else None
    shardscope.watch(model if is_inner else wrapper, optimizer, logdir=logdir, group=group)
