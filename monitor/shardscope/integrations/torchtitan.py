"""Watch the model that torchtitan's ``Trainer`` trains."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardscope.adapters.base import is_a
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.core.layout import UnsupportedLayout
from shardscope.integrations.base import Integration
from shardscope.monitor import log_trainers_loss
from shardscope_hooks.attachments import MethodWrapper


def watch_trainer(trainer: Any, **options: Any) -> TrainerWatcher:
    """Watch the coming ``trainer.train()``, with the options of ``watch``. Call this on every rank.

    The steps' numbers are torchtitan's own, and ``logdir`` defaults to ``shardscope`` in its
    TensorBoard folder. Its loss is logged as ``model/loss``. A second call replaces the first.

    Raises:
        TypeError: There is no such option, or ``trainer`` is not a built ``Trainer``.
    """
    if not is_a(trainer, "Trainer", package="torchtitan"):
        raise TypeError(
            "watch_trainer() needs torchtitan's Trainer, as config.build() returns it, but got a"
            f" {type(trainer).__qualname__}"
        )
    return TrainerWatcher(trainer, options)


class TrainerWatcher(Integration):
    """Wraps four methods of one trainer, which has no callbacks."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        super().__init__(options, "watch_trainer() was called, but the trainer never took a step")
        earlier = vars(trainer).get("_shardscope_watcher")
        if earlier is not None:
            earlier._uninstall()
        trainer._shardscope_watcher = self
        self._trainer = trainer
        self._has_started = False
        self._step = 0
        """torchtitan's number for the latest step that has begun."""
        # From 0.4 on, an engine holds the model. Before that, the trainer itself does.
        self._has_engine = hasattr(trainer, "engine")
        self._engine = trainer.engine if self._has_engine else trainer
        forward_backward = "forward_backward" if self._has_engine else "forward_backward_step"
        self._wrappers = [
            MethodWrapper(trainer, "train", self._train),
            MethodWrapper(trainer, "train_step", self._train_step),
            MethodWrapper(trainer, "should_continue_training", self._should_continue),
            MethodWrapper(self._engine, forward_backward, self._forward_backward),
        ]

    def _uninstall(self) -> None:
        self._never_watched.cancel()
        self._close_monitor()
        for wrapper in self._wrappers:
            wrapper.remove()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._never_watched.cancel()  # A run that is complete already takes no step.
        self._has_started = False
        try:
            return train(*args, **kwargs)
        finally:
            self._close_monitor()

    def _train_step(self, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._has_engine:
            self._step = self._engine.num_completed_steps + 1
        else:
            self._step = self._trainer.step
        if not self._has_started:  # No earlier, because train() loads the checkpoint.
            self._has_started = True
            self._start()
        return train_step(*args, **kwargs)

    def _start(self) -> None:
        engine, config = self._engine, self._trainer.config
        if config.debug.spmd_typechecking:
            problem = "debug.spmd_typechecking refuses the monitor's own operations; switch it off"
            self._train_unwatched(UnsupportedLayout(problem))
            return
        self._start_monitor(
            # Only its schedule knows the order of a pipeline's stages.
            engine.pp_schedule if self._parallelism().pp_enabled else engine.model_parts,
            engine.optim.optimizers if self._has_engine else engine.optimizers,
            logdir=os.path.join(config.dump_folder, config.metrics.save_tb_folder, "shardscope"),
            start_step=self._step - 1,
            get_step=lambda: self._step,
        )

    def _should_continue(self, should_continue: Callable[[], bool]) -> bool:
        if self._has_started and self._should_stop():
            return False
        return should_continue()

    def _forward_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        has_loss = not self._parallelism().pp_enabled or self._engine.pp_has_last_stage
        if self.monitor is not None and has_loss:
            log_trainers_loss(self.monitor, lambda: self._loss(result))
        return result

    def _loss(self, result: Any) -> torch.Tensor:
        """The step's loss is the sum of all calls' shares on all ranks, but a scalar is their mean.

        So each share is multiplied by how many there are.
        """
        parallelism = self._parallelism()
        shares: int = parallelism.dp_replicate * parallelism.dp_shard * parallelism.cp
        if self._has_engine:
            share = result.loss
        else:
            share = result
            shares *= self._trainer.gradient_accumulation_steps
        return local_part(share.detach()) * shares

    def _parallelism(self) -> Any:
        return self._engine.parallelism_context if self._has_engine else self._engine.parallel_dims
