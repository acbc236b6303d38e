"""Watch the model that Megatron-LM's ``pretrain()`` trains."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from shardscope import patches
from shardscope.adapters.base import named_arguments
from shardscope.integrations.base import Integration, check_option_names
from shardscope.monitor import scalars_after_update

# The functions' signatures cannot be asked for these, since others may have wrapped them.
_TRAIN_ARGUMENTS = ("forward_step_func", "model", "optimizer")
_TRAIN_STEP_ARGUMENTS = ("forward_step_func", "data_iterator", "model", "optimizer")
_MAIN_LOSS = "lm loss"
_installed: list[PretrainWatcher] = []
"""The latest watcher, which is kept alive here since the user need not keep it."""


def watch_pretrain(**options: Any) -> PretrainWatcher:
    """Watch the coming ``pretrain()``, with the options of ``watch``. Call this on every rank.

    ``logdir`` and the steps' numbers default to Megatron's own. Its loss and learning rate are
    logged as ``model/loss`` and ``model/learning_rate``. A second call replaces the first.

    Raises:
        ImportError: Megatron-LM's training loop is not installed.
        TypeError: There is no such option.
    """
    check_option_names(options)
    try:
        training = importlib.import_module("megatron.training.training")
    except ImportError as error:
        raise ImportError(
            f"watch_pretrain() needs Megatron-LM's megatron.training ({error}); in a loop of your"
            " own, call shardscope.watch(model, optimizer)"
        ) from error
    while _installed:
        _installed.pop()._uninstall()
    _installed.append(PretrainWatcher(training, options))
    return _installed[0]


class PretrainWatcher(Integration):
    """Wraps ``train`` and ``train_step`` in Megatron's module, where ``pretrain`` looks them up."""

    def __init__(self, training: Any, options: Mapping[str, Any]) -> None:
        super().__init__(
            options,
            "watch_pretrain() was called, but Megatron-LM's megatron.training.training.train never"
            " ran. With another loop, such as Megatron-Bridge's, call"
            " shardscope.watch(model, optimizer)",
        )
        self._training = training
        self._step = 0
        """Megatron's number for the latest iteration that has begun."""
        self._is_training = False
        self._wrappers = patches.megatron_training_loop(training, self._train, self._train_step)

    def _uninstall(self) -> None:
        self._never_watched.cancel()
        for wrapper in self._wrappers:
            wrapper.remove()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(_TRAIN_ARGUMENTS, args, kwargs)
        logdir, self._step = _folder_and_steps_done(self._training)
        defaults = {"logdir": logdir, "start_step": self._step, "get_step": lambda: self._step}
        monitor = self._start_monitor(given["model"], given["optimizer"], **defaults)
        if monitor is None:
            return train(*args, **kwargs)
        self._is_training = True
        try:
            with monitor:
                return train(*args, **kwargs)
        finally:
            self._is_training = False

    def _train_step(self, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.monitor is None or not self._is_training:
            return train_step(*args, **kwargs)
        given = named_arguments(_TRAIN_STEP_ARGUMENTS, args, kwargs)
        iteration = given.get("iteration")
        if iteration is None:  # Before it became an argument.
            iteration = self._training.get_args().curr_iteration
        self._step = iteration + 1
        # Megatron averages the loss over all tokens only after the optimizer has stepped.
        with scalars_after_update(self.monitor) as scalars:
            results = train_step(*args, **kwargs)
            scalars["loss"] = lambda: _main_loss(results[0])
            scalars["learning_rate"] = lambda: _learning_rate(self._training, given["optimizer"])
        return results


def _folder_and_steps_done(training: Any) -> tuple[str | None, int]:
    if hasattr(training, "get_train_state"):  # From megatron-core 0.21 on.
        folder = training.get_run_config().logger.tensorboard_dir
        return folder or None, training.get_train_state().iteration
    settings = training.get_args()
    return settings.tensorboard_dir or None, settings.iteration


def _main_loss(losses: Mapping[str, Any]) -> Any:
    """The language-model loss, or else the first. Only the last pipeline stage has any."""
    if _MAIN_LOSS in losses:
        return losses[_MAIN_LOSS]
    return next(iter(losses.values()), None)


def _learning_rate(training: Any, optimizer: Any) -> Any:
    """The learning rate that Megatron logs: that of the weights with no setting of their own."""
    groups = optimizer.param_groups
    if hasattr(training, "get_canonical_lr_for_logging"):
        return training.get_canonical_lr_for_logging(groups)
    return next((group["lr"] for group in groups if not group.get("is_decoupled_lr")), None)
