"""Every private or unstable torch API that the exchange needs."""

from __future__ import annotations

import datetime
import importlib
import os
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist


def store_connections() -> tuple[dist.Store, dist.Store | None]:
    """A new connection to the default store, and a spare one if the first is worth blocking on.

    The spare is the default store itself. Blocking on that would make training wait.
    """
    store = dist.distributed_c10d._get_default_store()
    clone = _cloned(store)
    if clone is None or isinstance(_innermost(store), dist.FileStore):
        return clone or store, None
    return clone, store


def blocking_connection(store: Any) -> dist.Store | None:
    """A connection to the same keys, on which waiting costs nothing and holds up nobody.

    Only a TCPStore has that: a FileStore would poll its file a hundred times a second.
    """
    return _cloned(store) if _is_tcp(store) else None


def is_hosted_by_rank_0(store: dist.Store) -> bool:
    """Whether rank 0 hosts the store. Under torchrun, the agent does."""
    return _is_tcp(store) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _is_tcp(store: Any) -> bool:
    return isinstance(_innermost(store), dist.TCPStore)


def _innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _cloned(store: Any) -> dist.Store | None:
    try:
        return cast(dist.Store, store.clone())
    except (AttributeError, RuntimeError):  # Older torch, or a store written in Python.
        return None


def store_host() -> str | None:
    """Where the default group's store is, if it is a TCPStore."""
    if not dist.is_initialized():
        return None
    store = _innermost(dist.distributed_c10d._get_default_store())
    return str(store.host) if isinstance(store, dist.TCPStore) else None


def init_without_backend(store: dist.Store, rank: int, size: int) -> None:
    """Make a default group that has ranks and a store, and cannot communicate."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)


def gloo_can_listen(interface: str) -> bool:
    try:
        torch._C._distributed_c10d.ProcessGroupGloo.create_device(interface=interface)
    except RuntimeError:  # It is down, or has no address.
        return False
    return True


def gloo_group(
    store: dist.Store, index: int, size: int, timeout: float, name: str | None, address: str | None
) -> Any:
    """A group that needs only its members, and that ``destroy_process_group`` leaves alone.

    It listens on the interface with that name or address, if one is given.
    """
    duration = datetime.timedelta(seconds=timeout)
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    if name is None and address is None:
        return gloo(store, index, size, duration)
    options = gloo._Options()
    options._timeout = duration
    options._devices = [gloo.create_device(hostname=address or "", interface=name or "")]
    return gloo(store, index, size, options)


def gather_options(root: int) -> Any:
    options = torch._C._distributed_c10d.GatherOptions()
    options.rootRank = root
    return options


def broadcast_options(root: int) -> Any:
    options = torch._C._distributed_c10d.BroadcastOptions()
    options.rootRank = root
    return options


def before_store_is_freed(callback: Callable[[], None]) -> weakref.finalize[..., Any]:
    """Call back when ``destroy_process_group`` frees the default group, before its store goes."""

    def call(kept_alive: dist.Store) -> None:
        callback()

    store = dist.distributed_c10d._get_default_store()
    finalizer = weakref.finalize(dist.group.WORLD, call, store)
    finalizer.atexit = False
    return finalizer
