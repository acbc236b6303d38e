"""What all hooks of one rank share."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from shardscope.capture.call_places import CallPlaces
from shardscope.capture.evidence import EvidenceNotes
from shardscope.capture.loop import LoopTracker
from shardscope.capture.meter import Meter
from shardscope.capture.sites import SiteRows
from shardscope.capture.tracker import StepTracker
from shardscope.core.messages import Messages
from shardscope_hooks import private
from shardscope_hooks.lineage import Lineage


@dataclass(eq=False)
class ProbeContext:
    steps: StepTracker
    loop: LoopTracker
    meter: Meter
    site_rows: SiteRows
    evidence: EvidenceNotes
    messages: Messages
    lineage: Lineage | None
    places: CallPlaces | None
    """These two are None once it is known that there is no tensor parallelism."""
    may_have_stages: bool
    device: torch.device
    """Where the weights were when they were first watched."""

    def is_off(self) -> bool:
        return self.loop.is_paused or private.is_jit_tracing()

    def fault(self, error: Exception) -> None:
        self.messages.fault("a hook failed", error)
