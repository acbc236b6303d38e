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


def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    shape = (int(os.environ["WORLD_SIZE"]) // TP, TP)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer() for _ in range(4)))
    for layer in model:
        parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)

    monitor = shardscope.watch(model, optimizer, logdir="runs/fsdp")

    torch.manual_seed(mesh["dp"].get_local_rank())
    for step in range(1, 51):
        x = torch.randn(32, WIDTH, device=device)
        loss = (model(x) - x.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}  loss {loss.item():.4f}", flush=True)
    if dist.get_rank() == 0:
        print(monitor.explain("weight_grad:0.up.weight"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
