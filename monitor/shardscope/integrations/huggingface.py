"""A callback for ``transformers.Trainer``. It needs ``shardscope[huggingface]``."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from transformers import TrainerCallback

from shardscope.integrations.arguments import checked
from shardscope.monitor import Monitor, watch
from shardscope_hooks.attachments import FunctionWrapper


class ShardscopeCallback(TrainerCallback):
    """Watches the model while it trains. It takes the options of :func:`shardscope.watch`.

    ``logdir``, ``start_step`` and ``grad_scale`` default to the trainer's own.
    """

    def __init__(self, **options: Any) -> None:
        self._options = checked(options)
        self._clipping: _BeforeClipping | None = None
        self.monitor: Monitor | None = None
        """Set once training has begun."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()  # An earlier train() may have ended in an exception.
        if args.n_gpu > 1:  # Callbacks are given the model without that wrapper.
            raise ValueError(
                f"the trainer runs {args.n_gpu} GPUs with nn.DataParallel, which is not supported;"
                " launch it with torchrun, or make only one GPU visible"
            )
        optimizer = kwargs["optimizer"]
        defaults = {
            "logdir": _log_folder(args),
            "start_step": state.global_step,
            "grad_scale": getattr(optimizer, "scaler", None),
        }
        self.monitor = watch(kwargs["model"], optimizer, **{**defaults, **self._options})
        self._clipping = _BeforeClipping(kwargs["model"], optimizer, self.monitor)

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
        if type(optimizer).__name__ == "DeepSpeedOptimizerWrapper":  # The engine clips instead.
            engine_class = sys.modules["deepspeed"].DeepSpeedEngine
            self._wrapper = FunctionWrapper(engine_class, "clip_fp32_gradients", self._in_engine)
        else:
            self._wrapper = FunctionWrapper(Accelerator, "clip_grad_norm_", self._in_accelerator)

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
