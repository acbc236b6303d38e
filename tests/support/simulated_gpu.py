"""A simulated GPU, behind the device interface and behind ``torch.cuda``'s graphs and streams.

Its memory is the CPU's. The model's own operations run at once, but all that the monitor asks for
is queued on a stream, and done late, with the streams in a random order. A captured graph is a list
of operations on fixed tensors, so that a replay runs no module and no hook.

It notes a violation, and raises, if the monitor synchronises in a step, allocates lasting memory
during a capture, or calls the device from another thread.
"""

import collections
import contextlib
import ctypes
import itertools
import math
import random
import sys
import threading
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from shardscope_hooks import devices, private
from shardscope_hooks.attention.edits import SoftCap
from shardscope_hooks.attention.logits import Attention, PerQuery
from shardscope_hooks.attention.reduction import reduce_logits
from shardscope_hooks.devices import PinnedPool
from shardscope_hooks.kernels import choice
from shardscope_hooks.kernels.cpu import NumbaKernel

_DELAY = 0.02
_SYNCHRONISING = ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")


class Stream:
    numbers = itertools.count(1)

    def __init__(self, gpu):
        self.gpu, self.number, self.work = gpu, next(self.numbers), collections.deque()
        gpu.streams.append(self)

    def wait_stream(self, other):
        self.gpu.finish([other])


class SimulatedGpu(devices.Device):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.violations, self.streams, self.memory, self.host_memory = [], [], {}, {}
        self.launches = 0
        """Those that have read their tensor."""
        self.attention_launches = 0
        self.may_synchronise = True
        self.capture = None
        self.stream = Stream(self)
        self._owner, self._lock = threading.current_thread(), threading.RLock()
        self._random = random.Random(0)
        self.pinned = PinnedPool(self, self._allocate_pinned)

    # The device interface.

    def stream_id(self):
        return self.current_stream().number

    def current_stream(self):
        self._require(threading.current_thread() is self._owner, "a call from another thread")
        return self.stream

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.stream = before

    def is_capturing(self):
        self.current_stream()
        return self.capture is not None

    def zeros(self, *shape):
        self._require(not self.is_capturing(), "an allocation during a capture")
        tensor = super().zeros(*shape)
        self.memory[_storage(tensor)] = tensor
        return tensor

    def fill(self, target, value):
        self.submit(lambda: lambda: target.fill_(value))

    def copy(self, target, source):
        def prepare():
            values = self.as_of_now(source)
            return lambda: target.copy_(values)

        self.submit(prepare)

    def synchronize(self):
        self._require(self.may_synchronise and not self.is_capturing(), "a host sync")
        self.finish(self.streams)

    def _allocate_pinned(self, nbytes):
        self._require(not self.is_capturing(), "a pinned allocation during a capture")
        tensor = torch.zeros(nbytes, dtype=torch.uint8)
        self.host_memory[_storage(tensor)] = tensor
        return tensor

    # Its work.

    def submit(self, prepare):
        """``prepare`` runs where the work is among the model's, and returns what to do later."""
        if self.is_capturing():
            self.capture.append(lambda: self.submit(prepare))
        else:
            with _disable_current_modes():
                self.stream.work.append((time.monotonic(), prepare()))

    def as_of_now(self, tensor):
        """The model may overwrite its own tensors before the late work is done."""
        is_ours = _storage(tensor) in self.memory or _storage(tensor) in self.host_memory
        return tensor if is_ours else tensor.detach().clone()

    def finish(self, streams, queued_before=math.inf):
        with self._lock, _disable_current_modes():
            while due := [own for own in streams if own.work and own.work[0][0] < queued_before]:
                self._random.choice(due).work.popleft()[1]()

    def work_until(self, stop):
        while not stop.wait(_DELAY / 4):
            self.finish(self.streams, time.monotonic() - _DELAY)

    @contextlib.contextmanager
    def in_steps(self):
        """Like sync-debug mode. ``watch`` itself may synchronise."""
        self.may_synchronise = False
        try:
            yield
        finally:
            self.may_synchronise = True

    def guarding(self, method):
        def read(tensor, *args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            is_ours = caller.startswith("shardscope") and ".kernels." not in caller
            if is_ours and threading.current_thread() is self._owner and not self.may_synchronise:
                is_on_host = _storage(tensor) in self.host_memory or caller.endswith(".buffers")
                self._require(is_on_host, f"a host sync in {caller}")
            return method(tensor, *args, **kwargs)

        return read

    def _require(self, condition, violation):
        if not condition:
            self.violations.append(violation)
            raise RuntimeError(violation)


class LateKernel(NumbaKernel):
    name = "simulated"
    is_capturable = True
    fuses_attention = True

    def measure(self, tensor, out, slot, checksum=False, histogram=None, switch=None):
        gpu = self.device

        def prepare():
            values, own = gpu.as_of_now(tensor), histogram
            if own is not None and torch.is_tensor(own.divisor):
                own = own._replace(divisor=gpu.as_of_now(own.divisor))

            def launch():
                if switch is None or switch:
                    gpu.launches += 1
                    NumbaKernel.measure(self, values, out, slot, checksum, own)

            return launch

        gpu._require(out.stream_id == gpu.stream_id(), "a launch with another stream's memory")
        gpu.submit(prepare)

    def prepared(self, like):
        dtype, count, shape = like.dtype, like.numel(), like.shape

        def launch(address, out, slot):
            memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
            self.measure(torch.frombuffer(memory, dtype=dtype).view(shape), out, slot)

        return launch

    def measure_if(self, switch, tensor, out, slot, histogram):
        self.measure(tensor, out, slot, False, histogram, switch)

    def reduce_attention(self, call, switches=()):
        """The torch path stands in for the kernel, and runs in order with the model's own work."""
        gpu, results = self.device, torch.empty(2, *call.logits.shape[:3])
        edits = [call.cap and SoftCap(call.cap), call.mask, call.documents]
        attention = Attention(call.logits, list(filter(None, edits)), call.window, call.sinks)

        def launch():
            if switches:
                gpu.finish([gpu.stream])
            if not switches or any(switches):
                gpu.attention_launches += 1
                results.copy_(torch.stack(reduce_logits(attention, with_entropies=True)))

        if gpu.is_capturing():
            gpu.capture.append(launch)
        else:
            launch()
        return PerQuery(*results)


class _Recording(TorchDispatchMode):
    """As in a real capture, no operation has any effect yet, and new tensors hold no values."""

    supports_higher_order_operators = True

    def __init__(self, operations):
        super().__init__()
        self.operations = operations
        self.own_memory = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "c10d":
            self.operations.append(lambda: _finished(operator(*args, **kwargs)))
            return _finished(operator(*args, **kwargs))
        if operator.namespace != "aten" or operator.is_view or "empty" in operator.__name__:
            return operator(*args, **kwargs)
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = [own for own in tree_leaves((args, kwargs)) if torch.is_tensor(own)]
        older = [own for own in given if _storage(own) not in self.own_memory]
        before = [own.clone() for own in older] if operator._schema.is_mutable else []
        result = operator(*args, **kwargs)
        for tensor, values in zip(older, before, strict=False):
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)
        old = {_storage(own) for own in given}
        outputs = [own for own in tree_leaves(result) if torch.is_tensor(own)]
        new = {place: own.data for place, own in enumerate(outputs) if _storage(own) not in old}
        for tensor in new.values():
            self.own_memory.add(_storage(tensor))
            if tensor.is_floating_point():
                tensor.fill_(math.nan)
        fixed = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda own: own.data, (args, kwargs)
        )

        def run():
            values = tree_leaves(operator(*fixed[0], **fixed[1]))
            values = [own for own in values if torch.is_tensor(own)]
            for place, tensor in new.items():
                tensor.copy_(values[place])

        self.operations.append(run)
        return result


def _finished(result):
    """Of a collective, whose last part is its work."""
    tree_leaves(result)[-1].wait()
    return result


def _graph_class(gpu):
    class Graph:
        def capture_begin(self, pool=None, capture_error_mode="global"):
            self.operations = gpu.capture = []
            self._mode = _Recording(self.operations).__enter__()

        def capture_end(self):
            self._mode.__exit__(None, None, None)
            gpu.capture = None

        def replay(self):
            with torch.no_grad():
                for run in self.operations:
                    run()

        def register_generator_state(self, state):
            pass

    return Graph


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def installed(patch):
    """``patch`` is pytest's ``monkeypatch``."""
    gpu = SimulatedGpu()
    capture_stream = Stream(gpu)

    @contextlib.contextmanager
    def graph(graph, pool=None, stream=None, **options):
        gpu.finish(gpu.streams)
        with gpu.on_stream(stream or capture_stream):
            graph.capture_begin(pool)
            try:
                yield
            finally:
                graph.capture_end()

    def outside_modes():  # A capture also takes in what the monitor hides from dispatch modes.
        return _disable_current_modes() if gpu.capture is None else contextlib.nullcontext()

    patch.setitem(devices.KNOWN, gpu.where, gpu)
    patch.setattr(devices, "current_accelerator", lambda: gpu.where)
    patch.setattr(choice, "fused_kernels", lambda *given: [LateKernel(*given)])
    patch.setattr(choice, "check", lambda kernel: None)
    patch.setattr(choice, "check_attention", lambda kernel: None)
    patch.setattr(private, "_disable_current_modes", outside_modes)
    replacements = {
        "CUDAGraph": _graph_class(gpu),
        "graph": graph,
        "graph_pool_handle": object,
        "Stream": lambda *args, **kwargs: Stream(gpu),
        "stream": gpu.on_stream,
        "current_stream": lambda device=None: gpu.stream,
        "synchronize": lambda device=None: gpu.finish(gpu.streams),
    }
    for name, replacement in replacements.items():
        patch.setattr(torch.cuda, name, replacement)
    patch.setattr(torch.cuda.graphs, "graph_pool_handle", object)
    patch.setattr(torch.accelerator, "Graph", _graph_class(gpu), raising=False)
    for name in _SYNCHRONISING:
        patch.setattr(torch.Tensor, name, gpu.guarding(getattr(torch.Tensor, name)))

    stop = threading.Event()
    worker = threading.Thread(target=gpu.work_until, args=[stop], daemon=True)
    worker.start()
    try:
        yield gpu
    finally:
        stop.set()
        worker.join()
    assert not gpu.violations
