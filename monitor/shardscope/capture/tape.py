"""What the hooks leave behind while a CUDA graph is captured.

During a capture nothing is computed, and during a replay no hook runs. So a hook captures its
launch, and notes on the graph's tape what it would have told the open step. That is played back
after each replay. A replayed pass is then a pass like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.divisors import Factor
from shardscope.capture.samples import GradientSamples
from shardscope_hooks.graph_buffers import GraphBuffer

NO_KERNEL = "it is computed in a CUDA graph, where only the Triton kernel can measure it"


@dataclass(eq=False)
class Tape:
    buffer: GraphBuffer | None
    """None if the kernel cannot be captured."""
    samples: dict[OptimizerAdapter, GradientSamples]
    """While it is captured: from the start of that, or the end of its latest backward pass."""
    actions: list[Callable[[], None]] = field(default_factory=list)
    updates: list[OptimizerAdapter] = field(default_factory=list)
    """The optimizers that step in the graph, in order."""
    actions_until_update: int | None = None
    """How many had been noted when the first of those ended."""
    with_gradients: set[OptimizerAdapter] = field(default_factory=set)
    """Those whose gradients have been captured since its latest backward pass."""
    has_backward: bool = False
    is_in_backward: bool = False
    histogram_divisor: tuple[list[Factor], Factor] | None = None
    """What its gradients are divided by for their histograms, and what multiplied by."""
