"""``watch``, and the monitor that it returns. Start reading here.

A hook passes a tensor to a kernel, which writes into the open step (``capture``). When the step
ends, a thread brings all ranks' steps together (``exchange``). The logging rank merges them
(``merge``), looks for trouble (``alerts``) and passes on a report (``sinks``). ``startup`` puts
these parts together.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch

from shardscope.capture.activations.observe import ObservedTensors
from shardscope.capture.configuration import Configuration
from shardscope.capture.context import Context
from shardscope.capture.extensions.observed_attention import ObservedAttention
from shardscope.capture.extensions.routing import Routers
from shardscope.capture.extensions.scalars import Scalars, copy_numbers
from shardscope.capture.loop_hooks import LoopHooks
from shardscope.capture.weights.gradients import WeightGradients
from shardscope.capture.weights.pieces import GradientPieces
from shardscope.core import kinds as kinds_
from shardscope.core import statistics
from shardscope.core.report import Alert, Report
from shardscope.group import ProcessGroup
from shardscope.options import Options, parse_placement
from shardscope.postmortem import verdict
from shardscope.startup.build import Parts, build
from shardscope.storage.trainer_logs import PendingLog
from shardscope_hooks.attachments import stand_in

_EXPLAIN_WAIT = 5.0


def watch(
    model: torch.nn.Module | Iterable[torch.nn.Module],
    optimizer: Any = None,
    *,
    logdir: str | os.PathLike[str] | None = None,
    group: ProcessGroup | None = None,
    every: int | Mapping[str, int] = 1,
    store_every: int = 1,
    start_step: int = 0,
    get_step: Callable[[], int] | None = None,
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
    log_to: str | Iterable[str] | None = None,
    notify: str | Literal[False] | None = None,
    keep_inputs: bool = False,
    timeout: float = 1800,
    strict: bool = False,
) -> Monitor:
    """Log the statistics that one process would give for this model. Call it on every rank.

    Args:
        model: A module, wrapped or not, or a list of this rank's pipeline chunks.
        optimizer: A ``torch.optim``, Megatron or DeepSpeed optimizer, or a list. Its step ends the
            monitor's. Without one, call :meth:`Monitor.step` just before updating weights.
        logdir: Where the logging rank writes; by default a new folder under ``runs/``.
        group: How ranks are arranged; by default it is found from what they hold.
        every: The first step and every multiple of this are measured. ``{kind: n, "*": n}`` gives
            each kind its own.
        store_every: Of the measured steps, store the first, every multiple of this, and those
            around an alert. Rules and ``on_report`` see them all.
        start_step: Steps already done, for a resumed run.
        get_step: Gives the trainer's own number for the step that is ending, in place of counting.
        include: Globs on global names; only these are watched.
        exclude: Globs on global names; these are not.
        kinds: Any of ``activation``, ``activation_grad``, ``weight``, ``weight_grad``, ``input``,
            ``input_grad``, ``update``, ``attention_logit``, ``attention_entropy``, ``expert_load``,
            ``expert_output`` and keys of optimizer state such as ``exp_avg``. By default it is the
            first four, and ``expert_load`` where there are routers.
        stats: The statistics that are drawn as scalar charts.
        charts: Globs for the rows that get scalar charts; by default up to 1,000 rows.
        histograms: Globs for the rows that get histograms. A glob may start with ``kind:``.
        placements: ``{glob: "sharded" | "replicated" | "partial"}`` on the tensor-parallel axis.
            A glob may start with ``kind:``.
        grad_scale: The loss scale, as a number, a callable or a ``GradScaler``.
        grad_reduction: Whether replicas' gradients are averaged (``"mean"``) or added (``"sum"``).
        per_replica: Also log each data-parallel replica as a run of its own.
        alerts: False for none, or ``{rule: False | {threshold: value} | function}``.
        on_report: Called with each step's report, on a background thread of the logging rank.
        log_to: ``"wandb"``, ``"mlflow"`` or both. The charts, scalars and alerts also go there.
        keep_inputs: Store the model's tensor arguments of each alert's microbatch, for
            ``Run.inputs`` and ``shardscope report``. It is training data, so this is opt-in.
        notify: A webhook's URL, which gets a post for each alert that is not handled. By default
            it is ``SHARDSCOPE_NOTIFY`` from the environment, and False is none.
        timeout: Seconds that the monitor waits for another rank.
        strict: Raise the monitor's own run-time faults instead of logging them.

    Raises:
        ValueError: On every rank, if an option is bad or ranks disagree.
        OSError: On every rank, if ``logdir`` is unusable or the ranks cannot connect.
    """
    return Monitor(build(dict(locals())))


class Monitor:
    """Watches one model on one rank. Made by :func:`watch`; usable as a context manager."""

    def __init__(self, parts: Parts) -> None:
        self._context: Context | None = parts.context
        """The training thread's side. Closing drops it, so that nothing of the model's is kept."""
        self._options = parts.context.options
        self._threads = parts.threads
        self._publisher = parts.publisher
        self._trainer_logs = parts.trainer_logs
        self._messages = parts.context.messages
        self._logging_rank = parts.context.view.grid.logging_rank

    def __setattr__(self, name: str, value: object) -> None:
        if name != "every" and not name.startswith("_"):
            raise AttributeError(
                f"Monitor.{name} cannot be set; only every can. To change another option, call"
                " configure(), or close() the monitor and call watch() again with start_step="
            )
        super().__setattr__(name, value)

    @property
    def every(self) -> int | Mapping[str, int]:
        """The interval between measured steps, or one for each kind. To set it is to call
        :meth:`configure`.
        """
        every = self._latest_options().every
        return every if isinstance(every, int) else types.MappingProxyType(every)

    @every.setter
    def every(self, every: int | Mapping[str, int]) -> None:
        self.configure(every=every)

    def configure(self, **changes: Any) -> None:
        """Change ``every``, ``kinds``, ``include``, ``exclude`` or ``histograms``, which are as in
        :func:`watch`, from the next step on. Call it on all ranks at the same step. Called from
        another thread, such as ``on_report``'s, it changes all ranks a little later.

        Raises:
            ValueError: The change is bad, or needs hooks that compiled code or a CUDA graph would
                not run. Nothing has changed then.
        """
        if self._context is None:
            self._options = self._options.with_changes(changes)
        else:
            self._context.extension(Configuration).configure(changes)

    def _latest_options(self) -> Options:
        if self._context is None:
            return self._options
        return self._context.extension(Configuration).latest

    def step(self) -> None:
        """End a step. Call it just before updating the weights, if no optimizer was given."""
        if self._context is not None:
            self._context.extension(LoopHooks).manual_step()

    def capture_grads(
        self, parts: Mapping[torch.Tensor, torch.Tensor | None] | None = None
    ) -> None:
        """Take this step's weight gradients now, for example before they are clipped.

        Args:
            parts: For an optimizer that reduces the gradients itself, ``{weight: tensor}`` with the
                reduced pieces that this rank owns: a shard, all of a gradient, or nothing. They
                stand in for ``.grad``. Call this on every rank, as often as there are new pieces.
        """
        if self._context is None:
            return
        if parts is None:
            self._context.mode.gradients_requested(self._context.extension(WeightGradients))
        else:
            self._context.extension(GradientPieces).capture(parts)

    def observe(
        self,
        name: str | torch.nn.Module,
        tensor: torch.Tensor,
        placement: str | None = None,
        *,
        experts: int | None = None,
        bias: torch.Tensor | None = None,
        attention: bool = False,
        mask: torch.Tensor | None = None,
    ) -> None:
        """Record a tensor that no module returns, and its gradient, like an activation.

        With ``experts``, count the choices of a router of your own instead, as ``expert_load``.
        With ``attention``, record the attention kinds of a softmax of your own.

        Args:
            name: For a router or attention, it may be the module that the row is named after.
            tensor: For a router, the chosen experts' numbers in any shape, or a boolean map whose
                last dim is the experts. For attention, the scaled logits ``[..., query, key]``.
            placement: On the tensor-parallel axis. By default the ranks' values show it.
            experts: How many the router chooses from, on all ranks together.
            bias: The router's balancing bias, if it has one.
            attention: Whether the tensor is about to go into an attention's softmax.
            mask: The attention's mask, as for ``scaled_dot_product_attention``: True where a key
                is seen, or numbers that are added to the logits.
        """
        if attention is not False or mask is not None:
            _check_attention_options(attention, experts, bias)
        elif experts is None:
            _check_observed(name, tensor, bias)
        if self._context is None:
            return
        parsed = None if placement is None else parse_placement("placement", placement)
        if isinstance(name, str) and not self._context.late_names.admit(name):
            return
        if attention:
            self._context.extension(ObservedAttention).observe(name, tensor, mask, parsed)
        elif experts is None:
            assert isinstance(name, str)
            self._context.extension(ObservedTensors).observe(name, tensor, parsed)
        else:
            self._context.extension(Routers).observe(name, tensor, experts, bias, parsed)

    def scalar(self, name: str, value: float | torch.Tensor) -> None:
        """Log a number or a 0-dim tensor as ``model/<name>``, without waiting for the device.

        The value is the mean over all calls, on all ranks, in the step that is under way. So call
        it before the optimizer's step.
        """
        if self._context is not None:
            self._context.extension(Scalars).add(name, value)

    def new_alerts(self) -> list[Alert]:
        """Return the alerts that it has not returned before, up to two measured steps ago.

        Ranks that call this at the same steps get the same lists, so they can stop or save
        together. It waits only if the monitor is further behind than those two steps. Once the
        monitor is closed, it returns all that are left.
        """
        due_steps = None if self._context is None else self._context.steps.due_steps
        return self._threads.new_alerts(due_steps)

    def explain(self, pattern: str = "*") -> str:
        """Say how each matching row was merged at the last measured step, on the logging rank."""
        if self._publisher is None:
            return f"Only the logging rank, rank {self._logging_rank}, can explain."
        self._threads.wait_until_merged(_EXPLAIN_WAIT)
        return self._publisher.explain(pattern)

    def flush(self) -> None:
        """Return once each finished step is written or given up."""
        if self._context is not None:
            self._threads.flush()
            self._messages.raise_fault()

    def close(self) -> None:
        """Remove every hook and write what is finished. It runs at exit, and may be repeated."""
        error = sys.exc_info()[1]
        is_failing = error is not None
        if self._context is not None:
            ending = verdict.CLOSED if error is None else verdict.raised(error)
            self._threads.close(ending, is_failing=is_failing)
            self._options, self._context = self._latest_options(), None
        if not is_failing:
            self._messages.raise_fault()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model may keep its monitor, to call observe(). Its copies get one that does nothing.
        methods = ["observe", "scalar", "step", "capture_grads", "configure", "flush", "close"]
        cls, arguments, attributes = stand_in(methods)
        return cls, arguments, {**attributes, "new_alerts": list}


def _check_attention_options(attention: object, experts: object, bias: object) -> None:
    if attention is False:
        raise ValueError("observe() takes mask= only for attention; pass attention=True too")
    if attention is not True:
        raise ValueError(f"observe() needs attention=True or False, but got {attention!r}")
    if experts is not None or bias is not None:
        raise ValueError(
            "observe() takes experts= and bias= only for a router, not with attention=True; pass"
            " an additive bias as mask="
        )


def _check_observed(name: object, tensor: object, bias: object) -> None:
    if isinstance(name, torch.nn.Module) or bias is not None:
        raise ValueError(
            "observe() takes a module only for a router or attention, and bias= only for a router;"
            " pass experts= too, or attention=True"
        )
    if not isinstance(name, str) or not name:
        raise ValueError(f"observe() needs a name first, such as 'loss', but got {name!r}")
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"observe({name!r}) needs a tensor, but got a {type(tensor).__name__}")


def log_trainers_loss(monitor: Monitor, get_loss: Callable[[], torch.Tensor]) -> None:
    """Log an integration's loss as ``model/loss``, unless the user gives a scalar of that name."""
    if monitor._context is not None:
        monitor._context.extension(Scalars).add_unless_given(kinds_.LOSS, get_loss)


def store_trainers_log(monitor: Monitor, logged: Mapping[str, object]) -> None:
    """Store the numbers among what a trainer has logged, under the latest step. Only the logging
    rank's are kept, and tensors are read without waiting for their device.
    """
    context = monitor._context
    if context is None or monitor._trainer_logs is None:
        return
    with context.messages.guard("the trainer's log could not be read"):
        values = copy_numbers(logged)
        if values:
            step = context.steps.next_number() - 1
            monitor._trainer_logs.append(PendingLog(step, time.time(), values))


@contextlib.contextmanager
def scalars_after_update(monitor: Monitor) -> Iterator[dict[str, Callable[[], Any]]]:
    """Let an integration log numbers that its trainer has only after the update.

    A step that ends within the block is kept open until the block does. It then gets the scalars
    that have been put in the dict, each as a function that gives the value, or None for none.
    """
    scalars: dict[str, Callable[[], Any]] = {}
    context = monitor._context
    if context is None:
        yield scalars
        return
    with context.steps.kept_open():
        yield scalars
        context.extension(Scalars).add_after_update(scalars)
