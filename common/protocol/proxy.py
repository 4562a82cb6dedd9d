"""Decides whether a connection to the syncer goes through the machine's HTTP proxy.

gRPC sends everything to a proxy that the environment names. Most are set for the internet's sake,
know no private address and let only port 443 through. So a syncer that answers is called directly.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import time

from .join import split_address

_VARIABLES = "grpc_proxy", "https_proxy", "http_proxy"
"""The variables that name a proxy, in the order in which gRPC reads them."""
_direct: set[str] = set()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def variable_for(address: str) -> str | None:
    """The variable that names the proxy to use, if one is needed."""
    variable = next((name for name in _VARIABLES if os.environ.get(name)), None)
    if variable is None or address in _direct or _answers(address, int(time.monotonic() / 10)):
        return None
    return variable


@functools.lru_cache(16)
def _answers(address: str, _period: int) -> bool:
    host, port = split_address(address, "The syncer's address")
    with contextlib.suppress(OSError, UnicodeError):
        if not is_loopback(host):
            socket.create_connection((host.strip("[]"), port), timeout=2).close()
        _direct.add(address)
    return address in _direct
