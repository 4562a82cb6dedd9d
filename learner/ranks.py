"""The ranks of one learner. Rank 0 decides, and tells the others, so that all act at one step."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..common import documents
from ..common.codec import Payload
from ..common.errors import RetryableError, SkerryError
from ..common.kernels import Bytes
from .plan import Apply, Plan, Snapshot

_Value = TypeVar("_Value")

# Most messages fit one broadcast of this size, so a step pays for a single small collective.
_FIRST_BYTES = 1024
_OK, _MISCONFIGURED, _RETRYABLE = b"0", b"1", b"2"


class Ranks:
    """Control traffic goes over gloo, in host memory, and so never waits for a GPU."""

    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.size = dist.get_world_size() if is_distributed else 1

    @functools.cached_property
    def _group(self) -> Any:
        return None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over the ranks."""
        if self.size == 1:
            return list(values)
        return self.sum(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def each(self, value: float) -> list[float]:
        """Every rank's value."""
        return self.total([value * (rank == self.rank) for rank in range(self.size)])

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tensor, group=self._group)
        return tensor

    def send_to_first(self, data: Bytes) -> None:
        if len(data):
            dist.send(torch.from_numpy(data), dst=0, group=self._group)

    def receive(self, data: Bytes, rank: int) -> None:
        if len(data):
            dist.recv(torch.from_numpy(data), src=rank, group=self._group)

    def decide(self, kind: type[_Value], compute: Callable[[], _Value]) -> _Value:
        """What `compute` returns, or the SkerryError that it raises, on rank 0."""
        if self.size == 1:
            return compute()
        return documents.parse(kind, self._from_first(lambda: documents.dump(compute())), "Rank 0")

    def plan(self, compute: Callable[[], Plan]) -> Plan:
        """`decide` for a plan, whose payloads follow it as they are."""
        if self.size == 1:
            return compute()
        payloads: list[Payload] = []

        def set_aside(value: Any) -> Any:
            if not isinstance(value, Payload):
                return vars(value)
            payloads.append(value)
            return value.codec, value.values

        def receive(outline: tuple[str, int]) -> Payload:
            payload = Payload.blank(*outline) if self.rank else payloads.pop(0)
            self._broadcast(payload.data)
            return payload

        text = self._from_first(lambda: json.dumps(compute(), default=set_aside).encode())
        plan = json.loads(text)
        for update in plan["applies"]:
            update["values"] = receive(update["values"])
            update["merged"] = update["merged"] and receive(update["merged"])
        return dataclasses.replace(
            Plan(**plan),
            applies=tuple(Apply(**update) for update in plan["applies"]),
            snapshots=tuple(Snapshot(**snapshot) for snapshot in plan["snapshots"]),
            rows=tuple((start, stop) for start, stop in plan["rows"]),
            likely_next_rows=tuple((start, stop) for start, stop in plan["likely_next_rows"]),
        )

    def _from_first(self, compute: Callable[[], bytes]) -> bytes:
        message = b""
        if self.rank == 0:
            try:
                message = _OK + compute()
            except SkerryError as error:
                kind = _RETRYABLE if isinstance(error, RetryableError) else _MISCONFIGURED
                message = kind + str(error).encode()
        framed = bytearray((len(message).to_bytes(8, "little") + message).ljust(_FIRST_BYTES))
        head = np.frombuffer(framed, np.uint8)[:_FIRST_BYTES]
        self._broadcast(head)
        end = 8 + int.from_bytes(framed[:8], "little")
        if end > _FIRST_BYTES:
            framed = framed.ljust(end)
            self._broadcast(np.frombuffer(framed, np.uint8)[_FIRST_BYTES:])
        kind, body = bytes(framed[8:9]), bytes(framed[9:end])
        if kind != _OK:
            raise (RetryableError if kind == _RETRYABLE else SkerryError)(body.decode())
        return body

    def _broadcast(self, data: Bytes) -> None:
        dist.broadcast(torch.from_numpy(data), src=0, group=self._group)
