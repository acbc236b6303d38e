"""Choose the network interface on which the monitor's gloo groups listen.

Left alone, gloo takes the address of the host's name. On many clusters that is a loopback address,
which nobody notices as long as only NCCL is used.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

from shardscope.exchange import private

_VIRTUAL = ("lo", "docker", "br-", "veth", "virbr", "cni", "flannel")


class Interface(NamedTuple):
    """A network interface, and why it was chosen. With no name and no address, gloo chooses."""

    reason: str
    name: str | None = None
    address: str | None = None

    def __str__(self) -> str:
        return f"{self.name or self.address or 'the default interface'} ({self.reason})"


def choose() -> Interface:
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return Interface(f"GLOO_SOCKET_IFNAME={os.environ['GLOO_SOCKET_IFNAME']}")
    for_nccl = os.environ.get("NCCL_SOCKET_IFNAME")
    name = _first_usable(_nccl_filter(for_nccl)) if for_nccl else None
    if name is not None:
        return Interface(f"NCCL_SOCKET_IFNAME={for_nccl}", name=name)

    store_host = private.store_host() or os.environ.get("MASTER_ADDR")
    address = _address_towards(store_host) if store_host else None
    if address is not None and not _is_loopback(address):
        return Interface(f"the route to {store_host}", address=address)
    # The store may be on this host, under a name that only the others resolve to a real address.
    if _has_other_hosts() and _is_loopback(_address_towards(socket.gethostname())):
        name = _default_route() or _first_usable(lambda name: not name.startswith(_VIRTUAL))
        if name is not None:
            return Interface("this host's name has only a loopback address", name=name)
    return Interface("the address of this host's name")


def _nccl_filter(setting: str) -> Callable[[str], bool]:
    """Read NCCL's list of prefixes. A leading ``^`` excludes them, and ``=`` makes them names."""
    excludes = setting.startswith("^")
    setting = setting.removeprefix("^")
    is_exact = setting.startswith("=")
    listed = setting.removeprefix("=").split(",")
    entries = tuple(entry.partition(":")[0] for entry in listed if entry)

    def accepts(name: str) -> bool:
        is_listed = name in entries if is_exact else name.startswith(entries)
        if excludes:
            return not is_listed and not name.startswith(_VIRTUAL)
        return is_listed

    return accepts


def _first_usable(accepts: Callable[[str], bool]) -> str | None:
    for _, name in socket.if_nameindex():
        if accepts(name) and private.gloo_can_listen(name):
            return name
    return None


def _address_towards(host: str) -> str | None:
    """This host's end of the route. Connecting a UDP socket looks that up, and sends nothing."""
    with contextlib.suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def _default_route() -> str | None:
    with contextlib.suppress(OSError), open("/proc/net/route") as routes:
        for line in routes:
            name, destination, *_ = line.split()
            if destination == "00000000":
                return name
    return None


def _is_loopback(address: str | None) -> bool:
    """Whether gloo would listen on loopback, which is also its fallback for no address."""
    return address is None or ipaddress.ip_address(address.partition("%")[0]).is_loopback


def _has_other_hosts() -> bool:
    environment = os.environ
    if "LOCAL_WORLD_SIZE" in environment:
        return environment["LOCAL_WORLD_SIZE"] != environment.get("WORLD_SIZE")
    return environment.get("SLURM_JOB_NUM_NODES", "1") != "1"
