"""A run of our own in Weights & Biases, beside the trainer's."""

from __future__ import annotations

import os
from typing import Any

import wandb

from shardscope.core.report import Alert
from shardscope.sinks.loggers import Start
from shardscope.sinks.notify import as_chat_text

_STEP, _PICTURE = "step", "model/picture"
_OF_THE_TRAINERS_RUN = (
    "WANDB_SERVICE",
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
)
"""Environment variables that would make this process join the trainer's run."""


class Client:
    def __init__(self, start: Start, run_id: str) -> None:
        for name in _OF_THE_TRAINERS_RUN:
            os.environ.pop(name, None)
        trainer = dict(start.trainer_run)
        name = trainer.pop("name", start.run.name)
        folder = trainer.pop("dir", os.environ.get("WANDB_DIR", "."))
        if os.path.exists(os.path.join(folder, "wandb", "wandb-resume.json")):
            # Any run that ends in this folder deletes the file by which the trainer's resumes.
            folder = os.path.join(folder, "wandb", "shardscope")
        os.makedirs(folder, exist_ok=True)
        # This process is not the job, so nothing about it is recorded.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            symlink=False,
            quiet=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            **trainer,
        )
        is_offline = trainer.get("mode", os.environ.get("WANDB_MODE")) == "offline"
        self._run = wandb.init(
            id=f"shardscope-{run_id}",
            name=f"{name} (shardscope)",
            job_type="shardscope",
            dir=folder,
            resume=None if is_offline else "allow",
            settings=settings,
        )
        # W&B's own step can only rise, and a resumed job repeats steps. So charts go by this one.
        self._run.define_metric(_STEP, hidden=True)
        self._run.define_metric("*", step_metric=_STEP)
        self._lowest_step = self._run.step
        self._alert_text: dict[str, str] = {}

    def alert(self, alerts: list[Alert]) -> None:
        self._alert_text = {"alerts/text": "\n".join(map(str, alerts))}
        for alert in alerts:
            if not alert.handled:
                title = as_chat_text(f"shardscope: {alert.rule}"[:40])[:63]
                self._run.alert(title, as_chat_text(str(alert))[:4000], wandb.AlertLevel.WARN)

    def log(self, step: int, wall_time: float, values: dict[str, float], image: Any) -> None:
        data: dict[str, Any] = {_STEP: step, **values, **self._alert_text}
        if image is not None:
            data[_PICTURE] = wandb.Image(image)
        position = max(step, self._lowest_step)
        self._lowest_step, self._alert_text = position + 1, {}
        self._run.log(data, step=position, commit=True)

    def finish(self, image: Any, has_failed: bool) -> None:
        if image is not None:
            self._run.summary[_PICTURE] = wandb.Image(image)
        self._run.finish(exit_code=int(has_failed))
