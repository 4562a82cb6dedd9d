"""The gRPC methods, with their access checks and input limits."""

import asyncio
import hmac
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, NoReturn

import grpc
import numpy as np
import psutil

from skerry.common import documents
from skerry.common.config import costs
from skerry.common.config.run import Spec
from skerry.common.errors import MalformedError, RetryableError, SkerryError
from skerry.common.protocol import messages, slabs, wire
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol.credentials import Credentials
from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Floats
from skerry.syncer.mirror import direct
from .driver import Driver
from .host import Host
from .transfers import Incoming

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode

BYTES_PER_PARAMETER = 12
_STALLED_SECONDS = 120.0
_MAX_ROWS = 2**48


async def _refuse(context: Context, code: Code, reason: str) -> NoReturn:
    await context.abort(code, reason)
    raise AssertionError("abort always raises")


def _is_hang_up(error: Exception) -> bool:
    """Whether the error only means that the other side has gone. Some of gRPC's are private."""
    return type(error).__module__.startswith(("grpc", "asyncio"))


async def _next(stream: AsyncIterator[Any]) -> Any:
    """Raises EOFError if the stream ends or stalls."""
    try:
        async with asyncio.timeout(_STALLED_SECONDS):
            return await anext(stream)
    except (StopAsyncIteration, TimeoutError):
        raise EOFError("the stream ended early") from None


async def _receive(stream: AsyncIterator[pb.Chunk], limit: int) -> wire.Blob:
    blob = wire.Blob(limit)
    while not blob.complete:
        blob.add(await _next(stream))
    return blob


async def _send(context: Context, frames: Iterable[Any]) -> None:
    for frame in frames:
        await context.write(frame)


class Service:
    def __init__(self, host: Host, credentials: Credentials) -> None:
        self._host, self._credentials = host, credentials
        self._incoming: dict[int, dict[int, Incoming]] = {}
        """The pushes that are arriving, by connection and fragment."""

    async def _admit(self, context: Context, admin: bool = False) -> None:
        given = dict(tuple(context.invocation_metadata() or ())).get("authorization", "")
        is_bearer, token = str(given).startswith("Bearer "), str(given).removeprefix("Bearer ")
        is_learner = is_bearer and hmac.compare_digest(
            token.encode(), self._credentials.token.encode()
        )
        is_admin = is_bearer and not is_learner and self._credentials.is_admin(token)
        if not is_learner and not is_admin:
            problem = "wrong" if str(given).removeprefix("Bearer").strip() else "missing"
            reason = f"the token is {problem}. Use the join.json of this syncer's run directory."
            await _refuse(context, Code.UNAUTHENTICATED, reason)
        if admin and not is_admin:
            await _refuse(context, Code.PERMISSION_DENIED, "this needs the token in admin.json.")

    async def _driver(self, context: Context) -> Driver:
        await self._admit(context)
        if self._host.driver is None:
            await _refuse(context, Code.UNAVAILABLE, "the run is not open yet")
        return self._host.driver

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> None:
        await self._admit(context)
        if request.protocol != messages.PROTOCOL:
            reason = f"it speaks protocol {messages.PROTOCOL}, not {request.protocol}."
            await _refuse(context, Code.FAILED_PRECONDITION, f"{reason} Install the same Skerry.")
        await _send(context, wire.to_chunks(documents.dump(self._host.describe())))

    async def Status(self, _request: pb.Empty, context: Context) -> None:
        await self._admit(context)
        await _send(context, wire.to_chunks(json.dumps(self._host.status().as_dict()).encode()))

    async def ReadFile(self, request: pb.FileRequest, context: Context) -> None:
        await self._admit(context)
        file = next((file for file in self._host.run.files if file.sha256 == request.sha256), None)
        if file is None:
            await _refuse(context, Code.NOT_FOUND, "that file is not one of this run's.")
        left = request.size if request.HasField("size") else file.size
        try:
            with open(file.path, "rb") as source:
                source.seek(min(request.offset, file.size))
                while block := await asyncio.to_thread(source.read, min(left, wire.CHUNK_BYTES)):
                    chunk = await asyncio.to_thread(next, wire.to_chunks(block))
                    chunk.last, left = False, left - len(block)
                    await context.write(chunk)
        except OSError as error:
            await _refuse(context, Code.NOT_FOUND, f"it cannot read {file.path}: {error.strerror}.")
        await context.write(pb.Chunk(last=True))

    async def Create(self, chunks: AsyncIterator[pb.Chunk], context: Context) -> pb.Empty:
        await self._admit(context)
        host = self._host
        if host.spec:
            await _refuse(context, Code.ALREADY_EXISTS, "the run exists")
        if host.ended.done():
            await _refuse(context, Code.UNAVAILABLE, "the syncer is stopping")
        if host.changing.locked():
            await _refuse(context, Code.ABORTED, "another learner is creating the run")
        await host.changing.acquire()
        try:
            spec, weights, size, companion = await self._receive_run(chunks)
        except BaseException as error:
            host.changing.release()
            if isinstance(error, SkerryError | EOFError):
                await _refuse(context, Code.INVALID_ARGUMENT, f"{error}.")
            raise
        # Once the first snapshot is being written, the sender's death must not stop it halfway.
        creation = asyncio.create_task(host.create(spec, weights, size, companion))
        creation.add_done_callback(lambda _: host.changing.release())
        try:
            await asyncio.shield(creation)
        except OSError as error:
            await _refuse(context, Code.UNAVAILABLE, f"its disk fails with {error.strerror}")
        return pb.Empty()

    async def _receive_run(
        self, chunks: AsyncIterator[pb.Chunk]
    ) -> tuple[Spec, list[Floats], int, bytes]:
        document = await _receive(chunks, wire.MAX_DOCUMENT_BYTES)
        spec = documents.parse(Spec, document.data.tobytes(), "the layout")
        spec.layout.check()
        sizes, needs_rows = spec.layout.sizes, not self._host.run.recipe.kind.has_own_loop
        if len(spec.digests) != len(sizes) or not int(needs_rows) <= spec.rows < _MAX_ROWS:
            raise MalformedError(
                "this learner did not bring the run's data. A loop of your own needs task: custom"
            )
        needed, memory = BYTES_PER_PARAMETER * sum(sizes), psutil.virtual_memory().total
        if needed > memory:
            raise SkerryError(
                f"{spec.layout.parameters:,} trainable parameters need {needed / 1e9:,.1f} GB on "
                f"the head, which has {memory / 1e9:.1f} GB. Use a larger head, or LoRA"
            )
        weights, total = [], 0
        for size, digest in zip(sizes, spec.digests, strict=True):
            blob = await _receive(chunks, 4 * size)
            payload = Payload("fp32", size, blob.data)
            weights.append(payload.data.view(np.float32))
            total += blob.wire_bytes
            if not math.isfinite(await asyncio.to_thread(codec.root_mean_square, payload)):
                raise MalformedError("the initial weights hold NaN or infinity")
            if await asyncio.to_thread(codec.digest, weights[-1]) != digest:
                raise MalformedError("the initial weights do not match their digest")
        if not 0 <= spec.companion_bytes <= wire.MAX_COMPANION_BYTES:
            raise MalformedError("the model's config and tokenizer are too large")
        if not spec.companion_bytes:
            return spec, weights, total, b""
        return spec, weights, total, (await _receive(chunks, spec.companion_bytes)).data.tobytes()

    async def Session(self, incoming: AsyncIterator[pb.LearnerMessage], context: Context) -> None:
        driver = await self._driver(context)
        connection, outbox = driver.connect()
        self._incoming[connection] = {}

        async def listen() -> None:
            greeted = False
            async for envelope in incoming:
                message = wire.unwrap(envelope)
                if isinstance(message, messages.Hello) and not greeted:
                    greeted = True
                    driver.core.hello(connection, message)
                elif isinstance(message, messages.Report):
                    driver.core.report(connection, message, time.monotonic())
                driver.wake()

        async def speak() -> None:
            while True:
                message = await outbox.get()
                await context.write(wire.wrap(pb.SyncerMessage, message))
                if isinstance(message, messages.Dismissal):
                    return

        tasks = asyncio.create_task(listen()), asyncio.create_task(speak())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            driver.disconnect(connection)
            del self._incoming[connection]
            for task in tasks:
                task.cancel()
            for error in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(error, Exception) and not _is_hang_up(error):
                    log.error("A learner's session broke.", exc_info=error)

    async def Upload(self, frames: AsyncIterator[pb.UploadFrame], context: Context) -> pb.Empty:
        driver = await self._driver(context)
        try:
            first = await _next(frames)
            await self._upload(
                driver, first.connection, wire.read(messages.Push, first.push), frames
            )
        except EOFError as error:
            await _refuse(context, Code.ABORTED, str(error))
        except OSError as error:
            await _refuse(context, Code.UNAVAILABLE, f"its disk fails with {error.strerror}")
        return pb.Empty()

    async def _upload(
        self,
        driver: Driver,
        connection: int,
        push: messages.Push,
        frames: AsyncIterator[pb.UploadFrame],
    ) -> None:
        """One lane of a push. The lane that brings the last slab submits the push."""
        core, sizes = driver.core, driver.spec.layout.sizes
        begun = self._incoming.get(connection, {})
        if not core.heard(connection, time.monotonic()):
            raise EOFError("the connection is over")
        try:
            if push.fragment >= len(sizes):
                raise MalformedError("there is no such fragment")
            if not core.lacks(connection, push):
                return
            if push.fragment not in begun or begun[push.fragment].push != push:
                blank = driver.spill.blank(push.codec, sizes[push.fragment])
                begun[push.fragment] = Incoming(push, blank)
            incoming = begun[push.fragment]
            async for frame in frames:
                size = slabs.wire_bytes(frame.slab)
                if not core.heard(connection, time.monotonic(), size):
                    raise EOFError("the connection is over")
                driver.traffic.up += size
                await incoming.add(frame.slab)
                if incoming.is_complete and begun.get(push.fragment) is incoming:
                    del begun[push.fragment]
                    rms = incoming.root_mean_square
                    core.push(connection, push, incoming.payload, rms, time.monotonic())
                    driver.wake()
        except MalformedError as error:
            begun.pop(push.fragment, None)
            core.malformed(connection, push.fragment, str(error))
            driver.wake()

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        driver = await self._driver(context)
        wanted, found = wire.read(messages.FetchRequest, request), None
        lanes = wanted.lanes or 1
        if not wanted.lane < lanes <= slabs.MAX_LANES:
            reason = f"a fetch has at most {slabs.MAX_LANES} lanes, numbered from 0."
            await _refuse(context, Code.INVALID_ARGUMENT, reason)
        is_known = wanted.fragment < len(driver.spec.layout.sizes)
        try:
            if is_known and driver.core.heard(wanted.connection, time.monotonic()):
                found = await driver.update(wanted)
        except OSError as error:
            await _refuse(context, Code.UNAVAILABLE, f"its disk fails with {error.strerror}")
        if found is None:
            await _refuse(context, Code.ABORTED, "there is nothing newer for this connection")
        update, values = found
        await context.write(wire.wrap(pb.FetchFrame, update))
        for index in range(wanted.lane, values.count, lanes):
            frame, size = await values.frame(index)
            if update.whole:
                driver.traffic.join_down += size
            else:
                driver.traffic.down += size
            driver.core.sent(wanted.connection, size)
            await context.write(frame)

    async def Copy(self, _request: pb.Empty, context: Context) -> None:
        await self._admit(context, admin=True)
        chunks = direct.chunks_of(self._host.run, self._host.directory)
        try:
            while chunk := await asyncio.to_thread(lambda: next(chunks, None)):
                await context.write(chunk)
        except (SkerryError, OSError) as error:
            await _refuse(context, Code.FAILED_PRECONDITION, str(error))

    async def Rollback(self, request: pb.RollbackRequest, context: Context) -> pb.Empty:
        await self._admit(context, admin=True)
        try:
            await asyncio.shield(self._host.roll_back(request.global_step))
        except (SkerryError, OSError) as error:
            await _refuse(context, Code.FAILED_PRECONDITION, str(error))
        return pb.Empty()

    async def Steer(self, request: pb.Order, context: Context) -> pb.Answer:
        await self._admit(context, admin=True)
        if not messages.Action.UNKNOWN < request.action <= max(messages.Action):
            await _refuse(context, Code.INVALID_ARGUMENT, "it does not know that order.")
        try:
            order = wire.read(messages.Order, request)
            if order.action == messages.Action.PRICE:
                costs.set_price(self._host.directory, order.learner, order.dollars_per_hour or 0.0)
                return pb.Answer(global_step=self._host.status().global_step)
            if self._host.driver is None:
                raise SkerryError("no learner has joined the run yet.")
            return pb.Answer(global_step=await self._host.driver.steer(order))
        except RetryableError as error:
            await _refuse(context, Code.UNAVAILABLE, str(error))
        except (SkerryError, OSError) as error:
            await _refuse(context, Code.FAILED_PRECONDITION, str(error))
