"""Entry points for trainers that own the training loop, where the user cannot call ``watch``.

Each module imports its trainer, calls ``watch`` when training begins, and takes the log folder,
the step number and the loss from the trainer. All take the options of ``watch``.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from shardscope.monitor import watch


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Catch a misspelt option where it is written, and not once training starts."""
    parameters = inspect.signature(watch).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; choose from {', '.join(known)}")
    return dict(options)
