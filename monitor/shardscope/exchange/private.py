"""Every private or unstable torch API that the exchange needs."""

from __future__ import annotations

import datetime
import os
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist


def own_store_connection() -> dist.Store:
    """The default group's store. A shared connection would make training wait for the monitor."""
    store = dist.distributed_c10d._get_default_store()
    return _cloned(store) or store


def blocking_connection(store: Any) -> dist.Store | None:
    """One to the same keys, on which waiting costs nothing and holds up nobody.

    Only a TCPStore has that: a FileStore would poll its file a hundred times a second.
    """
    return _cloned(store) if _is_tcp(store) else None


def is_hosted_by_rank_0(store: dist.Store) -> bool:
    """Under torchrun, its agent is the host."""
    return _is_tcp(store) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _is_tcp(store: Any) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


def _cloned(store: Any) -> dist.Store | None:
    try:
        return cast(dist.Store, store.clone())
    except (AttributeError, RuntimeError):  # Older torch, or a store written in Python.
        return None


def gloo_group(store: dist.Store, index: int, size: int, timeout: float) -> Any:
    """A group that needs only its members, and that ``destroy_process_group`` leaves alone."""
    duration = datetime.timedelta(seconds=timeout)
    return torch._C._distributed_c10d.ProcessGroupGloo(store, index, size, duration)


def gather_options(root: int) -> Any:
    options = torch._C._distributed_c10d.GatherOptions()
    options.rootRank = root
    return options


def broadcast_options(root: int) -> Any:
    options = torch._C._distributed_c10d.BroadcastOptions()
    options.rootRank = root
    return options


def before_store_is_freed(callback: Callable[[], None]) -> weakref.finalize[..., Any]:
    """``destroy_process_group`` frees the default group, and with it a store that it hosts."""

    def call(kept_alive: dist.Store) -> None:
        callback()

    store = dist.distributed_c10d._get_default_store()
    finalizer = weakref.finalize(dist.group.WORLD, call, store)
    finalizer.atexit = False
    return finalizer
