"""``keep_inputs=True``: copy the first stage's arguments to the host, in case an alert follows."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.activations.hooks import attach_pre_hook
from shardscope.capture.context import Context, Extension
from shardscope.capture.modes.base import Read
from shardscope.capture.step.deferred import Deferred
from shardscope.capture.step.state import Step
from shardscope.core import inputs
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks.attachments import MethodHook, Removable
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.outputs import Found, named_tensors
from shardscope_hooks.tensors import Unmeasurable

_OF_TOKEN_IDS = (torch.int64, torch.int32)
_BEYOND_MICROBATCH = f"a microbatch's inputs are kept up to {inputs.MICROBATCH_BYTES >> 20} MiB"
_BEYOND_STEP = f"a step's inputs are kept up to {inputs.STEP_BYTES >> 20} MiB on each rank"
_UNDER_NO_GRAD = "the model was called under no_grad"
_TOO_MANY = f"only {inputs.MOST_ARGUMENTS} tensors of a microbatch are kept"


class InputKeeper(Extension):
    is_essential = False
    hooks_modules = True

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return context.options.keep_inputs and context.names[0].stage == 0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._root = context.frameworks.chunks[0].nodes[0]
        self._parameters = _positional_parameters(self._root.module)
        self._handle = context.switch.register(self)
        self._bytes_in_step = 0

    def attach(self) -> Iterator[Removable]:
        if self._root.can_be_hooked:
            yield attach_pre_hook(self.context, self._root, MethodHook(self._see_call))

    def post_step(self, step: Step) -> None:
        self._bytes_in_step = 0

    def _see_call(self, module: Any, args: Any, kwargs: Any, _: None) -> None:
        if torch.compiler.is_compiling():
            if compiled.should_trace(self._handle, module.training):
                for name, tensor in self._arguments(args, kwargs):
                    found = [(name, tensor.detach())]
                    compiled.trace_tensors(self._handle, found, module.training)
        elif not self.context.mode.is_idle():
            with self.context.messages.guard("a hook failed"):
                for name, tensor in self._arguments(args or (), kwargs or {}):
                    self._emit(name, tensor)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        if not self.context.mode.is_idle():
            with self.context.messages.guard("a hook failed"):
                self._emit(call.name, call.tensor)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        """A call's tensors by name. Integers come first, so that the limits cost no token ids."""
        by_name = {}
        for place, value in enumerate(args):
            name = self._parameters[place] if place < len(self._parameters) else f"args.{place}"
            by_name[name] = value
        found = named_tensors({**by_name, **kwargs})
        integers = [item for item in found if item[1].dtype in _OF_TOKEN_IDS]
        return integers + [item for item in found if item[1].dtype not in _OF_TOKEN_IDS]

    def _emit(self, name: str, tensor: torch.Tensor) -> None:
        if not private.in_backward():  # Otherwise a checkpoint is running the root again.
            read = functools.partial(_readable, tensor)
            self.context.mode.emit_copy(read, functools.partial(self._keep, name))

    def _keep(self, name: str, read: Read) -> None:
        context, forward = self.context, self.context.loop.calls.root_pass
        if forward is None or context.steps.is_idle or context.is_off() or name in forward.inputs:
            return
        # Rollouts would use up the limit. A frozen first stage may train under no_grad, though.
        if not (forward.is_grad_enabled or context.layout.may_have_pp):
            forward.inputs[""] = _UNDER_NO_GRAD
            return
        interval = context.steps.interval()
        if not interval.is_recorded:
            return
        if len(forward.inputs) >= inputs.MOST_ARGUMENTS:
            forward.inputs["..."] = _TOO_MANY
            return
        copies = [kept for kept in forward.inputs.values() if isinstance(kept, HostCopy)]
        try:
            with private.outside_dispatch_modes():
                values = read()
                if values.nbytes + sum(kept.nbytes for kept in copies) > inputs.MICROBATCH_BYTES:
                    raise Unmeasurable(_BEYOND_MICROBATCH)
                if values.nbytes + self._bytes_in_step > inputs.STEP_BYTES:
                    raise Unmeasurable(_BEYOND_STEP)
                copy = forward.inputs[name] = HostCopy(values)
        except Unmeasurable as error:
            forward.inputs[name] = str(error)
            return
        self._bytes_in_step += values.nbytes
        interval.defer(Deferred([copy], lambda result: None), values.nbytes)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    local = local_part(tensor)
    if local.is_nested or local.is_quantized or local.layout is not torch.strided:
        raise Unmeasurable("it is a sparse, nested or quantised tensor")
    if local.numel() * local.itemsize > inputs.MICROBATCH_BYTES:
        raise Unmeasurable(_BEYOND_MICROBATCH)
    values = tensors.plain(local)
    tensors.require_values(values)
    return values.detach()


def _positional_parameters(module: torch.nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError, AttributeError):  # A scripted module has no signature.
        return []
    return [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
