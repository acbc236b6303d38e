"""What the user gives the monitor by hand: tensors to observe, and scalars."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Collection, Mapping

import torch

from shardscope.adapters.model import Chunk
from shardscope.adapters.torch.dtensor_placements import is_partial, local_part
from shardscope.capture.graph_probes import capture_call, capture_compiled
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.probes import Probe
from shardscope.capture.sites import Site
from shardscope.capture.step import Interval, Miss
from shardscope.capture.tape import NO_KERNEL, Tape
from shardscope.core import kinds
from shardscope.core.placement import Placement, ShardingInfo
from shardscope.core.report import ALL_TOTALS
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks.buffers import HostCopy

# Compiled code cannot make a probe, so it passes on a tag that says which to make.
PLACEMENT_TAGS = (None, *Placement)
_SCALAR_TAG = len(PLACEMENT_TAGS)


class ByHand:
    def __init__(
        self, context: ProbeContext, chunk: Chunk, stage: int, module_names: Collection[str]
    ) -> None:
        self._context = context
        self._chunk = chunk
        self._stage = stage
        self._module_names = module_names
        self._root = chunk.nodes[0].reference
        self._probes: dict[str, Probe] = {}
        self._given_names: set[str] = set()
        self._handle = compiled.register(self, context.device)

    def observe(self, name: str, tensor: torch.Tensor, placement: Placement | None) -> None:
        if name in self._module_names:
            raise ValueError(f"observe({name!r}) has the name of a module; choose another")
        context = self._context
        if torch.compiler.is_compiling():
            root = self._root()
            is_training = root is None or root.training
            if compiled.should_trace(is_training):
                tag = PLACEMENT_TAGS.index(placement)
                compiled.trace_tensors(self._handle, [(name, tensor)], is_training, tag=tag)
        elif context.steps.tape is not None or not context.steps.is_idle:
            probe, found = self._probe(name, placement), [("", tensor)]
            try:
                if context.steps.tape is None:
                    probe.see(found, self._chunk.root)
                else:
                    capture_call(probe, context.steps.tape, found, self._chunk.root, None)
            except Exception as error:
                context.fault(error)

    def scalar(self, name: str, value: float | torch.Tensor) -> None:
        _check_scalar(name, value)
        if torch.compiler.is_compiling():
            if compiled.should_trace(is_training=True):
                # A product, because making a tensor of a number would recompile for each value.
                one = torch.ones((), dtype=torch.float64, device="cpu")
                tensor = value.detach() if isinstance(value, torch.Tensor) else one * value
                compiled.trace_tensors(self._handle, [(name, tensor)], True, tag=_SCALAR_TAG)
        else:
            self._given_names.add(name)
            self._add_scalar(name, value, is_partial(value))

    def scalar_unless_given(self, name: str, get_value: Callable[[], torch.Tensor]) -> None:
        """A trainer's own value, for a user who gives none under that name."""
        if name not in self._given_names and not self._context.steps.is_idle:
            with self._context.messages.guard(f"the trainer's {name} could not be read"):
                value = get_value()
                self._add_scalar(name, value, is_partial(value))

    def add_to_updated_step(self, scalars: Mapping[str, Callable[[], object]]) -> None:
        """For a step that is being kept open. Each function gives a value, or None for none."""
        interval = self._context.steps.updated_interval()
        if interval is None or kinds.SCALAR not in interval.kinds:
            return
        for name, get_value in scalars.items():
            with self._context.messages.guard(f"the trainer's {name} could not be read"):
                value = get_value()
                if value is not None:
                    _check_scalar(name, value)
                    self._record_scalar(interval, name, value, is_partial(value))

    @property
    def probes(self) -> list[Probe]:
        return list(self._probes.values())

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        if call.tag == _SCALAR_TAG:
            self._given_names.add(call.name)
            self._add_scalar(call.name, call.tensor, compiled.PARTIAL in call.mesh_placements)
            return
        probe, tape = self._probe(call.name, PLACEMENT_TAGS[call.tag]), self._context.steps.tape
        try:
            if tape is None:
                probe.run_compiled(call._replace(name=""))
            else:
                capture_compiled(probe, tape, call._replace(name=""))
        except Exception as error:
            self._context.fault(error)

    def _probe(self, name: str, placement: Placement | None) -> Probe:
        if name not in self._probes:
            site = Site(kinds.ACTIVATION, name, self._chunk.index, self._stage, placement=placement)
            self._probes[name] = Probe(self._context, self._chunk, site)
        if placement is not self._probes[name].site.placement:
            raise ValueError(
                f"observe({name!r}) was given another placement before; use one name for each"
            )
        return self._probes[name]

    def _add_scalar(self, name: str, value: object, is_partial_sum: bool) -> None:
        context = self._context
        if private.in_backward():  # A checkpoint's replay would give it a second time.
            return
        if context.steps.tape is not None:
            self._capture_scalar(context.steps.tape, name, value, is_partial_sum)
            return
        if context.steps.is_idle or context.is_off():
            return
        interval = context.steps.interval()
        if kinds.SCALAR in interval.kinds:
            self._record_scalar(interval, name, value, is_partial_sum)

    def _capture_scalar(self, tape: Tape, name: str, value: object, is_partial_sum: bool) -> None:
        try:
            if not isinstance(value, torch.Tensor):
                raise tensors.Unmeasurable("a replay cannot repeat a number; pass a tensor")
            if tape.buffer is None:
                raise tensors.Unmeasurable(NO_KERNEL)
            kept = tape.buffer.keep(tensors.plain(local_part(value)))
            tape.actions.append(functools.partial(self._add_scalar, name, kept, is_partial_sum))
        except tensors.Unmeasurable as error:
            self._context.messages.warn(f"scalar({name!r}) is left out of a CUDA graph: {error}")
        except Exception as error:
            self._context.fault(error)

    def _record_scalar(
        self, interval: Interval, name: str, value: object, is_partial_sum: bool
    ) -> None:
        context = self._context
        row = context.meter.rows.scalar_row(name)
        try:
            if is_partial_sum:
                raise tensors.Unmeasurable("it is a partial sum; pass its full_tensor()")
            interval.scalars.append((row, _on_host(value)))
        except tensors.Unmeasurable as error:
            context.meter.rows.revise(row, ShardingInfo(withheld_because=str(error)))
        except Exception as error:
            context.meter.rows.set_reason(row, f"reading it raised {type(error).__name__}")
            interval.misses.add(Miss(row, ()))
            context.fault(error)


def _check_scalar(name: object, value: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"scalar() needs a name first, such as 'loss', but got {name!r}")
    if name in ALL_TOTALS:
        raise ValueError(f"scalar({name!r}) has the name of one of the totals; choose another")
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, numbers.Real):
            raise ValueError(
                f"scalar({name!r}) needs a number or a 0-dim tensor, but got a"
                f" {type(value).__name__}"
            )
    elif value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"scalar({name!r}) needs one real number, but got a {tensors.dtype_name(value)} tensor"
            f" of shape {tuple(value.shape)}; reduce it first, or pass it to observe()"
        )


def _on_host(value: object) -> float | HostCopy:
    if not isinstance(value, torch.Tensor):
        return float(value)  # type: ignore[arg-type]
    with private.outside_dispatch_modes():
        tensors.require_readable_now(value)
        return HostCopy(tensors.plain(local_part(value)))
