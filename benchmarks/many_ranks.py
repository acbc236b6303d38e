"""What a rank costs the job: its sockets on real processes, and start-up in a simulated job."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import multiprocessing
import os
import socket
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import shardscope
import simulated_job
from shardscope.exchange import private
from shardscope.startup import rendezvous


@dataclasses.dataclass
class Result:
    layout: object
    sockets: list
    """Those that each rank has added."""


def count_sockets():
    count = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            count += os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:")
    return count


def host_store(listener):
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def be_rank(rank, tp, size, port, logdir):
    """Nobody says that there are tensor-parallel ranks, so they have two sets of groups."""
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    private.init_without_backend(store, rank, size)  # gloo's own would be a mesh of all ranks.
    torch.manual_seed(rank % tp)
    model = nn.Linear(4, 4)
    before = count_sockets()
    with shardscope.watch(model, logdir=logdir, kinds=["activation", "weight"]) as monitor:
        for _ in range(2):
            model(torch.arange(4.0) + rank // tp).square().sum().backward()
            monitor.step()
            monitor.flush()
        store.set(f"sockets/{rank}", str(count_sockets() - before))
        store.wait([f"sockets/{other}" for other in range(size)])


def launch(tp, dp):
    """The store is this process's, as it is the agent's under torchrun."""
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    logging.getLogger("shardscope").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    size, context = tp * dp, multiprocessing.get_context("fork")
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as logdir:
        shardscope.watch(nn.Identity(), logdir=logdir).close()  # Compiles the kernel, once.
        arguments = (tp, size, port, logdir)
        processes = [context.Process(target=be_rank, args=(n, *arguments)) for n in range(size)]
        for process in processes:
            process.start()
        store = host_store(listener)
        for process in processes:
            process.join()
        assert not any(process.exitcode for process in processes)
        run = shardscope.load(logdir)
    assert run.steps.tolist() == [1, 2]
    return Result(run.layout, [int(store.get(f"sockets/{rank}")) for rank in range(size)])


def in_new_process(function, *args):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def on_real_processes(tp, dp):
    return in_new_process(launch, tp, dp)


def store_costs():
    """The seconds that a real store takes for a request, and for each key or value in a batch."""
    store = host_store(socket.create_server(("127.0.0.1", 0)))
    keys = [f"{number:100}" for number in range(2000)]
    start = time.perf_counter()
    for _ in keys:
        store.add("counter", 1)
    middle = time.perf_counter()
    store.multi_set(keys, keys)
    store.multi_get(keys)
    return (middle - start) / len(keys), (time.perf_counter() - middle) / (4 * len(keys))


def simulate(tp, pp, dp):
    torch.set_num_threads(1)
    logging.getLogger("shardscope").setLevel(logging.ERROR)
    # The simulated ranks share one process, so they would all warn that the others are late.
    rendezvous._PATIENCE = math.inf
    simulated_job.Job(1, 1, 2).run(layers=1)  # Loads the code.
    result = simulated_job.Job(tp, pp, dp).run(layers=16)
    layout, store = result.run.layout, result.store
    assert (layout.tp, layout.pp, layout.dp) == (tp, pp, dp) and result.run.present.all()
    request, item = store_costs()
    seconds = [
        own + request * store.requests[rank] + item * store.items[rank]
        for rank, own in enumerate(result.seconds)
    ]
    return (
        f"{layout!s:42}{sum(store.bytes.values()) / layout.size:9,.0f}"
        f"{sum(store.requests.values()) / layout.size:10.0f}"
        f"{seconds[0]:9.2f} s{max(seconds[1:]):9.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16384], help="simulated")
    sizes = parser.parse_args().ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for tp, dp in ((1, 100), (10, 10)):
        result = on_real_processes(tp, dp)
        print(f"{result.layout}: at most {max(result.sockets)} sockets added to a rank")

    print("\nStart-up and one step, simulated: the store's traffic for each rank, and their times")
    print(f"{'':42}{'bytes':>9}{'requests':>10}{'rank 0':>11}{'any other':>11}")
    for layout in [(1, 1, size) for size in sizes] + [(8, 16, size // 128) for size in sizes]:
        print(in_new_process(simulate, *layout), flush=True)


if __name__ == "__main__":
    main()
