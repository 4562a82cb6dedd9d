"""The control messages that one connection has yet to be sent."""

import asyncio
from collections import deque

from skerry.common.protocol.messages import HEARTBEAT_SECONDS, Directive, SyncerMessage


class Outbox:
    """A slow reader's old directive is replaced."""

    def __init__(self) -> None:
        self._messages: deque[SyncerMessage] = deque()
        self._filled = asyncio.Event()
        self._last: tuple[Directive | None, float] = None, 0.0

    def put(self, message: SyncerMessage, now: float) -> None:
        if isinstance(message, Directive):
            if message == self._last[0] and now - self._last[1] < HEARTBEAT_SECONDS / 2:
                return
            self._last = message, now
            if self._messages and isinstance(self._messages[-1], Directive):
                self._messages.pop()
        self._messages.append(message)
        self._filled.set()

    async def get(self) -> SyncerMessage:
        while not self._messages:
            self._filled.clear()
            await self._filled.wait()
        return self._messages.popleft()
