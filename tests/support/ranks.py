"""Run a function on several real ranks.

The whole suite shares one warm worker process for each set of imports. It forks the ranks of
each test, which takes milliseconds, and leaves them free to die.
"""

import dataclasses
import datetime
import logging
import multiprocessing
import pathlib
import pickle
import signal
import tempfile
import time
import traceback
import warnings

import torch
import torch.distributed as dist

from support.warm_up import warm_up

OWN_MODULES = r"shardscope(_hooks)?(\.|$)"


@dataclasses.dataclass
class Outcome:
    value: object = None
    error: str | None = None
    log: list = dataclasses.field(default_factory=list)
    """The level and text of each of shardscope's messages."""
    status: int | None = None

    @property
    def warnings(self):
        return [text for level, text in self.log if level >= logging.WARNING]


class Ranks:
    def __init__(self, *imports):
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=_serve, args=(theirs, imports))
        self._process.start()
        theirs.close()

    def outcomes(self, size, function, *args, limit=240, **kwargs):
        """What became of each rank, failures included."""
        self._pipe.send((size, pickle.dumps((function, args, kwargs)), limit))
        return self._pipe.recv()

    def __call__(self, size, function, *args, **kwargs):
        """The same, if every rank ends well."""
        outcomes = self.outcomes(size, function, *args, **kwargs)
        errors = [f"rank {rank}: {o.error}" for rank, o in enumerate(outcomes) if o.error]
        assert not errors, "\n".join(errors)
        assert [outcome.status for outcome in outcomes] == [0] * size
        return outcomes

    def close(self):
        self._pipe.close()
        self._process.join()


def _serve(pipe, imports):
    torch.set_num_threads(1)
    warm_up(*imports)
    while True:
        try:
            size, job, limit = pipe.recv()
        except EOFError:
            return
        pickle.loads(job)  # Imports the test's module once, before the forks.
        with tempfile.TemporaryDirectory() as folder:
            pipe.send(_run(size, job, limit, pathlib.Path(folder)))


def _run(size, job, limit, folder):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(r, size, job, folder)) for r in range(size)]
    for process in ranks:
        process.start()
    deadline, outcomes = time.monotonic() + limit, []
    for rank, process in enumerate(ranks):
        process.join(max(deadline - time.monotonic(), 0))
        outcome, result = Outcome(error="it left no result"), folder / str(rank)
        if process.is_alive():
            process.kill()
            process.join()
            outcome = Outcome(error=f"it was still running after {limit} s")
        elif result.exists():
            outcome = pickle.loads(result.read_bytes())
        outcomes.append(dataclasses.replace(outcome, status=process.exitcode))
    return outcomes


def _rank(rank, size, job, folder):
    # After a fork, torch makes its thread pool again at the first use, without a lock. Two threads
    # that get there together fail with "Invalid thread pool", so this is made the first use.
    torch.set_num_threads(1)
    torch.manual_seed(0)  # As in a test's own process. The worker's seed is a random one.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    warnings.filterwarnings("error", module=OWN_MODULES)
    outcome = Outcome()
    handler = logging.Handler()
    handler.emit = lambda record: outcome.log.append((record.levelno, handler.format(record)))
    logging.getLogger("shardscope").addHandler(handler)
    try:
        _connect(rank, size, folder)
        function, args, kwargs = pickle.loads(job)
        outcome.value = function(*args, **kwargs)
    except BaseException:
        outcome.error = traceback.format_exc()
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


def _connect(rank, size, folder):
    store = dist.FileStore(str(folder / "store"), size)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    # A rank that ended at once would break the connection of one that is still making it.
    store.set(f"connected/{rank}", "")
    store.wait([f"connected/{other}" for other in range(size)], timeout)
