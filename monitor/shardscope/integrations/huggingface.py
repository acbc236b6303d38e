"""A callback for ``transformers.Trainer``. It needs ``shardscope[huggingface]``."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from shardscope import patches
from shardscope.core.layout import UnsupportedLayout
from shardscope.integrations.base import Integration
from shardscope.monitor import Monitor, log_trainers_loss, store_trainers_log


class ShardscopeCallback(Integration, TrainerCallback):
    """Watches the model while it trains. It takes the options of :func:`shardscope.watch`.

    ``logdir``, ``start_step`` and ``grad_scale`` default to the trainer's own.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(
            options, "no train() has used ShardscopeCallback; pass it as Trainer(callbacks=[...])"
        )
        self._clipping: _BeforeClipping | None = None
        self._losses: _Losses | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()  # An earlier train() may have ended in an exception.
        if args.n_gpu > 1:  # Callbacks are given the model without that wrapper.
            problem = (
                f"the trainer runs {args.n_gpu} GPUs with nn.DataParallel, which is not supported;"
                " launch it with torchrun, or make only one GPU visible"
            )
            self._train_unwatched(UnsupportedLayout(problem))
            return
        optimizer = kwargs["optimizer"]
        monitor = self._start_monitor(
            kwargs["model"],
            optimizer,
            logdir=_log_folder(args),
            start_step=state.global_step,
            grad_scale=getattr(optimizer, "scaler", None),
        )
        if monitor is None:
            return
        self._clipping = _BeforeClipping(kwargs["model"], optimizer, monitor)
        if not _is_deepspeeds(optimizer):  # It steps before the last microbatch's loss is returned.
            self._losses = _Losses(kwargs["model"])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        losses = [] if self._losses is None else self._losses.take()
        if losses and self.monitor is not None:
            log_trainers_loss(self.monitor, lambda: torch.stack(losses).float().sum())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._should_stop():
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.monitor is not None:
            store_trainers_log(self.monitor, kwargs.get("logs") or {})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._clipping is not None:
            self._clipping.remove()
            self._clipping = None
        if self._losses is not None:
            self._losses.remove()
            self._losses = None
        self._close_monitor()


def _log_folder(args: Any) -> str:
    """Where the trainer's own TensorBoard callback writes, or the parent of its dated folders."""
    named = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
    return str(named or os.path.join(args.output_dir, "runs"))


def _is_deepspeeds(optimizer: object) -> bool:
    return type(optimizer).__name__ == "DeepSpeedOptimizerWrapper"


class _Losses:
    """Collects each microbatch's share of a step's loss, which no event passes to a callback."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._shares: list[torch.Tensor] = []
        self._wrapper = patches.trainer_training_step(self._training_step)

    def take(self) -> list[torch.Tensor]:
        shares, self._shares = self._shares, []
        return shares

    def remove(self) -> None:
        self._wrapper.remove()

    def _training_step(
        self, step: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        loss = step(trainer, *args, **kwargs)
        if trainer.model is self._model() and isinstance(loss, torch.Tensor):
            self._shares.append(loss.detach())
        return loss


class _BeforeClipping:
    """Takes an optimizer's gradients just before its accelerator clips them.

    The trainer's last event before the optimizer's step comes after clipping, and callbacks are
    given neither the trainer nor its accelerator. So the method is wrapped on the class.
    """

    def __init__(self, model: Any, optimizer: Any, monitor: Monitor) -> None:
        # Weak, because train() may raise and never call the callback again.
        self._model = weakref.ref(model)
        self._optimizer = weakref.ref(optimizer)
        self._monitor = weakref.ref(monitor)
        if _is_deepspeeds(optimizer):  # The engine clips instead.
            self._wrapper = patches.deepspeed_clipping(self._in_engine)
        else:
            self._wrapper = patches.accelerate_clipping(self._in_accelerator)

    def remove(self) -> None:
        self._wrapper.remove()

    def _in_accelerator(
        self, clip: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._optimizer() in accelerator._optimizers:
            self._capture()
        return clip(accelerator, *args, **kwargs)

    def _in_engine(self, clip: Callable[[Any], Any], engine: Any) -> Any:
        if engine.module is self._model():
            self._capture()
        return clip(engine)

    def _capture(self) -> None:
        monitor = self._monitor()
        if monitor is not None:
            monitor.capture_grads()
