"""Train the runs of the corpus and pack them: ``make corpus``, perhaps with ``RECIPES=``.

Each run has a process of its own, since the trainers patch torch and keep global state.
"""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from corpus import packing
from corpus.catalogue import RECIPES, RUNS, SCENARIOS

FOLDER = Path("runs/corpus")
STACKS = {"titan": ".venv/stacks", "megatron": ".venv/megatron-0.21.0"}
"""The packages of the recipes that need a process group. They would get in the others' way."""


def environment_of(name):
    environment = dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
    stack = STACKS.get(RECIPES[name].function.partition(".")[0])
    if stack is not None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
        environment.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        environment["PYTHONPATH"] += os.pathsep + stack
    return environment


def main(names):
    RUNS.mkdir(exist_ok=True)
    for name in names:
        for scenario in SCENARIOS:
            logdir = FOLDER / f"{name}.{scenario}"
            shutil.rmtree(logdir, ignore_errors=True)
            command = [sys.executable, "-m", "corpus.record", FOLDER, name, scenario]
            subprocess.run(command, env=environment_of(name), check=True)
            packing.pack(logdir, RUNS / f"{logdir.name}.npz.xz")


if __name__ == "__main__":
    main(sys.argv[1:] or list(RECIPES))
