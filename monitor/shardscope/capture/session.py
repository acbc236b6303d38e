"""Attach the extensions to the user's model and optimizers, and close them again.

When the settings change, the session attaches the extensions that are newly needed. It removes
none, so each has to ask at every step whether its kinds are still measured.
"""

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
from shardscope.capture.configuration import Configuration, Peers
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.extensions.attention import AttentionLogits
from shardscope.capture.extensions.collectives import ForwardGroups, TensorParallelCollectives
from shardscope.capture.extensions.expert_outputs import ExpertOutputs
from shardscope.capture.extensions.kept_inputs import InputKeeper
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
from shardscope.capture.weights.pieces import GradientPieces
from shardscope.capture.weights.values import WeightValues
from shardscope.postmortem.verdict import CLOSED
from shardscope_hooks import private
from shardscope_hooks.attachments import Removable

EXTENSIONS: list[type[Extension]] = [
    LoopHooks,
    # These come before the roots' hooks, which have to enclose theirs.
    InputKeeper,
    Routers,
    ExpertOutputs,
    AttentionLogits,
    ModuleHooks,
    ObservedTensors,
    ObservedAttention,
    LayoutEvidence,
    ForwardGroups,
    WeightValues,
    ModelChanges,
    WeightGradients,
    GradientPieces,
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

    def __init__(self, context: Context, peers: Peers, handover: Extension) -> None:
        """``handover`` passes each step on, and so comes after all other extensions."""
        self.context = context
        self._pid = os.getpid()
        self._handles: dict[Extension, list[Removable]] = {}
        context.session = self
        self._last = [Configuration(context, peers, self._update_extensions), handover]
        self._make_extensions()
        self._is_closed = False

    def attach(self) -> None:
        """Add the hooks and patches of each extension that has none yet. If this raises,
        :meth:`close` removes those added so far.
        """
        self.context.switch.follow_interval()
        for extension in self.context.extensions.values():
            if extension not in self._handles:
                handles = self._handles[extension] = []
                for handle in extension.attach():
                    handles.append(handle)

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
            self._detach(list(self._handles))
            context.meter.kernels.close()
            for extension in context.extensions.values():
                extension.close(closing)

    def __del__(self) -> None:
        self.close(Closing(CLOSED, is_collected=True))

    def _make_extensions(self) -> None:
        """Make the extensions that the options need and that are missing, each in its place."""
        context = self.context
        in_order: list[type[Extension]] = [*EXTENSIONS, *map(type, self._last)]
        ready = {type(extension): extension for extension in self._last}
        for place, cls in enumerate(in_order):
            if cls not in context.extensions and cls.is_needed(context):
                context.extensions[cls] = ready.get(cls) or cls(context)
                context.steps.listeners.add(context.extensions[cls], place)
        made = context.extensions
        context.extensions = {cls: made[cls] for cls in in_order if cls in made}

    def _update_extensions(self, replace_hooks: bool) -> None:
        """Follow new options. Hooks on a module have an order, so all are replaced or none."""
        if replace_hooks:
            self._detach([extension for extension in self._handles if extension.hooks_modules])
        for extension in self.context.extensions.values():
            extension.follow_options()
        self._make_extensions()
        self.attach()

    def _detach(self, extensions: list[Extension]) -> None:
        for extension in reversed(extensions):
            for handle in reversed(self._handles.pop(extension)):
                handle.remove()
