"""Entry points for trainers that own the training loop, where the user cannot call ``watch``.

Each module imports its trainer, calls ``watch`` when training begins, and takes the log folder,
the step number and the loss from the trainer. All take the options of ``watch``.
"""

from __future__ import annotations

import atexit
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from shardscope.core.messages import logger
from shardscope.monitor import watch
from shardscope_hooks.attachments import stand_in


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Catch a misspelt option where it is written, and not once training starts."""
    parameters = inspect.signature(watch).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; choose from {', '.join(known)}")
    return dict(options)


class NeverWatchedWarning:
    """Says at exit that an integration has watched nothing, unless it is cancelled first."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pid = os.getpid()
        atexit.register(self._warn)

    def cancel(self) -> None:
        atexit.unregister(self._warn)

    def __reduce__(self) -> tuple[Any, ...]:
        self.cancel()  # The integration is sent to other processes, which do the training.
        return stand_in(["cancel"])

    def _warn(self) -> None:
        has_failed = hasattr(sys, "last_value")  # Its traceback says why nothing was trained.
        is_first_rank = os.environ.get("RANK", "0") == "0"
        if is_first_rank and os.getpid() == self._pid and not has_failed:
            logger.warning("shardscope: nothing was watched: %s", self._text)
