"""Attach the extensions to the user's model and optimizers, and close them again."""

from __future__ import annotations

import os

from shardscope.capture.activations.hooks import ModuleHooks
from shardscope.capture.activations.observe import ObservedTensors
from shardscope.capture.checks.autocast import StaleCastCheck
from shardscope.capture.checks.batch_fingerprints import BatchFingerprints
from shardscope.capture.checks.clipping import ClippingLimits, ClippingNorms
from shardscope.capture.checks.eval_mode import EvalModeCheck
from shardscope.capture.checks.gradient_check import GradientCheck
from shardscope.capture.checks.leaks import LeakCheck
from shardscope.capture.checks.missing_state import MissingState
from shardscope.capture.checks.nonfinite_weights import NonFiniteWeights
from shardscope.capture.checks.recomputation import RecomputationCheck
from shardscope.capture.checks.weight_settings import WeightSettings
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.extensions.attention import AttentionLogits
from shardscope.capture.extensions.collectives import ForwardGroups, TensorParallelCollectives
from shardscope.capture.extensions.layout_evidence import LayoutEvidence
from shardscope.capture.extensions.missing_steps import MissingStepWarning, OtherOptimizerWarning
from shardscope.capture.extensions.model_changes import ModelChanges
from shardscope.capture.extensions.observed_attention import ObservedAttention
from shardscope.capture.extensions.optimizer_state import OptimizerState, WeightUpdates
from shardscope.capture.extensions.reduction_evidence import ReductionEvidence
from shardscope.capture.extensions.routing import Routers
from shardscope.capture.extensions.scalars import Scalars
from shardscope.capture.loop_hooks import LoopHooks
from shardscope.capture.modes.cuda_graphs import CudaGraphs
from shardscope.capture.weights.clipping import GradientClipping
from shardscope.capture.weights.grad_scaler import GradScalerHooks
from shardscope.capture.weights.gradients import WeightGradients
from shardscope.capture.weights.values import WeightValues
from shardscope.postmortem.verdict import CLOSED
from shardscope_hooks import private
from shardscope_hooks.attachments import Removable

EXTENSIONS: list[type[Extension]] = [
    LoopHooks,
    # These two come before the roots' hooks, which have to enclose theirs.
    Routers,
    AttentionLogits,
    ModuleHooks,
    ObservedTensors,
    ObservedAttention,
    LayoutEvidence,
    ForwardGroups,
    WeightValues,
    ModelChanges,
    WeightGradients,
    GradScalerHooks,
    GradientClipping,
    TensorParallelCollectives,
    ReductionEvidence,
    OptimizerState,
    WeightUpdates,
    Scalars,
    CudaGraphs,
    MissingStepWarning,
    OtherOptimizerWarning,
    # The rules' evidence goes into rows that the extensions above have added.
    WeightSettings,
    GradientCheck,
    ClippingNorms,
    ClippingLimits,
    MissingState,
    BatchFingerprints,
    NonFiniteWeights,
    RecomputationCheck,
    StaleCastCheck,
    EvalModeCheck,
    LeakCheck,
]
"""All extensions, in the order in which they attach and hear of each moment."""


def extension_kinds() -> list[str]:
    """The kinds that the extensions declare."""
    return [kind for cls in EXTENSIONS for kind in cls.kinds]


class Session:
    """One monitor's presence in one rank's training loop.

    The hooks keep the session alive, and it does not keep the model alive. So when the user lets go
    of the model and of the monitor, the session is collected, and closes.
    """

    _is_closed = True  # A constructor that raises leaves nothing to close.

    def __init__(self, context: Context, handover: Extension) -> None:
        """``handover`` passes each step on, and so comes after all other extensions."""
        self.context = context
        self._pid = os.getpid()
        self._handles: list[Removable] = []
        context.session = self
        for cls in EXTENSIONS:
            if cls.is_needed(context):
                self._add(cls(context))
        self._add(handover)
        self._is_closed = False

    def attach(self) -> None:
        """Add all hooks and patches. If this raises, :meth:`close` removes those added so far."""
        self.context.switch.follow_interval()
        for extension in self.context.extensions.values():
            for handle in extension.attach():
                self._handles.append(handle)

    def close(self, closing: Closing) -> None:
        """Hand over what is finished, and remove every hook. It does not wait for the threads."""
        if self._is_closed or os.getpid() != self._pid:  # A forked child has no threads of ours.
            return
        self._is_closed = True
        context = self.context
        try:
            with private.outside_dispatch_modes():  # The collector may interrupt a compilation.
                context.steps.close()
                for extension in context.extensions.values():
                    extension.pre_close(closing)
        except Exception as error:
            context.messages.fault("the last step could not be finished", error)
        finally:
            context.steps.drop_open_step()
            context.switch.remove()
            while self._handles:
                self._handles.pop().remove()
            context.meter.kernels.close()
            for extension in context.extensions.values():
                extension.close(closing)

    def __del__(self) -> None:
        self.close(Closing(CLOSED, is_collected=True))

    def _add(self, extension: Extension) -> None:
        self.context.extensions[type(extension)] = extension
        self.context.steps.listeners.add(extension)
