"""Moves the messages of a client on this machine from its gRPC stream to a Unix socket.

In Python, gRPC hands each message between several threads at both ends, which is half of a call's
round trip. The stream still checks the token and watches for a frozen peer, and the two end together.
"""

import asyncio
import secrets
import socket
from typing import cast

from cluster_mgr.service.host import Host
from cluster_mgr.service.outbox import Outbox
from lease_core import limits
from lease_core.effects import Link
from lease_core.messages import Shortcut
from lease_core.rpc.framing import Unframer, frame
from lease_core.rpc.gen.leaselet_internal_pb2 import Envelope

_TICKET_BYTES = 16


class Shortcuts:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.offers: dict[bytes, tuple[Link, Outbox]] = {}
        self._name = ""

    async def listen(self) -> None:
        # An abstract name leaves no file behind. Anyone can connect to one, hence the tickets.
        name = f"leaselet-{secrets.token_hex(8)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{name}")
        self._server = await asyncio.get_running_loop().create_unix_server(lambda: _Connection(self), sock=listener)
        self._name = name

    def offer(self, link: Link, outbox: Outbox) -> None:
        ticket = secrets.token_bytes(_TICKET_BYTES)
        self.offers[ticket] = link, outbox
        outbox.when_ended(lambda: self.offers.pop(ticket, None))
        outbox.put(Shortcut(self._name, ticket))


class _Connection(asyncio.Protocol):
    def __init__(self, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts
        self._ticket = b""
        self._taken: tuple[Link, Outbox] | None = None
        self._unframer = Unframer()
        self._can_write = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._can_write.set()
        self._timer = asyncio.get_running_loop().call_later(limits.NODE_SILENCE_S, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        if self._taken is None:
            data = self._take_ticket(data)
        if self._taken and not self._taken[1].is_closed:
            for message in self._unframer.feed(data):
                self._shortcuts.host.receive(self._taken[0], message)

    def connection_lost(self, error: Exception | None) -> None:
        self._can_write.set()
        if self._taken:
            self._shortcuts.host.close_link(*self._taken)

    def pause_writing(self) -> None:
        self._can_write.clear()

    def resume_writing(self) -> None:
        self._can_write.set()

    def _take_ticket(self, data: bytes) -> bytes:
        self._ticket += data
        if len(self._ticket) >= _TICKET_BYTES:
            self._timer.cancel()
            self._taken = self._shortcuts.offers.pop(self._ticket[:_TICKET_BYTES], None)
            if self._taken:
                self._taken[1].shortcut = self._write
                self._taken[1].when_ended(self._transport.abort)
            else:
                self._transport.abort()
        return self._ticket[_TICKET_BYTES:]

    async def _write(self, envelope: Envelope) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(envelope))
            if not self._can_write.is_set():
                await self._can_write.wait()
