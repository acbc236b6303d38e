"""A callback for Lightning's ``Trainer``. It needs ``shardscope[lightning]``."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch import Callback

from shardscope.integrations.base import Integration
from shardscope.monitor import log_trainers_loss


class ShardscopeCallback(Integration, Callback):
    """Watches the module while it is fitted. It takes the options of :func:`shardscope.watch`.

    ``logdir``, ``start_step`` and ``grad_scale`` default to the trainer's own.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(
            options, "no fit() has used ShardscopeCallback; pass it as Trainer(callbacks=[...])"
        )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        defaults = {
            "logdir": trainer.log_dir,  # A broadcast, so every rank has to read it.
            # Lightning counts each optimizer's step; the monitor counts a round of them as one.
            "start_step": trainer.global_step // max(len(trainer.optimizers), 1),
            "grad_scale": getattr(trainer.precision_plugin, "scaler", None),
        }
        model = trainer.strategy.model or pl_module
        self._start_monitor(model, trainer.optimizers, **defaults)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        def get_loss() -> torch.Tensor:
            """Undo Lightning's division among the microbatches, and any loss scale."""
            whole: torch.Tensor = loss.detach().float() * trainer.accumulate_grad_batches
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            if scaler is not None:
                whole /= scaler.scale(torch.ones_like(whole))
            return whole

        # Under manual optimisation, a step may have several losses.
        if self.monitor is not None and pl_module.automatic_optimization:
            log_trainers_loss(self.monitor, get_loss)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self.monitor is not None:
            self.monitor.capture_grads()  # Clipping comes next.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close_monitor()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
