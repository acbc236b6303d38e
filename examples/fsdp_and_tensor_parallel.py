"""FSDP2 and DTensor tensor parallelism together. The meshes tell shardscope the layout.

torchrun --standalone --nproc-per-node 4 examples/fsdp_and_tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardscope

WIDTH, TP = 64, 2


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.act, self.down = nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.act(self.up(self.norm(x))))


def train(steps: int, logdir: str) -> list[float]:
    """Returns this replica's losses."""
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = "cuda" if on_gpu else "cpu"
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    shape = (dist.get_world_size() // TP, TP)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer() for _ in range(4)))
    for layer in model:
        parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)

    monitor = shardscope.watch(model, optimizer, logdir=logdir)

    torch.manual_seed(mesh["dp"].get_local_rank())
    losses = []
    for step in range(1, steps + 1):
        x = torch.randn(32, WIDTH, device=device)
        loss = (model(x) - x.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}  loss {losses[-1]:.4f}", flush=True)
    if dist.get_rank() == 0:
        print(monitor.explain("weight_grad:0.up.weight"))
    monitor.close()
    return losses


if __name__ == "__main__":
    train(50, "runs/fsdp")
    dist.destroy_process_group()
