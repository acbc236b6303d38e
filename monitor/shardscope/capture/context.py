"""What all extensions of one rank share, and the class that they derive from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import CollectiveCounter
from shardscope.adapters.model import Node
from shardscope.adapters.optimizers import ManualUpdate, OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import DTensorPlacements
from shardscope.capture.late_names import LateNames
from shardscope.capture.layout_state import LayoutState
from shardscope.capture.meter import Meter
from shardscope.capture.modes.base import Mode
from shardscope.capture.modes.eager import EagerMode
from shardscope.capture.modes.switch import HookSwitch
from shardscope.capture.rows import RowRegistry
from shardscope.capture.step.counter import StepCounter
from shardscope.capture.step.ledger import GradientLedger
from shardscope.capture.step.loop import LoopTracker
from shardscope.capture.step.moments import Moments
from shardscope.capture.step.tracker import StepTracker
from shardscope.capture.weights.scaling import GradientScaling
from shardscope.capture.weights.watched import WatchedWeights
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.layout import ChunkNames
from shardscope.core.messages import Messages
from shardscope.core.steps import Feedback
from shardscope.options import Options
from shardscope_hooks import private
from shardscope_hooks.attachments import Removable
from shardscope_hooks.fields import scalar_fields
from shardscope_hooks.kernels.choice import Kernels

E = TypeVar("E", bound="Extension")


class Context:
    """The model as the adapters describe it, the open step, and the means to measure into it."""

    def __init__(
        self,
        options: Options,
        frameworks: Frameworks,
        names: Sequence[ChunkNames],
        view: RankView,
        layout: LayoutState,
        kernels: Kernels,
        get_feedback: Callable[[], Feedback],
        messages: Messages,
    ) -> None:
        self.options = options
        self.frameworks = frameworks
        self.model = model = frameworks.model
        self.names = names
        self.view = view
        self.layout = layout
        self.messages = messages
        self.optimizers: list[OptimizerAdapter] = list(frameworks.optimizers)
        if not self.optimizers:
            self.optimizers.append(ManualUpdate(frameworks.parameters))
        first_weight = next(frameworks.parameters(), None)
        self.device = torch.device("cpu") if first_weight is None else first_weight.device
        """Where the weights were when they were first watched."""

        # Measuring.
        self.rows = RowRegistry(options, view, names[-1].stage)
        self.weights = WatchedWeights(options, frameworks, self.optimizers, names, view, self.rows)
        self.ledger = GradientLedger(self.optimizers, is_visible=not model.hides_gradients)
        self.scaling = GradientScaling(
            options, model, self.optimizers, self.ledger, view.grid.data_size
        )
        self.meter = Meter(
            kernels,
            scalar_fields(moments=options.moments),
            self.rows,
            DTensorPlacements(view, self.scaling.note_global_batch),
            messages,
            takes_projections=layout.is_comparing,
        )

        # Steps and passes.
        collectives = CollectiveCounter(view.data_ranks, model.data_groups)
        evidence_kinds = layout.kinds_needed_for(options.kinds)
        counter = StepCounter(options, evidence_kinds, collectives.count, messages)
        stages = [chunk.stage for chunk in names]
        self.steps = StepTracker(
            self.optimizers, stages, counter, self.ledger, self.meter, get_feedback, messages
        )
        self.loop = LoopTracker(self.steps, self.ledger, messages, model.splits_backward)
        self.late_names = LateNames(self.steps, messages)
        self.switch = HookSwitch(frameworks, self.steps, self.rows, self.device, messages)
        self.steps.listeners.add(self.switch)
        self.steps.listeners.add(self.loop)
        self.steps.listeners.add(self.scaling)

        self.mode: Mode = EagerMode(self.steps)
        """Every hook emits its events to this mode. Only ``modes/`` replaces it."""
        self.extensions: dict[type, Any] = {}
        """The session's extensions by class, in order."""
        self.session: object = None
        """Through this reference, any hook keeps the session alive."""

    def follow_options(self) -> None:
        """Bring the means of measuring up to date with new ``options``, between two steps."""
        options = self.options
        self.layout.compare_again()  # New rows need the evidence that the first steps' rows had.
        self.steps.counter.evidence_kinds = self.layout.kinds_needed_for(options.kinds)
        self.rows.follow_options(options)
        self.weights.select(options)
        self.meter.prepare_for(
            histograms=bool(options.histograms.patterns),
            attention=options.has_any_kind(kinds.ATTENTION),
            takes_projections=self.layout.is_comparing,
        )

    def extension(self, cls: type[E]) -> E:
        """Look up the session's extension of a class."""
        extension: E = self.extensions[cls]
        return extension

    def name_of(self, node: Node) -> str:
        """A module's name in the one-process model."""
        return self.names[node.chunk.index].global_name(node.name)

    def is_off(self) -> bool:
        """Whether the model is being run for some purpose other than training."""
        return self.loop.is_paused or private.is_jit_tracing()

    def fault(self, error: Exception) -> None:
        self.messages.fault("a hook failed", error)


class Closing(NamedTuple):
    """Why a session closes."""

    ending: str
    """How the rank is stopping, in the words of a ``RankNote``."""
    is_failing: bool = False
    is_collected: bool = False
    """Whether the garbage collector closes it. That may be on any thread, and within any call."""


class Extension(Moments):
    """One job of the training thread's side. ``session.EXTENSIONS`` lists them all.

    An extension adds its hooks in :meth:`attach`, and overrides the moments that it needs.
    """

    kinds: ClassVar[tuple[str, ...]] = ()
    """The kinds that the extension adds, if any. It is then made only if ``kinds=`` has one."""
    needs_module_passes = False
    """Whether the extension measures inside modules, whose outputs then have to be hooked."""
    hooks_modules = False
    """Whether it hooks the model's modules. It is then attached anew when the options ask for
    other hooks."""

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        """Whether the session makes this extension."""
        return not cls.kinds or context.options.has_any_kind(cls.kinds)

    def __init__(self, context: Context) -> None:
        self.context = context

    def attach(self) -> Iterable[Removable]:
        """Add hooks and patches. The session removes them as it closes."""
        return ()

    def follow_options(self) -> None:
        """``context.options`` has changed, between two steps. Update what was derived from them."""

    def pre_close(self, closing: Closing) -> None:
        """The session is closing. The hooks and the unfinished step are still there."""

    def close(self, closing: Closing) -> None:
        """The hooks have been removed. Let go of any tensor, and do not raise."""


class RuleEvidence(Extension):
    """An extension that takes what alert rules need beyond the statistics.

    It is made only if a rule that is on lists its name, and its failure costs no statistic.
    """

    name: ClassVar[str]
    is_essential = False

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return cls.name in context.options.evidence
