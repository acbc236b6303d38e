"""Watch the model that Megatron-LM's ``pretrain()`` trains."""

from __future__ import annotations

import atexit
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from shardscope import patches
from shardscope.adapters.base import named_arguments
from shardscope.core.messages import logger
from shardscope.integrations.base import Integration, check_option_names
from shardscope.monitor import Monitor, scalars_after_update
from shardscope_hooks.attachments import Removable

# The functions' signatures cannot be asked for these, since others may have wrapped them.
_TRAIN_ARGUMENTS = ("forward_step_func", "model", "optimizer")
_TRAIN_STEP_ARGUMENTS = ("forward_step_func", "data_iterator", "model", "optimizer")
_MAIN_LOSS = "lm loss"
_installed: list[PretrainWatcher] = []
"""The latest watcher, which is kept alive here since the user need not keep it."""


def watch_pretrain(**options: Any) -> PretrainWatcher:
    """Watch the coming ``pretrain()``, with the options of ``watch``. Call this on every rank.

    ``logdir`` and the steps' numbers default to Megatron's own. Its loss and learning rate are
    logged as ``model/loss`` and ``model/learning_rate``. ``stop_on`` lists the rules whose alerts
    end the job, without a new checkpoint. A second call replaces the first.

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


class MegatronIntegration(Integration):
    """What the loops of Megatron-LM and Megatron-Bridge share: step numbers, and how they stop."""

    def __init__(self, options: Mapping[str, Any], if_unused: str) -> None:
        super().__init__(options, if_unused)
        self._step = 0
        """Megatron's number for the latest iteration that has begun."""
        atexit.register(_let_warnings_through)  # It runs before the warning that says if_unused.

    def _watch_loop(
        self, model: Any, optimizer: Any, logdir: str | None, steps_done: int
    ) -> Monitor | None:
        _let_warnings_through()
        self._step = steps_done
        defaults = {"logdir": logdir, "start_step": steps_done, "get_step": lambda: self._step}
        return self._start_monitor(model, optimizer, **defaults)

    def _patch_exit(self, loop: Any) -> list[Removable]:
        """Have the ``train`` of this Python module ask after each step whether to stop."""
        if not self._stop_on:
            return []
        return [patches.megatron_exit_decision(loop, self._decide_exit)]

    def _decide_exit(self, save_and_decide: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return True to stop, in place of the function that would save this step's checkpoint.

        The loop then waits for asynchronous saves, closes its loggers and calls ``sys.exit``.
        """
        if not self._should_stop():
            return save_and_decide(*args, **kwargs)
        self._close_monitor()  # During the exit, it would wait only briefly for its writers.
        return True


class PretrainWatcher(MegatronIntegration):
    """Wraps ``train`` and ``train_step`` in Megatron's module, where ``pretrain`` looks them up."""

    def __init__(self, training: Any, options: Mapping[str, Any]) -> None:
        super().__init__(
            options,
            "watch_pretrain() was called, but Megatron-LM's megatron.training.training.train never"
            " ran. With Megatron-Bridge, pass"
            " shardscope.integrations.megatron_bridge.ShardscopeCallback() in"
            " pretrain(callbacks=[...]). In a loop of your own, call"
            " shardscope.watch(model, optimizer)",
        )
        self._training = training
        self._is_training = False
        self._wrappers = patches.megatron_training_loop(training, self._train, self._train_step)
        self._wrappers += self._patch_exit(training)

    def _uninstall(self) -> None:
        self._never_watched.cancel()
        for wrapper in self._wrappers:
            wrapper.remove()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(_TRAIN_ARGUMENTS, args, kwargs)
        logdir, steps_done = _folder_and_steps_done(self._training)
        monitor = self._watch_loop(given["model"], given["optimizer"], logdir, steps_done)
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
            scalars["loss"] = lambda: main_loss(results[0])
            scalars["learning_rate"] = lambda: _learning_rate(self._training, given["optimizer"])
        return results


def _let_warnings_through() -> None:
    """Take Megatron-Bridge's filter off shardscope's logger. By default Bridge gives every logger
    one that drops all warnings, and with them every alert.
    """
    for log_filter in list(logger.filters):
        is_megatrons = getattr(log_filter, "__module__", "").startswith("megatron.")
        if is_megatrons and getattr(log_filter, "__name__", None) == "warning_filter":
            logger.removeFilter(log_filter)


def _folder_and_steps_done(training: Any) -> tuple[str | None, int]:
    if hasattr(training, "get_train_state"):  # From megatron-core 0.21 on.
        folder = training.get_run_config().logger.tensorboard_dir
        return folder or None, training.get_train_state().iteration
    settings = training.get_args()
    return settings.tensorboard_dir or None, settings.iteration


def main_loss(losses: Mapping[str, Any]) -> Any:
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
