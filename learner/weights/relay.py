"""Moves plans and payloads between a learner's ranks, each of which gets only its own part.

Payloads travel in one background thread on each rank, over a gloo group of their own. Every rank
queues the same transfers at the same step boundaries, so the threads need no other agreement.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from skerry.common.tensors.codec import Payload, encoded_size
from skerry.common.tensors.kernels import Bytes
from skerry.learner.client.transfers import on_disk
from skerry.learner.core.plan import Apply, Encode, Fetched, Plan
from skerry.learner.device.ranks import Ranks
from .shards import ShardedFragment

SMALL_BYTES = 1 << 22
"""A step waits a few milliseconds for a broadcast up to this size, and applies it a step sooner."""


class Relay:
    def __init__(
        self,
        ranks: Ranks,
        sizes: Sequence[int],
        shards: Sequence[ShardedFragment],
        allocate: Callable[[int], Bytes],
    ) -> None:
        """Without `shards`, each rank's part of a fragment is all of it."""
        self._ranks, self._background = ranks, ranks.background
        self._sizes, self._shards, self._allocate = sizes, shards, allocate
        self._pool = ThreadPoolExecutor(1, "skerry-relay")
        self._numbers: dict[Payload, int] = {}
        """The number that rank 0 has given each download that it has announced."""
        self._counter = itertools.count()
        self._parts: dict[int, Future[Payload]] = {}
        self._pushed: dict[int, Payload] = {}
        """This rank's part of each fragment's open push."""

    def close(self) -> None:
        self._pool.shutdown()

    def has_delivered(self, values: Payload) -> bool:
        """On rank 0: whether a step could apply this download without waiting for long."""
        if self._ranks.size == 1 or values.data.nbytes <= SMALL_BYTES:
            return True
        return values in self._numbers and self._parts[self._numbers[values]].done()

    def share(self, decide: Callable[[], tuple[Plan, Sequence[Fetched]]]) -> Plan:
        """The plan of rank 0, with this rank's parts in place of whole payloads.

        `decide` also returns the downloads that later plans will apply, which set out now.
        """
        if self._ranks.size == 1:
            return decide()[0]
        fields, downloads = json.loads(self._ranks.from_first(lambda: self._describe(*decide())))
        sources = {number: values for values, number in self._numbers.items()}
        self._parts = {
            number: self._parts.get(number)
            or self._pool.submit(self._scatter, sources.get(number), *what)
            for number, *what in downloads
        }
        for update in fields["applies"]:
            update["values"] = self._parts.pop(update["values"]).result()
            if update["merged"] is not None:
                merged = update["merged"] = self._pushed.pop(update["fragment"])
                merged.wait(merged.values)
        self._numbers = {
            values: number for values, number in self._numbers.items() if number in self._parts
        }
        return dataclasses.replace(
            Plan(**fields),
            applies=tuple(Apply(**update) for update in fields["applies"]),
            encodes=tuple(Encode(**encode) for encode in fields["encodes"]),
            rows=tuple((start, stop) for start, stop in fields["rows"]),
            likely_next_rows=tuple((start, stop) for start, stop in fields["likely_next_rows"]),
        )

    def _describe(self, plan: Plan, waiting: Sequence[Fetched]) -> bytes:
        """The plan as JSON, in which a download is its number and this learner's own push is -1."""
        downloads = [
            *(Fetched(update.fragment, update.values, update.whole) for update in plan.applies),
            *waiting,
        ]
        known = self._numbers
        self._numbers = numbers = {
            download.values: known[download.values]
            if download.values in known
            else next(self._counter)
            for download in downloads
        }
        outlines = [
            (numbers[download.values], download.fragment, download.values.codec, download.whole)
            for download in downloads
        ]
        return json.dumps(
            [plan, outlines],
            default=lambda value: (
                numbers.get(value, -1) if isinstance(value, Payload) else vars(value)
            ),
        ).encode()

    def _scatter(self, source: Payload | None, fragment: int, codec: str, whole: bool) -> Payload:
        ranks, shards = self._background, self._shards[fragment] if self._shards else None
        if source and not shards:
            ranks.broadcast(source.data)
            return source
        values = shards.size if shards else self._sizes[fragment]
        allocate = on_disk if whole else self._allocate
        own = Payload(codec, values, allocate(encoded_size(codec, values)))
        if not shards:
            ranks.broadcast(own.data)
        elif not source:
            ranks.receive(own.data, 0)
        else:
            for rank in range(ranks.size):
                part = Payload.blank(codec, shards.sizes[rank]) if rank else own
                for in_whole, in_part in shards.pairs(source, part, rank):
                    in_part[:] = in_whole
                if rank:
                    ranks.send(part.data, rank)
        return own

    def push(self, fragment: int, own: Payload, shared: Payload | None) -> Payload | None:
        """`gather`, which also keeps this rank's part for the round that merges it."""
        own, whole = self.gather(fragment, own, shared)
        if self._ranks.size > 1:
            self._pushed[fragment] = own
        return whole

    def gather(
        self, fragment: int, own: Payload, shared: Payload | None
    ) -> tuple[Payload, Payload | None]:
        """This rank's part and, at least on rank 0, the whole. Both are complete after `wait`.

        `shared` has this rank's values in the blocks that straddle ranks.
        """
        if not self._shards:
            return own, own
        whole = None if self._ranks.rank else Payload.blank(own.codec, self._sizes[fragment])
        job = self._pool.submit(self._gather, self._shards[fragment], own, shared, whole)

        def later(payload: Payload) -> Payload:
            return dataclasses.replace(payload, wait=lambda _values: job.result())

        return later(own), whole and later(whole)

    def _gather(
        self, shards: ShardedFragment, own: Payload, shared: Payload | None, whole: Payload | None
    ) -> None:
        ranks = self._background
        own.wait(own.values)
        if shared:
            shared.wait(shared.values)
            ranks.add_up(shared.data)  # Each byte is 0 on all ranks but one.
            shards.encode_shared_blocks(shared, own)
        if whole is None:
            ranks.send(own.data, 0)
            return
        for rank in range(ranks.size):
            part = Payload.blank(own.codec, shards.sizes[rank]) if rank else own
            if rank:
                ranks.receive(part.data, rank)
            for in_whole, in_part in shards.pairs(whole, part, rank):
                in_whole[:] = in_part
