"""The ranks that torchrun has started the doctor on."""

from __future__ import annotations

import contextlib
import datetime
import os
from typing import Any

import torch.distributed as dist

from shardscope.core.waiting import wait_until
from shardscope.doctor import training
from shardscope.doctor.findings import Finding
from shardscope.exchange import private


class Cluster:
    FIX = (
        "start the same command on every node, and set GLOO_SOCKET_IFNAME to an interface on which"
        " the nodes reach each other, with no firewall between their ports"
    )

    def __init__(self) -> None:
        is_launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.rank = int(os.environ["RANK"]) if is_launched else 0
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if is_launched else 1
        self._store: Any = None

    def check(self) -> Finding:
        timeout = datetime.timedelta(seconds=training.TIMEOUT)
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined,unused-ignore]
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"shardscope doctor/{attempt}", store)
        # A real backend would connect on its own terms, and it is the monitor's that are in doubt.
        private.init_without_backend(self._store, self.rank, self.size)
        try:
            return training.connections()
        finally:
            dist.destroy_process_group()

    def total(self, own: int) -> int:
        """The sum over the ranks that answer in time. torchrun would stop the others at an exit."""
        store = self._store
        if store is None:
            return own
        with contextlib.suppress(RuntimeError):  # The store's host is gone.
            store.add("failures", own)
            store.add("answered", 1)
            wait_until(lambda: store.add("answered", 0) == self.size, training.TIMEOUT / 2)
            own = store.add("failures", 0)
            store.add("leaving", 1)
            if not self.rank:  # It may be the host.
                wait_until(lambda: store.add("leaving", 0) == self.size, 2.0)
        return own
