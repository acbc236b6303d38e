"""Read a function that is known to compute attention with a matmul and a softmax.

transformers has dozens of variants of that function, with their own scales, caps, biases and
sinks. So the logits are not computed again. They are followed from the matmul to the softmax, and
read there. Each operation on the way has to be a known one, which also shows the keys that it
hides. After any other, the call is unmeasurable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardscope_hooks.attention import edits
from shardscope_hooks.attention.arguments import of_scores, part_for_scores
from shardscope_hooks.attention.logits import Attention, Describe, Edit
from shardscope_hooks.tensors import Unmeasurable

OBSERVE_LINE = "monitor.observe(self, scores, attention=True, mask=visible)"

_METADATA = {"__get__", "size", "dim"}
_CASTS = {"to", "float", "type", "contiguous"}
_SCALES_AND_CAPS = {"mul", "mul_", "div", "div_", "tanh"}


class LogitTracker(TorchFunctionMode):
    """Follows the logits through one call of the function, and changes no operation.

    ``report`` is called for each softmax, or once at the end if there was none. ``module_sinks``
    are the sinks of the calling module, one for each head, if it has any.
    """

    def __init__(self, report: Callable[[Describe], None], module_sinks: Any) -> None:
        super().__init__()
        self._report = report
        self._module_sinks = module_sinks
        self._has_started = self._has_reported = False
        self._problem = "does not pass the result of its first matmul to one softmax"
        self._latest: torch.Tensor | None = None
        """The tensor on its way to the softmax."""
        self._logits: torch.Tensor | None = None
        """The finished logits, once ``_latest`` is shifted or has a column of sinks."""
        self._largest: torch.Tensor | None = None
        self._masks: list[tuple[Callable[[torch.Tensor], Edit], torch.Tensor]] = []
        self._sinks: torch.Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        try:
            self._see(name, args, kwargs or {}, result)
        except Exception:  # Nothing may reach training, whatever the arguments are.
            self._lose_track(name)
        return result

    def finish(self) -> None:
        """Report the call as unmeasurable if the function has returned without a softmax."""
        if not self._has_reported:
            self._report(self._unmeasurable)

    def _see(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name == "softmax":
            dim = args[1] if len(args) > 1 else kwargs["dim"]
            is_read = dim in (-1, result.dim() - 1) and args[0] is self._latest
            self._report(self._describe if is_read else self._unmeasurable)
            self._has_reported = True
            self._latest = self._logits = None
        elif name == "scaled_dot_product_attention":  # The dispatcher has reported it.
            self._has_reported = True
        elif name == "matmul" and not self._has_started:
            self._has_started = True
            self._latest = result
        elif self._is_among((*args, *kwargs.values())):
            is_metadata = name in _METADATA and not isinstance(result, torch.Tensor)
            if not (is_metadata or self._follow(name, args, kwargs, result)):
                self._lose_track(name)

    def _is_among(self, arguments: Any) -> bool:
        if isinstance(arguments, (tuple, list)):
            return any(map(self._is_among, arguments))
        return self._latest is not None and arguments is self._latest

    def _follow(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> bool:
        """Take in an operation on the logits, and return whether it is a known one."""
        latest = self._latest
        is_first = args[0] is latest
        is_finished = self._logits is not None
        is_over_keys = kwargs.get("dim") == -1

        # These two leave the logits as they are.
        if name == "max" and is_over_keys:
            self._largest = result.values
            return True
        if name == "logsumexp" and self._module_sinks is not None:
            # Scaling the output by sigmoid(logsumexp - sink) equals a softmax with that sink.
            self._sinks = self._module_sinks
            return True

        if name in _CASTS and is_first:
            pass
        elif name == "sub" and is_first and args[1] is self._largest:
            self._logits = self._logits if is_finished else latest
        elif is_finished:
            return False
        elif name in _SCALES_AND_CAPS and not self._masks:  # A cap would undo an earlier mask.
            pass
        elif name in ("add", "add_") and not kwargs:
            term = args[1] if is_first else args[0]
            if isinstance(term, torch.Tensor) and term.is_floating_point():
                self._masks.append((edits.hide_masked, term))
        elif name == "where" and args[1] is latest and args[2].dim() == 0:
            self._masks.append((functools.partial(edits.hide_filled, args[2]), args[0]))
        elif name == "cat" and is_over_keys:
            self._logits, self._sinks = args[0]
            if self._logits is not latest or self._sinks.shape[-1] != 1:
                return False
        else:
            return False
        self._latest = result
        return True

    def _lose_track(self, operation: str) -> None:
        self._problem = f"applies {operation}() to its logits in a way that is not known"
        self._latest = self._logits = None

    def _describe(self) -> Attention:
        scores = self._latest if self._logits is None else self._logits
        assert scores is not None
        masks = [make_edit(part_for_scores(mask, scores)) for make_edit, mask in self._masks]
        sinks = self._sinks
        if sinks is not None:
            if sinks is self._module_sinks:
                sinks = sinks.detach().reshape(1, -1, 1, 1)
            sinks = part_for_scores(sinks, scores)
        has_unknown_sinks = sinks is None and self._module_sinks is not None
        logits = of_scores(scores).logits
        return Attention(logits, masks, sinks=sinks, has_unknown_sinks=has_unknown_sinks)

    def _unmeasurable(self) -> Attention:
        raise Unmeasurable(
            f"its eager attention function {self._problem}; use attn_implementation='sdpa', or"
            f" call {OBSERVE_LINE} before the softmax"
        )
