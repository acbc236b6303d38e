"""A job of thousands of ranks in one process, with a store that counts its traffic.

Rank 0 calls ``watch`` and trains a step. Every other rank is a thread that runs the monitor's own
rendezvous and exchange, on a copy of rank 0's proposal and step that is changed to fit its place.
Only the store and gloo are stand-ins.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import tempfile
import threading
import time
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.core import records
from shardscope.core.layout import Fingerprint
from shardscope.core.messages import Messages
from shardscope.exchange import channel, gatherer, private
from shardscope.exchange.interfaces import Interface
from shardscope.exchange.keys import Keys
from shardscope.exchange.network import Network
from shardscope.group import Place
from shardscope.startup import handshake
from shardscope.startup.rendezvous import Rendezvous

TIMEOUT = 3600
own = threading.local()
"""A simulated rank's thread has its ``rank`` here. All other threads are rank 0's."""


def current_rank():
    return getattr(own, "rank", 0)


class CountingStore(dist.Store):
    """Counts each rank's requests, their keys and values, and the bytes of those."""

    def __init__(self):
        super().__init__()
        self.requests, self.bytes = collections.Counter(), collections.Counter()
        self.is_counting = True
        self.items = collections.Counter()
        self.serving = collections.Counter()
        """The seconds that went into waking others, which a real store's host would do."""
        self._values, self._events = {}, collections.defaultdict(threading.Event)
        self._lock = threading.RLock()

    def clone(self):
        return self

    def set(self, key, value):
        self.multi_set([key], [value])

    def multi_set(self, keys, values):
        self._count(*keys, *values)
        start = time.thread_time()
        for key, value in zip(keys, values, strict=True):
            self._put(key, value)
        if self.is_counting:
            self.serving[current_rank()] += time.thread_time() - start

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        self._block(keys)
        values = [self._values[key] for key in keys]
        self._count(*keys, *values)
        return values

    def add(self, key, amount):
        self._count(key, bytes(16))
        with self._lock:
            total = int(self._values.get(key, 0)) + amount
            self._values[key] = str(total).encode()
        return total

    def append(self, key, value):
        self._count(key, value)

    def compare_set(self, key, expected, value):
        self._count(key, value)
        with self._lock:
            if key not in self._values:
                self._put(key, value)
        return self._values[key]

    def check(self, keys):
        self._count(*keys)
        return all(key in self._values for key in keys)

    def wait(self, keys, timeout=None):
        self._count(*keys)
        self._block(keys)

    def _put(self, key, value):
        with self._lock:
            self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
            event = self._events.pop(key, None)
        if event is not None:
            event.set()

    def _block(self, keys):
        for key in keys:
            with self._lock:
                event = None if key in self._values else self._events[key]
            if event is not None:
                event.wait()

    def _count(self, *items):
        if not self.is_counting:
            return
        self.requests[current_rank()] += 1
        self.items[current_rank()] += len(items)
        self.bytes[current_rank()] += sum(map(len, items))


class SimulatedGroup(channel.GlooGroup):
    """Connects through the store as gloo does, and then exchanges arrays in memory."""

    meetings = None
    """For each group, a barrier and what its members have brought."""

    def __init__(self, store, index, size, connection):
        self._index, self._size = index, size
        name = store.compare_set("name", "", f"{current_rank()}/{id(self)}")
        store.set(str(index), bytes(200 + 8 * size))  # An address, and a number for each pair.
        for other in range(size):
            store.get(str(other))
        self._barrier, self._brought = self.meetings.setdefault(
            name, (threading.Barrier(size), collections.defaultdict(dict))
        )
        self._calls = 0

    def all_reduce(self, array, operation):
        reduce = np.max if operation == dist.ReduceOp.MAX else np.sum
        return reduce(self._meet(array), axis=0).astype(array.dtype)

    def broadcast(self, array):
        return self._meet(array)[0]

    def gather(self, array):
        arrays = self._meet(array)
        return np.stack(arrays) if self._index == 0 else None

    def close(self):
        pass

    def _meet(self, array):
        self._calls += 1
        brought = self._brought[self._calls]
        brought[self._index] = array
        self._barrier.wait()
        self._brought.pop(self._calls, None)
        return [brought[index] for index in range(self._size)]


@dataclasses.dataclass
class Result:
    run: shardscope.Run
    store: CountingStore
    seconds: list
    """Each rank's processor time, without the store's."""


class Job:
    """Nobody tells ``watch`` the layout, so the ranks also have to find it and regroup."""

    def __init__(self, tp, pp, dp):
        self.tp, self.pp, self.dp, self.size = tp, pp, dp, tp * pp * dp
        self._seconds = [0.0] * self.size
        self._threads = []
        self._has_step = threading.Event()
        self._step = None

    def run(self, layers):
        store = CountingStore()
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        private.init_without_backend(store, 0, self.size)
        with tempfile.TemporaryDirectory() as logdir, self._stand_ins():
            start = time.thread_time()
            with shardscope.watch(model, logdir=logdir, timeout=TIMEOUT, strict=True) as monitor:
                model(torch.arange(4.0)).square().sum().backward()
                monitor.step()
                monitor.flush()
                self._seconds[0] += time.thread_time() - start + background_seconds()
                for thread in self._threads:
                    thread.join()
                store.is_counting = False
            run = shardscope.load(logdir, stats="count")
        dist.destroy_process_group()
        seconds = [own - store.serving[rank] for rank, own in enumerate(self._seconds)]
        return Result(run, store, seconds)

    @contextlib.contextmanager
    def _stand_ins(self):
        """The other ranks share one grid, and have only one thread each, or they would not fit."""
        propose, gather = handshake.propose, gatherer.Gatherer._gather

        def start_others(*args):
            proposal = propose(*args)
            start = time.thread_time()
            for rank in range(1, self.size):
                thread = threading.Thread(target=self._be_rank, args=(rank, proposal), daemon=True)
                thread.start()
                self._threads.append(thread)
            self._seconds[0] -= time.thread_time() - start
            return proposal

        def share_step(own_gatherer, step):
            if current_rank() == 0:
                self._step = step.result()
                self._has_step.set()
            gather(own_gatherer, step)

        def block_on(keys, key, *_):
            keys.store.wait([key])
            return True

        def regroup(network, view):
            """On the rank's own thread, which is how a request is known to be that rank's."""
            network.model, network.data = network.connect(view, network._store)
            network.view = view

        def for_others(owner, name, theirs):
            real = getattr(owner, name)
            return mock.patch.object(
                owner, name, lambda *args: (theirs if current_rank() else real)(*args)
            )

        with (
            mock.patch.object(handshake, "propose", start_others),
            mock.patch.object(gatherer.Gatherer, "_gather", share_step),
            mock.patch.object(Network, "regroup", regroup),
            mock.patch.object(channel, "GlooGroup", SimulatedGroup),
            mock.patch.object(SimulatedGroup, "meetings", {}),
            for_others(records, "unpack_ranks", functools.cache(records.unpack_ranks)),
            for_others(gatherer, "Worker", lambda *args: None),
            for_others(Keys, "_block_on", block_on),
            many_threads(),
            self._refunding_collections(),
        ):
            yield

    @contextlib.contextmanager
    def _refunding_collections(self):
        """A young collection, too, goes through the objects of all ranks. Only rank 0 pays."""

        def refund(phase, info):
            if current_rank():
                self._seconds[current_rank()] += time.thread_time() * (
                    1 if phase == "start" else -1
                )

        gc.callbacks.append(refund)
        try:
            yield
        finally:
            gc.callbacks.remove(refund)

    def _be_rank(self, rank, proposal):
        own.rank = rank
        rendezvous = Rendezvous(rank, range(self.size), TIMEOUT)
        proposal = proposal._replace(place=Place(0, 0, None, 0, rank))
        types = handshake.Proposal, handshake.Assignment
        grid = rendezvous.negotiate(lambda: proposal, None, *types).grid
        network = Network(rendezvous.store, grid.locate(rank), TIMEOUT, Interface("simulated"))
        rendezvous.confirm(lambda: None)
        rendezvous.finish()
        own_gatherer = gatherer.Gatherer(
            network,
            gatherer.AssumedLayout([0], False, None, None),
            None,
            Messages(strict=True),
            per_replica=False,
            serves_rules=True,
            timeout=TIMEOUT,
        )
        self._has_step.wait()
        step, whole = self._step, network.view.whole_copy()
        copies = [whole if copy.is_whole else copy for copy in step.rows.copies]
        rows = step.rows._replace(copies=copies)
        step = dataclasses.replace(step, rows=rows, evidence=self._evidence_of(rank))
        own_gatherer._gather(mock.Mock(result=lambda: step))
        self._seconds[rank] += time.thread_time()

    def _evidence_of(self, rank):
        """Replicas differ in their inputs, shards in half of their weights, and stages in all."""
        stage, replica, shard = np.unravel_index(rank, (self.pp, self.dp, self.tp))
        stage, replica, shard = int(stage), int(replica), int(shard)
        evidence = self._step.evidence
        [chunk] = evidence.chunks

        def outputs_of(stage):
            return tuple(changed(tensor, replica + stage * self.dp) for tensor in chunk.sent)

        inputs = outputs_of(stage - 1)
        if stage == 0:
            inputs = tuple(changed(tensor, replica) for tensor in chunk.inputs)
        chunk = chunk._replace(inputs=inputs, received=inputs, sent=outputs_of(stage))
        weights = {}
        for key, weight in evidence.weights.items():
            variant = stage * self.tp + shard * key.endswith("weight")
            weights[key] = weight._make(changed(tensor, variant) for tensor in weight)
        return evidence._replace(weights=weights, chunks=[chunk])


def changed(tensor, variant):
    return Fingerprint(tensor.size, tensor.norm + variant, tensor.projection, tensor.is_varied)


@contextlib.contextmanager
def many_threads():
    """A full garbage collection would charge one rank for the objects of all. And thousands of
    threads that each ask for the GIL every 5 ms would get nothing else done.
    """
    young, middle, old = gc.get_threshold()
    interval = sys.getswitchinterval()
    gc.set_threshold(young, middle, 1 << 30)
    sys.setswitchinterval(60)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
        sys.setswitchinterval(interval)


def background_seconds():
    """The processor time of the monitor's threads."""
    seconds = 0.0
    for thread in threading.enumerate():
        if thread.name.startswith("shardscope"):
            seconds += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return seconds
