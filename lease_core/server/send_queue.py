"""What waits to be written to one link."""

import asyncio
from collections.abc import Callable

from lease_core import limits
from lease_core.messages import Message, weight_bytes


class SendQueue:
    """Has one reader, since a gRPC stream takes one write at a time."""

    def __init__(self) -> None:
        self.is_closed = False
        self._on_end: list[Callable[[], object]] = []
        self._messages: list[Message] = []
        self._size_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._on_room: list[Callable[[], None]] = []

    @property
    def is_full(self) -> bool:
        """It still takes messages, but whoever makes bulk data should wait for room."""
        return self._size_bytes > limits.MAX_UNSENT_BYTES

    def put(self, message: Message) -> None:
        if not self.is_closed:
            self._messages.append(message)
            self._size_bytes += weight_bytes(message)
            self._wake()

    def when_room(self, callback: Callable[[], None]) -> None:
        self._on_room.append(callback)

    def when_ended(self, callback: Callable[[], object]) -> None:
        self._on_end.append(callback)

    def close(self) -> None:
        """What has been put can still be taken."""
        self.is_closed = True
        self._wake()
        self._make_room()
        while self._on_end:
            self._on_end.pop()()

    async def take(self) -> list[Message]:
        """All that there is, waiting if there is none. Empty once closed."""
        while not self._messages and not self.is_closed:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        messages, self._messages = self._messages, []
        self._make_room()
        return messages

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _make_room(self) -> None:
        self._size_bytes = 0
        while self._on_room:
            self._on_room.pop()()
