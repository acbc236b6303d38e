"""A callback for OLMo-core's ``Trainer``."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
from olmo_core.train.callbacks import Callback, CheckpointerCallback
from olmo_core.train.common import TRAIN_CE_LOSS_METRIC

from shardscope.core.layout import UnsupportedLayout
from shardscope.integrations.base import Integration, warn_on_rank_0
from shardscope.monitor import log_trainers_loss


class _Sealed:
    """Carries a callback, and so its options, to its copy. OLMo-core cannot look inside it."""

    def __init__(self, callback: ShardscopeCallback) -> None:
        self.callback = callback


@dataclasses.dataclass(init=False, eq=False)
class ShardscopeCallback(Integration, Callback):  # type: ignore[misc]
    """Watches the model while it trains. It takes the options of :func:`shardscope.watch`.

    The steps' numbers are the trainer's own, and ``logdir`` defaults to ``shardscope`` in its
    ``save_folder``. The options are in no config or checkpoint, since one may be a secret.
    """

    _copy_of: Any = dataclasses.field(default=None, repr=False)
    """``Config.merge`` builds each callback anew from its fields, and this is the only one."""

    def __init__(self, *, _copy_of: _Sealed | None = None, **options: Any) -> None:
        if _copy_of is not None:
            _copy_of.callback._never_watched.cancel()
            options = {**_copy_of.callback._given_options, **options}
        super().__init__(
            options, "no fit() has used ShardscopeCallback; add it with with_callback(name, ...)"
        )
        self._given_options: dict[str, Any] = options
        self._copy_of = _Sealed(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardscopeCallback:
        """``with_callback`` copies the callbacks, whose options may hold what cannot be copied."""
        return type(self)(_copy_of=self._copy_of)

    def pre_train(self) -> None:
        module = self.trainer.train_module
        optimizer = getattr(module, "optim", None)
        if not (isinstance(optimizer, torch.optim.Optimizer) and hasattr(module, "model")):
            problem = (
                f"OLMo-core's {type(module).__name__} is not supported; a train module needs one"
                " model, and one torch.optim optimizer as optim"
            )
            self._train_unwatched(UnsupportedLayout(problem))
            return
        self._start_monitor(
            module.model,
            optimizer,
            logdir=self._options.get("logdir") or _log_folder(self.trainer),
            start_step=self.step,
            get_step=lambda: self.step,
        )

    def pre_optim_step(self) -> None:
        # OLMo-core's loss is the mean of this over all ranks, and so is a scalar.
        loss = self.trainer.get_metric(TRAIN_CE_LOSS_METRIC)
        if self.monitor is not None and loss is not None:
            log_trainers_loss(self.monitor, lambda: loss)

    def post_step(self) -> None:
        if not self._should_stop():
            return
        # A cancelled run saves a last checkpoint, which a restart would load even if it is NaN.
        # Disabling the checkpointer would also keep it from finishing a save that is under way.
        for callback in self.trainer.callbacks.values():
            if isinstance(callback, CheckpointerCallback):
                callback._latest_checkpoint_step = self.step
        self.trainer.cancel_run("shardscope has raised an alert of stop_on", no_sync=True)

    def close(self) -> None:
        self._close_monitor()


def _log_folder(trainer: Any) -> str:
    """OLMo-core has its own clients for buckets, so fsspec may lack one for the save folder."""
    protocol, is_url, _ = trainer.save_folder.partition("://")
    if is_url:
        try:
            import fsspec

            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            folder = os.path.join(trainer.work_dir, "shardscope")
            warn_on_rank_0(
                f"the run is stored in {folder}, since fsspec cannot write to save_folder"
                f" ({error}); choose another place with logdir="
            )
            return folder
    return f"{trainer.save_folder}/shardscope"
