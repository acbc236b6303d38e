"""``watch``, and the monitor that it returns. Start reading here.

A tensor goes from a probe (``shardscope_hooks``) through a kernel into a table. When the step
ends (``capture``), a background thread brings all ranks' tables together (``exchange``), and the
logging rank merges them (``merge``) and publishes a report (``publisher``).
"""

from __future__ import annotations

import atexit
import dis
import multiprocessing.util
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from shardscope.core import kinds as kinds_
from shardscope.core import statistics
from shardscope.core.report import Report
from shardscope.group import ProcessGroup
from shardscope.options import parse_placement, whole_number
from shardscope.wiring import Wiring, connect
from shardscope_hooks.attachments import stand_in

_EXPLAIN_PATIENCE = 5.0
_HURRY = 9.0  # Seconds that a process which is exiting on an exception waits for other ranks.


def watch(
    model: torch.nn.Module | Iterable[torch.nn.Module],
    optimizer: Any = None,
    *,
    logdir: str | os.PathLike[str] | None = None,
    group: ProcessGroup | None = None,
    every: int = 1,
    start_step: int = 0,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    kinds: str | Iterable[str] = kinds_.DEFAULT,
    stats: str | Iterable[str] = statistics.DEFAULT,
    charts: str | Iterable[str] | None = None,
    histograms: str | Iterable[str] | None = None,
    placements: Mapping[str, str] | None = None,
    grad_scale: float | Callable[[], Any] | torch.amp.GradScaler | None = None,
    grad_reduction: str | None = None,
    per_replica: bool = False,
    alerts: bool | Mapping[str, Any] = True,
    on_report: Callable[[Report], object] | None = None,
    timeout: float = 1800,
    strict: bool = False,
) -> Monitor:
    """Log the statistics that one process would give for this model. Call it on every rank.

    Args:
        model: A module, wrapped or not, or a list of this rank's pipeline chunks.
        optimizer: A ``torch.optim`` or Megatron optimizer, or a list. Its step ends the monitor's.
            Without one, call :meth:`Monitor.step` just before updating the weights.
        logdir: Where the logging rank writes; by default a new folder under ``runs/``.
        group: How ranks are arranged; by default what the model shows.
        every: The first step and every multiple of this are measured.
        start_step: Steps already done, for a resumed run.
        include: Globs on global names; only these are watched.
        exclude: Globs on global names; these are not.
        kinds: Any of ``activation``, ``activation_grad``, ``weight``, ``weight_grad``, ``input``,
            ``input_grad``, ``update``, and keys of optimizer state such as ``exp_avg``.
        stats: The statistics that are drawn as scalar charts.
        charts: Globs for the rows that get scalar charts; by default up to 1,000 rows.
        histograms: Globs for the rows that get histograms. A glob may start with ``kind:``.
        placements: ``{glob: "sharded" | "replicated" | "partial"}`` on the tensor-parallel axis.
            A glob may start with ``kind:``.
        grad_scale: The loss scale, as a number, a callable or a ``GradScaler``.
        grad_reduction: Whether replicas' gradients are averaged (``"mean"``) or added (``"sum"``).
        per_replica: Also log each data-parallel replica as a run of its own.
        alerts: False for none, or ``{rule: False | {threshold: value} | function}``.
        on_report: Called with each step's report, on the logging rank's background thread.
        timeout: Seconds that the monitor waits for another rank.
        strict: Raise the monitor's own run-time faults instead of logging them.

    Raises:
        ValueError: On every rank, if an option is bad or ranks disagree.
        OSError: On every rank, if ``logdir`` is unusable or the ranks cannot connect.
    """
    return Monitor(connect(dict(locals())))


class Monitor:
    """Watches one model on one rank. Made by :func:`watch`; usable as a context manager."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._every = wiring.options.every
        self._pid = os.getpid()
        self._script = _outermost_frame()
        # A child that multiprocessing has forked never runs atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_quietly, exitpriority=0)
        atexit.register(self._close_at_exit)

    @property
    def every(self) -> int:
        """The interval between measured steps. Set it between steps, on all ranks alike."""
        return self._every

    @every.setter
    def every(self, every: int) -> None:
        self._every = whole_number("every", every, 1)
        if capture := self._wiring.capture:
            capture.stepper.set_every(self._every)

    def step(self) -> None:
        """End a step. Call it just before updating the weights, if no optimizer was given."""
        if capture := self._wiring.capture:
            if capture.has_optimizer:
                self._wiring.messages.warn_for_run(
                    "monitor.step() is ignored: the optimizer given to watch() ends each step"
                )
            else:
                capture.stepper.step_now()

    def capture_grads(self) -> None:
        """Take this step's weight gradients now, for example before they are clipped."""
        if capture := self._wiring.capture:
            capture.stepper.capture_grads()

    def observe(self, name: str, tensor: torch.Tensor, placement: str | None = None) -> None:
        """Record a tensor that no module returns, and its gradient, like an activation."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"observe() needs a name first, such as 'loss', but got {name!r}")
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"observe({name!r}) needs a tensor, but got a {type(tensor).__name__}")
        if capture := self._wiring.capture:
            if name in capture.flow.module_names:
                raise ValueError(f"observe({name!r}) has the name of a module; choose another")
            word = None if placement is None else parse_placement("placement", placement)
            capture.flow.observe(name, tensor, word)

    def explain(self, pattern: str = "*") -> str:
        """How each matching row was merged at the last measured step. For the logging rank."""
        publisher = self._wiring.publisher
        if publisher is None:
            return f"Only the logging rank, rank {self._wiring.logging_rank}, can explain."
        self._wait(_EXPLAIN_PATIENCE)
        return publisher.explain(pattern)

    def flush(self) -> None:
        """Return once each finished step is written or given up."""
        if self._wiring.capture:
            self._wait(self._wiring.options.timeout)
            self._wiring.messages.raise_fault()

    def _wait(self, timeout: float) -> None:
        if not any(worker.is_current_thread for worker in self._wiring.workers):
            for worker in self._wiring.workers:
                worker.flush(timeout)

    def close(self) -> None:
        """Remove every hook and write what is finished. It runs at exit, and may be repeated."""
        failing = sys.exc_info()[0] is not None
        self._close(failing)
        if not failing:
            self._wiring.messages.raise_fault()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model may keep its monitor, to call observe(). Its copies get one that does nothing.
        return stand_in(["observe", "step", "capture_grads", "flush", "close"])

    def _close_at_exit(self) -> None:
        # sys.exit() leaves no trace but this: the script's last instruction was not a return.
        frame = self._script
        returned = frame is None or "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        self._close_quietly(cut_short=not returned)

    def _close_quietly(self, cut_short: bool = False) -> None:
        self._close(hasattr(sys, "last_value") or sys.exc_info()[0] is not None, cut_short)
        self._wiring.messages.log_unraised()

    def _close(self, failing: bool, cut_short: bool = False) -> None:
        if self._wiring.capture is None or os.getpid() != self._pid:
            return
        atexit.unregister(self._close_at_exit)
        self._finalizer.cancel()
        self._script = None
        timeout = self._wiring.options.timeout
        self._wiring.close(
            min(timeout, _HURRY) if failing or cut_short else timeout, failing=failing
        )


def _outermost_frame() -> types.FrameType | None:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame
