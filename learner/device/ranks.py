"""Collectives among one learner's ranks, by which rank 0's decisions reach the others."""

import contextlib
import functools
import ipaddress
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist

from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.tensors.kernels import Bytes

_Value = TypeVar("_Value")

# Most messages fit one broadcast of this size, so a step pays for a single small collective.
_FIRST_BYTES = 1024
_OK, _MISCONFIGURED, _RETRYABLE = b"0", b"1", b"2"


def _new_group() -> Any:
    choose_for_gloo()
    return dist.new_group(backend="gloo")


class Ranks:
    """Control traffic goes over gloo, in host memory, and so never waits for a GPU."""

    def __init__(self, has_own_group: bool = False) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.size = dist.get_world_size() if is_distributed else 1
        if has_own_group and self.size > 1:
            self._group = _new_group()

    @functools.cached_property
    def _group(self) -> Any:
        return None if dist.get_backend() == "gloo" else _new_group()

    @functools.cached_property
    def background(self) -> "Ranks":
        """The same ranks, for use by one other thread. All must ask for it at the same point."""
        return Ranks(has_own_group=True)

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over the ranks."""
        if self.size == 1:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def each(self, value: float) -> list[float]:
        """Every rank's value."""
        return self.total([value if rank == self.rank else 0 for rank in range(self.size)])

    def add_up(self, data: Bytes) -> None:
        dist.all_reduce(torch.from_numpy(data), group=self._group)

    def send(self, data: Bytes, rank: int) -> None:
        if len(data):
            dist.send(torch.from_numpy(data), dst=rank, group=self._group)

    def receive(self, data: Bytes, rank: int) -> None:
        if len(data):
            dist.recv(torch.from_numpy(data), src=rank, group=self._group)

    def decide(self, kind: type[_Value], compute: Callable[[], _Value]) -> _Value:
        """What `compute` returns, or the SkerryError that it raises, on rank 0."""
        if self.size == 1:
            return compute()
        return documents.parse(kind, self.from_first(lambda: documents.dump(compute())), "Rank 0")

    def from_first(self, compute: Callable[[], bytes]) -> bytes:
        message = b""
        if self.rank == 0:
            try:
                message = _OK + compute()
            except SkerryError as error:
                kind = _RETRYABLE if isinstance(error, RetryableError) else _MISCONFIGURED
                message = kind + str(error).encode()
        framed = bytearray((len(message).to_bytes(8, "little") + message).ljust(_FIRST_BYTES))
        head = np.frombuffer(framed, np.uint8)[:_FIRST_BYTES]
        self.broadcast(head)
        end = 8 + int.from_bytes(framed[:8], "little")
        if end > _FIRST_BYTES:
            framed = framed.ljust(end)
            self.broadcast(np.frombuffer(framed, np.uint8)[_FIRST_BYTES:])
        kind, body = bytes(framed[8:9]), bytes(framed[9:end])
        if kind != _OK:
            raise (RetryableError if kind == _RETRYABLE else SkerryError)(body.decode())
        return body

    def broadcast(self, data: Bytes) -> None:
        dist.broadcast(torch.from_numpy(data), src=0, group=self._group)


_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_for_gloo() -> None:
    """Sets gloo's interface to the one that reaches torchrun's first node, if it is unset.

    gloo would take the address of this machine's name, which on most cloud images is loopback.
    """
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
            if any(entry.address == own for entry in addresses):
                return name
    return None


def _default_route() -> str | None:
    """The interface of the default route, or of any route on a network with no gateway."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    return min(routes, key=lambda route: route[1] != "00000000")[0] if routes else None
