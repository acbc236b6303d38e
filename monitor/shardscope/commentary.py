"""What the logging rank says of the rows: the start-up line, and what is left out or missing."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core import table as arithmetic
from shardscope.core.messages import Messages, count_of, name_ranks
from shardscope.core.patterns import module_of
from shardscope.handshake import Plan
from shardscope.merge.merger import Merged
from shardscope.options import Options
from shardscope.storage.files import Folder
from shardscope_hooks import columns as c

_BYPASSED = (
    "A module is not seen when it is in eval mode, is run through forward() or a CUDA graph, or"
    " was compiled and run before watch(), which torch.compiler.reset() undoes"
)


class Commentary:
    def __init__(
        self, options: Options, plan: Plan, folder: Folder, messages: Messages, notes: Sequence[str]
    ) -> None:
        self._options = options
        self._layout = plan.layout
        self._modules = plan.modules if {*options.kinds} & {*kinds.FLOWING} else []
        self._folder = folder
        self._messages = messages
        self._notes = notes
        self._started = False
        if plan.strangers:
            messages.warn(
                f"{name_ranks(plan.strangers)} are taken for data-parallel replicas, but have no"
                " weight in common. If they are pipeline stages, build the PipelineStages before"
                " watch(), or pass group=shardscope.ProcessGroup(pp_degree=...)"
            )
        self._left_out: set[tuple[str, str]] = set()

    def on_step(self, merged: Merged, chart_note: str) -> None:
        if not self._started:
            self._started = True
            self._start_up(merged, chart_note)
            self._bypassed_modules(merged)
        self._rows_left_out(merged)
        self._missing_histograms(merged)
        self._unreduced_gradients(merged)

    def silent(self, merged: Merged) -> list[str]:
        """The watched modules that have given no tensor."""
        if not {kinds.ACTIVATION, kinds.ACTIVATION_GRAD} & {*self._options.kinds}:
            return []
        seen = {module_of(spec.name) for spec in merged.specs if spec.kind in kinds.FLOWING}
        return [name for name in self._modules if name not in seen]

    def _start_up(self, merged: Merged, chart_note: str) -> None:
        assumed = sum("assumed" in row.placement for row in merged.rows)
        rows = count_of(len(merged.rows), "row")
        if assumed:
            rows += f" ({assumed:,} assumed sharded; see explain())"
        parts = [str(self._layout), rows, *self._notes, chart_note]
        command = f"tensorboard --logdir {shlex.quote(self._folder.label)}"
        self._messages.inform(f"{'; '.join(filter(None, parts))}. To view: {command}")

    def _bypassed_modules(self, merged: Merged) -> None:
        silent = self.silent(merged)
        if silent and len(silent) == len(self._modules):
            self._messages.warn(
                f"no module's hook has fired, so no activation is logged. {_BYPASSED}"
            )
            return
        trained = {
            spec.name.rpartition(".")[0]
            for spec, row in zip(merged.specs, merged.parts, strict=True)
            if spec.kind == kinds.WEIGHT_GRAD and row[c.SQUARES]
        }
        if missing := [name for name in silent if name in trained]:
            self._messages.warn(
                f"{count_of(len(missing), 'module')} had gradients, but their hooks never fired, so"
                f" their activations are missing: {_some(missing)}. {_BYPASSED}"
            )

    def _rows_left_out(self, merged: Merged) -> None:
        by_reason: dict[str, list[tuple[str, str]]] = {}
        for index in np.flatnonzero(merged.table.rows[:, arithmetic.MISSED]).tolist():
            identity = merged.rows[index][:2]
            if identity not in self._left_out:
                self._left_out.add(identity)
                by_reason.setdefault(merged.why_left_out(index) or "", []).append(identity)
        for reason, rows in by_reason.items():
            totals = [
                f"model/{k}.norm" for k in (kinds.WEIGHT, kinds.WEIGHT_GRAD) if k in dict(rows)
            ]
            also = f", and so {' and '.join(totals)}" if totals else ""
            self._messages.warn(
                f"left out {_some([' '.join(row) for row in rows])}{also}: {reason}."
                " explain() lists every such row",
                key=("left out", reason),
            )

    def _missing_histograms(self, merged: Merged) -> None:
        if not self._options.histograms.patterns:
            return
        wanted = merged.row_of[[index for index, spec in enumerate(merged.specs) if spec.binned]]
        missing = np.setdiff1d(wanted[wanted >= 0], merged.table.binned)
        missing = missing[merged.table.rows[missing, c.COUNT] > 0]
        if len(missing):
            self._messages.warn(
                f"no histogram of {_some([' '.join(merged.rows[i][:2]) for i in missing])} at steps"
                " where the loss is divided by a number, such as a token count, that was not known"
                " when the gradient was binned",
                key="histograms",
            )

    def _unreduced_gradients(self, merged: Merged) -> None:
        uneven = (merged.parts[:, arithmetic.IMBALANCE] != 0) & (merged.row_of >= 0)
        uneven &= merged.parts[:, arithmetic.MISSED] == 0
        specs = (merged.specs[index] for index in np.flatnonzero(uneven).tolist())
        if names := [spec.name for spec in specs if spec.kind == kinds.WEIGHT_GRAD]:
            self._messages.warn(
                f"the gradient of {_some(names)} differs between data-parallel replicas, so what is"
                " logged is not the global loss's; reduce gradients before the step, and check"
                " that group= describes the run",
                key="unreduced",
            )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")
