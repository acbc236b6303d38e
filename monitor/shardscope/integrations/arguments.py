"""What the integrations share."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from shardscope.monitor import watch


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Catch a misspelt option where it is written, and not once training starts."""
    parameters = inspect.signature(watch).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; choose from {', '.join(known)}")
    return dict(options)
