"""Which network interface gloo uses.

By itself it takes the address of this machine's name, which on most cloud images is a loopback one.
"""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_for_gloo() -> None:
    """The one that leads to torchrun's first node, unless the user has chosen."""
    environment = os.environ
    is_one_node = environment.get("LOCAL_WORLD_SIZE", "") == environment.get("WORLD_SIZE")
    first = "127.0.0.1" if is_one_node else environment.get("MASTER_ADDR")
    if first and _VARIABLE not in environment and (name := _leading_to(first)):
        environment[_VARIABLE] = name


def _leading_to(host: str) -> str | None:
    with contextlib.suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        if ipaddress.ip_address(address[0]).is_loopback and host not in (address[0], "localhost"):
            return _default_route()  # This is the first node, and the others come from outside.
        with socket.socket(family, socket.SOCK_DGRAM) as unsent:
            unsent.connect(address)
            own = unsent.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(it.address == own for it in addresses):
                return name
    return None


def _default_route() -> str | None:
    """Or else any route, on a network that has no gateway."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    return min(routes, key=lambda it: it[1] != "00000000")[0] if routes else None
