"""A callback for Lightning's ``Trainer``. It needs ``shardscope[lightning]``."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch import Callback

from shardscope.integrations.base import Integration
from shardscope.monitor import log_trainers_loss, store_trainers_log


class ShardscopeCallback(Integration, Callback):
    """Watches the module while it is fitted. It takes the options of :func:`shardscope.watch`.

    ``logdir``, ``start_step`` and ``grad_scale`` default to the trainer's own.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(
            options, "no fit() has used ShardscopeCallback; pass it as Trainer(callbacks=[...])"
        )
        self._stored: dict[str, object] = {}
        """The trainer's metrics as they were last stored. It keeps old ones among the new."""
        self._stored_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        defaults = {
            "logdir": trainer.log_dir,  # A broadcast, so every rank has to read it.
            # Lightning counts each optimizer's step; the monitor counts a round of them as one.
            "start_step": trainer.global_step // max(len(trainer.optimizers), 1),
            "grad_scale": getattr(trainer.precision_plugin, "scaler", None),
        }
        model = trainer.strategy.model or pl_module
        self._start_monitor(model, trainer.optimizers, **defaults)
        self._stored, self._stored_step = dict(trainer.callback_metrics), trainer.global_step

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

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step != self._stored_step:
            self._store_metrics(trainer)
        else:  # It has only accumulated, and these are of the step to come.
            self._stored = dict(trainer.callback_metrics)
        if self._should_stop():
            trainer.should_stop = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._store_metrics(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._store_metrics(trainer)  # The last epoch's metrics are complete only now.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._store_metrics(trainer)
        self._close_monitor()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close_monitor()

    def _store_metrics(self, trainer: Any) -> None:
        if self.monitor is None:
            return
        metrics = dict(trainer.callback_metrics)  # All ranks have to ask: it may be a collective.
        new = {}
        for name, value in metrics.items():
            # An old metric is a view of the tensor that it was, and a new one has its own memory.
            if not (name in self._stored and _is_view_of(value, self._stored[name])):
                new[name] = value
        self._stored, self._stored_step = metrics, trainer.global_step
        store_trainers_log(self.monitor, new)


def _is_view_of(value: object, other: object) -> bool:
    if isinstance(value, torch.Tensor) and isinstance(other, torch.Tensor):
        return value.data_ptr() == other.data_ptr()
    return value is other
