"""A callback for ``transformers.Trainer``. It needs ``shardscope[huggingface]``."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from shardscope.integrations.arguments import checked
from shardscope.monitor import Monitor, watch
from shardscope_hooks.attachments import MethodWrapper


class ShardscopeCallback(TrainerCallback):
    """Watches the model while it trains. It takes the options of :func:`shardscope.watch`.

    ``logdir``, ``start_step`` and ``grad_scale`` default to the trainer's own.
    """

    def __init__(self, **options: Any) -> None:
        self._options = checked(options)
        self._clipping: MethodWrapper | None = None
        self.monitor: Monitor | None = None
        """Set once training has begun."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()  # An earlier train() may have ended in an exception.
        trainer, optimizer = _calling_trainer(), kwargs["optimizer"]
        defaults = {
            "logdir": _log_folder(args),
            "start_step": state.global_step,
            "grad_scale": getattr(optimizer, "scaler", None),
        }
        model = kwargs["model"] if trainer is None else trainer.model_wrapped
        monitor = self.monitor = watch(model, optimizer, **{**defaults, **self._options})

        def clip(method: Callable[..., Any], *clip_args: Any, **clip_kwargs: Any) -> Any:
            monitor.capture_grads()
            return method(*clip_args, **clip_kwargs)

        # The last event before the optimizer's step comes after clipping.
        if trainer is not None:
            self._clipping = MethodWrapper(trainer.accelerator, "clip_grad_norm_", clip)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._clipping is not None:
            self._clipping.remove()
            self._clipping = None
        if self.monitor is not None:
            self.monitor.close()


def _log_folder(args: Any) -> str:
    """Where the trainer's own TensorBoard callback writes, or the parent of its dated folders."""
    named = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
    return str(named or os.path.join(args.output_dir, "runs"))


def _calling_trainer() -> Any:
    """Callbacks are not given the trainer, but it is what calls them."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
