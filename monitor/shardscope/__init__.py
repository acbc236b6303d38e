"""Exact per-layer statistics of a model that trains across many devices.

    monitor = shardscope.watch(model, optimizer, logdir="runs/gpt")   # on every rank

Names are loaded on first use, so that the command line and TensorBoard start without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardscope.core.report import Alert, Report
    from shardscope.group import ProcessGroup
    from shardscope.monitor import Monitor, watch
    from shardscope.run import Run, load

__version__ = "0.2.0"
__all__ = ["Alert", "Monitor", "ProcessGroup", "Report", "Run", "load", "watch"]

_HOMES = {
    "Alert": "core.report",
    "Monitor": "monitor",
    "ProcessGroup": "group",
    "Report": "core.report",
    "Run": "run",
    "load": "run",
    "watch": "monitor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardscope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
