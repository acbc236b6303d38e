"""The bytes that the torch path moves on an accelerator, counted on meta tensors."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardscope_hooks import columns, devices
from shardscope_hooks.kernels.base import Features, Workspace
from shardscope_hooks.kernels.portable import NativeKernel, TorchKernel

SHAPE = (4096, 14336)


class Traffic(NamedTuple):
    operations: int
    reads: float
    """The bytes read and written, against the tensor's."""


class Counter(TorchDispatchMode):
    operations = nbytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            # A gather reads only what it writes.
            read = result if operator is torch.ops.aten.index_select.default else (args, kwargs)
            tensors = [own for own in tree_leaves((read, result)) if torch.is_tensor(own)]
            self.operations += 1
            self.nbytes += sum(tensor.nbytes for tensor in tensors)
        return result


def traffic_of(kernel_class, dtype):
    device = devices.Device(torch.device("meta"))
    out = Workspace(device.zeros(1, columns.SLOT_WIDTH), device.zeros(0), device.zeros(0), 0)
    tensor = torch.empty(SHAPE, dtype=dtype, device="meta")
    with Counter() as counter:
        kernel_class(device, Features()).measure(tensor, out, 0)
    return Traffic(counter.operations, counter.nbytes / tensor.nbytes)


def main():
    print("\n| Without Triton, 4096 x 14336 | Operations | Bytes, against the tensor's |")
    print("|---|---|---|")
    for name, kernel_class in {"Native reductions": NativeKernel, "float64": TorchKernel}.items():
        for dtype in (torch.bfloat16, torch.float32):
            traffic = traffic_of(kernel_class, dtype)
            print(f"| {name}, {dtype} | {traffic.operations} | {traffic.reads:.1f} |")


if __name__ == "__main__":
    main()
