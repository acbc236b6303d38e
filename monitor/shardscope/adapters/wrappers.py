"""torch's own module wrappers: DDP, ``torch.compile`` and activation checkpointing."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from shardscope.adapters.base import Adapter, is_a
from shardscope.capture.model import Chunk
from shardscope.group import Axes, ranks_of

_INNER = {
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


class WrappersAdapter(Adapter):
    def unwrap(self, module: nn.Module) -> nn.Module | None:
        for name, attribute in _INNER.items():
            if is_a(module, name):
                inner = getattr(module, attribute, None)
                return inner if isinstance(inner, nn.Module) else None
        return None

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        wrappers = [wrapper for chunk in chunks for wrapper in chunk.wrappers]
        modules = (node.module for chunk in chunks for node in chunk.nodes)
        if any(isinstance(module, nn.DataParallel) for module in modules):
            raise ValueError(
                "nn.DataParallel runs copies of the model on several threads, which is not"
                " supported; use DistributedDataParallel"
            )
        self._ddp = [w for w in wrappers if isinstance(w, nn.parallel.DistributedDataParallel)]

    def axes(self) -> Axes:
        return {"dp": ranks_of(self._ddp[0].process_group)} if self._ddp else {}

    def reduces_gradients(self) -> bool | None:
        if len(self._ddp) == 1 and self.position.stages == 1:
            return bool(self._ddp[0].require_backward_grad_sync)
        return None
