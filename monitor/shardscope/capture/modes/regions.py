"""Leave out the calls that torch traces into a region which cannot hold the monitor's operators.

Such a call leaves nothing in the graph. Its rows would then cover only the calls outside the
region, if there are any, so they are withheld.
"""

from __future__ import annotations

from shardscope.capture.rows import RowRegistry
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.patterns import ancestors_of, module_of

_REGION = "torch.cond, scan, vmap, nested_compile_region or the like, where no hook can be compiled"
_REASON = f"it, or the same part of another layer, is called inside {_REGION}"
_ANCESTORS_REASON = (
    f"its attention may be that of a module within it, which is called inside {_REGION}"
)
_KINDS_OF_CALLS = (*kinds.OF_TOKENS, kinds.SCALAR)


def in_any_layer(name: str) -> str:
    """Turn ``layers.3.mlp`` into ``layers.*.mlp``. Dynamo traces only one of identical layers."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


class CallsInRegions:
    """The names that Dynamo has traced inside such a region."""

    def __init__(self, rows: RowRegistry, messages: Messages) -> None:
        self._rows = rows
        self._messages = messages
        self._names: set[str] = set()
        self._ancestors: set[str] = set()
        """An attention call in a region would be taken for one of these modules' own."""
        self._rows_checked = 0

    def add(self, name: str) -> None:
        """Note a module, or a name of the user's, that has been traced inside a region."""
        pattern = in_any_layer(name)
        self._names.add(pattern)
        self._ancestors.update(ancestors_of(pattern))
        self._rows_checked = 0
        self._messages.warn(
            f"the activations of {name} are not measured, nor those of anything else that is called"
            f" inside {_REGION}. Weights and their gradients are measured as usual",
            key=_REGION,
        )

    def withhold_rows(self) -> None:
        """Withhold the rows that these calls would make incomplete or give the wrong name."""
        if not self._names:
            return
        for row in range(self._rows_checked, len(self._rows.index)):
            spec = self._rows.index[row]
            pattern = in_any_layer(module_of(spec.name))
            if spec.kind in _KINDS_OF_CALLS and pattern in self._names:
                self._rows.withhold(row, _REASON)
            elif spec.kind in kinds.ATTENTION and pattern in self._ancestors:
                self._rows.withhold(row, _ANCESTORS_REASON)
        self._rows_checked = len(self._rows.index)
