"""A run of our own in MLflow, in the trainer's experiment."""

from __future__ import annotations

import json
import os
import re
import zlib
from typing import Any

import mlflow
from mlflow.entities import Metric

from shardscope.core.report import Alert
from shardscope.sinks.loggers import Start

_ID_TAG = "shardscope.id"
_NOT_ALLOWED = re.compile(r"[^\w.\- :/]|(?<=/)[./]|/$")
"""What MLflow refuses in a key, which also has to be a tidy path."""
_MAX_KEY_LENGTH = 250


class Client:
    def __init__(self, start: Start, run_id: str) -> None:
        trainer = start.trainer_run
        self._client = client = mlflow.MlflowClient(trainer.get("tracking_uri"))
        experiment = trainer.get("experiment_id") or self._experiment_from_environment()
        earlier = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run_id}'", max_results=1)
        if earlier:
            self._run = earlier[0].info.run_id
            client.update_run(self._run, status="RUNNING")
        else:
            name = f"{trainer.get('name', start.run.name)} (shardscope)"
            run = client.create_run(experiment, tags={_ID_TAG: run_id}, run_name=name)
            self._run = run.info.run_id
        self._step = start.first_step

    def _experiment_from_environment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def alert(self, alerts: list[Alert]) -> None:
        text = json.dumps([alert.as_dict() for alert in alerts], indent=1)
        self._client.log_text(self._run, text, f"alerts/step-{alerts[0].step}.json")

    def log(self, step: int, wall_time: float, values: dict[str, float], image: Any) -> None:
        self._step, milliseconds = step, int(wall_time * 1000)
        metrics = [Metric(_key(tag), value, milliseconds, step) for tag, value in values.items()]
        self._client.log_batch(self._run, metrics, synchronous=True)
        self._log_picture(image)

    def finish(self, image: Any, has_failed: bool) -> None:
        self._client.set_terminated(self._run, "FAILED" if has_failed else "FINISHED")
        self._log_picture(image)

    def _log_picture(self, image: Any) -> None:
        if image is not None:
            self._client.log_image(self._run, image, f"pictures/step-{self._step}.png")


def _key(tag: str) -> str:
    """A tag as a key that MLflow takes. A hash keeps changed names apart, but for the root's."""
    key = tag.replace("(root)", "_root_")
    allowed = _NOT_ALLOWED.sub("_", key)
    if allowed == key and len(key.encode()) <= _MAX_KEY_LENGTH:
        return key
    shortened = allowed.encode(errors="replace")[: _MAX_KEY_LENGTH - 9].decode(errors="ignore")
    return f"{shortened}-{zlib.crc32(tag.encode(errors='replace')):08x}"
