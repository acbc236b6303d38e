"""Fingerprints of a rank's first step, from which the ranks together find the layout."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from shardscope.adapters.base import all_weights
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import ModelCollectives
from shardscope.adapters.model import Node, Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.capture.weights.watched import NO_OPTIMIZER, optimizer_by_parameter
from shardscope.core.grid import RankView
from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence, WeightEvidence
from shardscope.core.patterns import layer_around
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.outputs import Found, all_tensors, output_tensors
from shardscope_hooks.projection import outline

_EDGE_CALLS = 6
"""How many calls at each end of a chunk may hold what it receives or sends."""
_TENSORS_PER_CALL = 8


class _PendingFingerprint:
    def __init__(self, tensor: torch.Tensor, is_rounded: bool) -> None:
        values = tensors.plain(local_part(tensor))
        tensors.require_readable_now(values)
        self._is_float = values.is_floating_point() or values.is_complex()
        if self._is_float:
            values, _ = tensors.stored_values(values)
            if is_rounded:
                values = values.bfloat16()
        self._size = values.numel()
        self.copy = HostCopy(outline(values))

    def value(self) -> Fingerprint:
        norm, projection, is_varied = self.copy.numpy().tolist()
        return Fingerprint(self._size, norm, projection, bool(is_varied and self._is_float))


_Pending = list[_PendingFingerprint]


@dataclass
class _FirstPass:
    """One chunk's first training pass."""

    first_module: str | None = None
    inputs: _Pending | None = None
    called: dict[Hashable, None] = field(default_factory=dict)
    """The modules that have returned, in order."""
    early_calls: list[tuple[_Pending, _Pending]] = field(default_factory=list)
    """The inputs and the outputs of each of the first calls."""
    last_outputs: collections.deque[_Pending] = field(
        default_factory=lambda: collections.deque(maxlen=_EDGE_CALLS)
    )
    collectives_at_start: dict[tuple[int, ...], int] | None = None
    used_names: set[str] = field(default_factory=set)
    """The names of the modules that were called, and of the weights that got gradients."""
    was_entered: bool = False
    is_over: bool = False

    def pending(self) -> Iterator[_PendingFingerprint]:
        yield from self.inputs or ()
        for inputs, outputs in self.early_calls:
            yield from (*inputs, *outputs)
        for outputs in self.last_outputs:
            yield from outputs

    def result(self) -> ChunkEvidence:
        # A chunk has received what its first calls take, and none of them has computed.
        inputs = None if self.inputs is None else tuple(item.value() for item in self.inputs)
        received = _varied(self.inputs or [])
        computed: set[Fingerprint] = set()
        for arguments, outputs in self.early_calls:
            received += [tensor for tensor in _varied(arguments) if tensor not in computed]
            computed.update(_varied(outputs))
        sent = []
        for outputs in self.last_outputs:
            sent += [tensor for tensor in _varied(outputs) if tensor not in received]
        layers = tuple(sorted(set(filter(None, map(layer_around, self.used_names)))))
        return ChunkEvidence(self.first_module, inputs, tuple(received), tuple(sent), layers)


class FirstStep:
    """Follows each chunk through its first training pass, and then takes the weights."""

    def __init__(
        self, frameworks: Frameworks, view: RankView, collectives: ModelCollectives
    ) -> None:
        self._frameworks = frameworks
        self._view = view
        self._collectives = collectives
        self._passes = [_FirstPass() for _ in frameworks.chunks]
        self._forward_groups: set[tuple[int, ...]] = set()
        self._weights: dict[str, _PendingFingerprint] = {}
        self._gradients: dict[str, _PendingFingerprint] = {}

    def enter_chunk(self, chunk: int, arguments: object, output: object) -> None:
        first_pass = self._passes[chunk]
        if not (first_pass.is_over or first_pass.was_entered):
            first_pass.was_entered = True
            first_pass.inputs = _fingerprints(all_tensors(arguments))
            self._note_collectives(first_pass)

    def leave_chunk(self, chunk: int, arguments: object, output: object) -> None:
        first_pass = self._passes[chunk]
        if not first_pass.is_over:
            outputs = [tensor for _, tensor in output_tensors(output)]
            first_pass.last_outputs.append(_fingerprints(outputs))
            self._note_collectives(first_pass)
            first_pass.is_over = True

    def see_call(self, node: Node, arguments: object, outputs: Found) -> None:
        """Take in a module's call. Some models are never called as a whole."""
        first_pass = self._passes[node.chunk.index]
        if not first_pass.was_entered and node is next(iter(first_pass.called), None):
            first_pass.is_over = True  # The next microbatch has begun.
        if first_pass.is_over or node in first_pass.called:
            return
        first_pass.called[node] = None
        first_pass.used_names.add(node.name)
        self._note_collectives(first_pass)
        results = _fingerprints(tensor for _, tensor in outputs)
        first_pass.last_outputs.append(results)
        if len(first_pass.early_calls) < _EDGE_CALLS:
            first_pass.early_calls.append((_fingerprints(all_tensors(arguments)), results))
        if first_pass.first_module is None and next(node.module.parameters(), None) is not None:
            first_pass.first_module = node.name
            if not first_pass.inputs:
                first_pass.inputs = _fingerprints(all_tensors(arguments))

    def end_passes(self) -> None:
        """End the first passes, now that a backward pass has begun."""
        for first_pass in self._passes:
            first_pass.is_over |= bool(first_pass.called)

    def take_weights(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        """Take the weights that no framework describes, and their gradients, before the update."""
        owner_of = optimizer_by_parameter(optimizers)
        for weight in all_weights(self._frameworks.chunks):
            parameter = self._frameworks.parameter_of(weight)
            sharding = self._frameworks.describe_weight(weight, self._view).sharding
            is_described = is_dtensor(parameter) or sharding.copies or sharding.withheld_because
            if parameter is None or is_described:
                continue
            gradient = owner_of.get(id(parameter), NO_OPTIMIZER).gradient(parameter)
            if gradient is not None:
                self._passes[weight.owner.chunk.index].used_names.add(weight.name)
            for fingerprint in _fingerprints([parameter], is_rounded=False):
                self._weights[_key_of(weight)] = fingerprint
            for fingerprint in _fingerprints(all_tensors(gradient), is_rounded=False):
                self._gradients[_key_of(weight)] = fingerprint

    def is_ready(self) -> bool:
        pending = [*self._weights.values(), *self._gradients.values()]
        for first_pass in self._passes:
            pending += first_pass.pending()
        return all(fingerprint.copy.is_ready() for fingerprint in pending)

    def result(self) -> RankEvidence:
        weights = {}
        for key, values in self._weights.items():
            gradient = self._gradients[key].value() if key in self._gradients else None
            weights[key] = WeightEvidence(values.value(), gradient)
        chunks = [first_pass.result() for first_pass in self._passes]
        return RankEvidence(weights, chunks, sorted(self._forward_groups))

    def _note_collectives(self, first_pass: _FirstPass) -> None:
        counts = self._collectives.by_group()
        if first_pass.collectives_at_start is None:
            first_pass.collectives_at_start = counts
        for ranks, count in counts.items():
            if count != first_pass.collectives_at_start.get(ranks):
                self._forward_groups.add(ranks)


def _key_of(weight: Weight) -> str:
    return f"{weight.owner.chunk.index}/{weight.name}"


def _fingerprints(found: Iterable[torch.Tensor], *, is_rounded: bool = True) -> _Pending:
    """Fingerprint the tensors that can be read. Rounding keeps one the same if sent as bf16."""
    pending: _Pending = []
    with private.outside_dispatch_modes(), torch.no_grad():
        for tensor in found:
            if len(pending) < _TENSORS_PER_CALL:
                with contextlib.suppress(tensors.Unmeasurable):
                    pending.append(_PendingFingerprint(tensor, is_rounded))
    return pending


def _varied(pending: _Pending) -> list[Fingerprint]:
    """Pick the floating-point tensors that vary: only those are told apart well enough."""
    fingerprints = [item.value() for item in pending]
    return [fingerprint for fingerprint in fingerprints if fingerprint.is_varied]
