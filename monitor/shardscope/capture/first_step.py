"""Fingerprints of a rank's first step, from which the ranks together find the layout."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import ModelCollectives
from shardscope.adapters.model import Node
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.core.grid import RankView
from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence, WeightEvidence
from shardscope.core.patterns import layer_around
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.outputs import Found, all_tensors
from shardscope_hooks.projection import outline

_EDGE_CALLS = 6
"""So many calls at each end of a chunk may hold what it receives or sends."""
_TENSORS_PER_CALL = 8
_OWN_GRADIENTS = 3


class _PendingFingerprint:
    def __init__(self, tensor: torch.Tensor, is_rounded: bool) -> None:
        values = tensors.plain(local_part(tensor))
        tensors.require_readable_now(values)
        self._is_float = values.is_floating_point()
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
    first_module: str | None = None
    inputs: _Pending | None = None
    sites: dict[Hashable, None] = field(default_factory=dict)
    """Those that have been called, in order."""
    early_calls: list[tuple[_Pending, _Pending]] = field(default_factory=list)
    """The inputs and the outputs of each."""
    last_outputs: collections.deque[_Pending] = field(
        default_factory=lambda: collections.deque(maxlen=_EDGE_CALLS)
    )
    counts_at_start: dict[tuple[int, ...], int] | None = None
    used_names: set[str] = field(default_factory=set)
    """Of the modules that were called, and of the weights that got gradients."""
    was_entered: bool = False
    is_over: bool = False

    def pending(self) -> Iterator[_PendingFingerprint]:
        yield from self.inputs or ()
        for inputs, outputs in self.early_calls:
            yield from (*inputs, *outputs)
        for outputs in self.last_outputs:
            yield from outputs

    def result(self) -> ChunkEvidence:
        """Only floating-point tensors that vary are told apart well enough to be followed."""
        inputs = None if self.inputs is None else tuple(own.value() for own in self.inputs)
        received = [own for own in inputs or () if own.is_varied]
        computed: set[Fingerprint] = set()
        for own_inputs, outputs in self.early_calls:
            received += [own for own in _varied(own_inputs) if own not in computed]
            computed.update(_varied(outputs))
        sent = [own for outputs in self.last_outputs for own in _varied(outputs)]
        sent = [own for own in sent if own not in received]
        layers = tuple(sorted(set(filter(None, map(layer_around, self.used_names)))))
        return ChunkEvidence(self.first_module, inputs, tuple(received), tuple(sent), layers)


class FirstStep:
    """It follows each chunk through its first training pass, and then takes the weights."""

    def __init__(
        self, frameworks: Frameworks, view: RankView, collectives: ModelCollectives
    ) -> None:
        self._frameworks = frameworks
        self._view = view
        self._collectives = collectives
        self._passes = [_FirstPass() for _ in frameworks.chunks]
        self._forward_groups: set[tuple[int, ...]] = set()
        self._weights: dict[str, tuple[_PendingFingerprint, _PendingFingerprint | None]] = {}
        self._own_gradients: dict[str, _PendingFingerprint] = {}

    def enter_chunk(self, chunk: int, arguments: object) -> None:
        own = self._passes[chunk]
        if not (own.is_over or own.was_entered):
            own.was_entered = True
            own.inputs = _fingerprints(all_tensors(arguments))
            self._note_collectives(own)

    def leave_chunk(self, chunk: int, outputs: Found) -> None:
        own = self._passes[chunk]
        if not own.is_over:
            own.last_outputs.append(_fingerprints(tensor for _, tensor in outputs))
            self._note_collectives(own)
            own.is_over = True

    def see_call(self, node: Node, arguments: object, outputs: Found) -> None:
        """A module has returned. Some models are never called as a whole."""
        own = self._passes[node.chunk.index]
        if not own.was_entered and node is next(iter(own.sites), None):
            own.is_over = True  # The next microbatch has begun.
        if own.is_over or node in own.sites:
            return
        own.sites[node] = None
        own.used_names.add(node.name)
        self._note_collectives(own)
        results = _fingerprints(tensor for _, tensor in outputs)
        own.last_outputs.append(results)
        if len(own.early_calls) < _EDGE_CALLS:
            own.early_calls.append((_fingerprints(all_tensors(arguments)), results))
        if own.first_module is None and next(node.module.parameters(), None) is not None:
            own.first_module = node.name
            if not own.inputs:
                own.inputs = _fingerprints(all_tensors(arguments))

    def end_passes(self) -> None:
        """A backward pass has begun."""
        for own in self._passes:
            own.is_over |= bool(own.sites)

    def take_own_gradients(self) -> None:
        """A backward pass has ended. What they become by the update shows how they are reduced."""
        self._own_gradients = {}
        for chunk in self._frameworks.chunks:
            for weight in chunk.weights:
                gradient = getattr(weight.parameter, "grad", None)
                if gradient is not None and len(self._own_gradients) < _OWN_GRADIENTS:
                    for own in _fingerprints([gradient], is_rounded=False):
                        self._own_gradients[f"{chunk.index}/{weight.name}"] = own

    def take_weights(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        """Just before the first update."""
        owners = {id(own): optimizer for optimizer in optimizers for own in optimizer.parameters()}
        for chunk in self._frameworks.chunks:
            for weight in chunk.weights:
                parameter = self._frameworks.parameter_of(weight)
                sharding = self._frameworks.describe_weight(weight, self._view).sharding
                is_described = is_dtensor(parameter) or sharding.copies or sharding.withheld_because
                if parameter is None or is_described:
                    continue
                gradient = owners.get(id(parameter), OptimizerAdapter()).gradient(parameter)
                if gradient is not None:
                    self._passes[chunk.index].used_names.add(weight.name)
                for values in _fingerprints([parameter], is_rounded=False):
                    gradients = _fingerprints(all_tensors(gradient), is_rounded=False)
                    key = f"{chunk.index}/{weight.name}"
                    self._weights[key] = (values, next(iter(gradients), None))

    def is_ready(self) -> bool:
        pending: list[Any] = [own for pair in self._weights.values() for own in pair if own]
        pending += self._own_gradients.values()
        for own in self._passes:
            pending += own.pending()
        return all(own.copy.is_ready() for own in pending)

    def result(self) -> RankEvidence:
        weights = {
            key: WeightEvidence(values.value(), None if gradient is None else gradient.value())
            for key, (values, gradient) in self._weights.items()
        }
        chunks = [own.result() for own in self._passes]
        own_gradients = {key: own.value().projection for key, own in self._own_gradients.items()}
        return RankEvidence(weights, chunks, sorted(self._forward_groups), own_gradients)

    def _note_collectives(self, own: _FirstPass) -> None:
        counts = self._collectives.by_group()
        if own.counts_at_start is None:
            own.counts_at_start = counts
        self._forward_groups.update(
            ranks for ranks, count in counts.items() if count != own.counts_at_start.get(ranks)
        )


def _fingerprints(found: Iterable[torch.Tensor], *, is_rounded: bool = True) -> _Pending:
    """Of those that can be read. Rounding keeps a tensor the same if it is sent as bf16."""
    pending: _Pending = []
    with private.outside_dispatch_modes(), torch.no_grad():
        for tensor in found:
            if len(pending) < _TENSORS_PER_CALL and not tensor.is_complex():
                with contextlib.suppress(tensors.Unmeasurable):
                    pending.append(_PendingFingerprint(tensor, is_rounded))
    return pending


def _varied(pending: _Pending) -> list[Fingerprint]:
    fingerprints = [own.value() for own in pending]
    return [own for own in fingerprints if own.is_varied]
