"""Find where a trainer logs to, so that our run in that logger can stand beside the trainer's."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable, Mapping
from typing import Any

LOGGERS = ("wandb", "mlflow")


def is_installed(logger: str) -> bool:
    spec = importlib.util.find_spec(logger)
    return spec is not None and spec.origin is not None  # A folder of runs may have its name.


def find(logger: str) -> dict[str, str]:
    """Describe the run that this process has in a logger. It only reads, and imports nothing."""
    module: Any = sys.modules.get(logger)
    try:
        found = _in_wandb(module) if logger == "wandb" else _in_mlflow(module)
    except AttributeError:  # It has not been imported, or has no run.
        return {}
    return {key: str(value) for key, value in found.items() if value}


def choose(found: Iterable[Mapping[str, str]]) -> Mapping[str, str]:
    """Pick one of the ranks' runs. Trainers often give all ranks but one a disabled run."""
    return max(found, key=lambda run: (run.get("mode") != "disabled" and len(run), len(run)))


def _in_wandb(wandb: Any) -> dict[str, object]:
    settings = wandb.run.settings
    return {
        "name": settings.run_name,
        "dir": settings.root_dir,
        "project": settings.project,
        "entity": settings.entity,
        "run_group": settings.run_group,
        "base_url": settings.base_url,
        "mode": "online" if settings.mode == "shared" else settings.mode,
    }


def _in_mlflow(mlflow: Any) -> dict[str, object]:
    found = {"tracking_uri": mlflow.is_tracking_uri_set() and mlflow.get_tracking_uri()}
    run = mlflow.active_run()
    if run is not None:
        found |= {"experiment_id": run.info.experiment_id, "name": run.info.run_name}
    return found
