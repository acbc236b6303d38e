"""The one call, on real Megatron-Core. It runs on a CPU, under any layout.

    torchrun --standalone --nproc-per-node 2 examples/megatron_core.py tp=2
    torchrun --standalone --nproc-per-node 4 examples/megatron_core.py pp=2 distributed_optimizer=1

The words name fields of ``megatron_gpt.Layout``. Ranks that are left over are data-parallel.
"""

import argparse

import torch.distributed as dist

import megatron_gpt
import shardscope


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layout", nargs="*", metavar="field=integer")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--logdir", default="runs/megatron")
    arguments = parser.parse_args()
    fields = (word.split("=") for word in arguments.layout)
    run = megatron_gpt.build(megatron_gpt.Layout(**{name: int(value) for name, value in fields}))

    shardscope.watch(run.model, run.optimizer, logdir=arguments.logdir)

    for step in range(1, arguments.steps + 1):
        loss = run.train_step()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:4d}  loss {loss:.4f}  grad norm {run.grad_norm}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
