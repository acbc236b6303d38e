"""A callback for Megatron-Bridge's ``pretrain()`` and ``finetune()``."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from megatron.bridge.training.callbacks import Callback

from shardscope.integrations.megatron import MegatronIntegration, main_loss
from shardscope.monitor import scalars_after_update
from shardscope_hooks.attachments import Removable


class ShardscopeCallback(MegatronIntegration, Callback):  # type: ignore[misc]
    """Watches the model that Bridge trains. It takes the options of :func:`shardscope.watch`.

    ``logdir`` and the steps' numbers default to Bridge's own. Its loss and learning rate are
    logged as ``model/loss`` and ``model/learning_rate``. ``stop_on`` lists the rules whose alerts
    end the job, without a new checkpoint.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(
            options,
            "no training has used ShardscopeCallback; pass it as pretrain(callbacks=[...])",
        )
        self._patches: list[Removable] = []
        self._open_step = contextlib.ExitStack()
        self._scalars: dict[str, Callable[[], Any]] = {}

    def on_train_start(self, context: Any) -> None:
        self._finish()  # Bridge tells callbacks of no exception, and may restart after one.
        logdir = context.state.cfg.logger.tensorboard_dir or None
        self._watch_loop(context.model, context.optimizer, logdir, context.state.train_state.step)
        self._patches = self._patch_exit(importlib.import_module("megatron.bridge.training.train"))

    def on_train_step_start(self, context: Any) -> None:
        self._step = context.state.train_state.step + 1
        if self.monitor is not None:
            # Bridge averages the loss over all tokens only after the optimizer has stepped.
            self._scalars = self._open_step.enter_context(scalars_after_update(self.monitor))

    def on_train_step_end(self, context: Any) -> None:
        self._scalars["loss"] = lambda: main_loss(context.loss_dict)
        self._scalars["learning_rate"] = lambda: _learning_rate(context.optimizer)
        self._open_step.close()
        self._scalars.clear()  # The functions would keep the model alive.

    def on_train_end(self, context: Any) -> None:
        self._finish()

    def _finish(self) -> None:
        while self._patches:
            self._patches.pop().remove()
        self._open_step.close()
        self._close_monitor()


def _learning_rate(optimizer: Any) -> Any:
    """The learning rate that Bridge logs: that of the last group with no decoupled rate."""
    for group in reversed(optimizer.param_groups):
        if group and not group.get("is_decoupled_lr"):
            return group["lr"]
    return None
