"""One link to an agent or the head, on gRPC's synchronous API.

An event loop of our own would disturb the user's, and threads are as fast here.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from lease_core import addresses, limits
from lease_core.errors import ErrorCode
from lease_core.messages import Hello, Message, Refused, Shortcut
from lease_core.rpc import codec
from lease_core.rpc.auth import credentials
from lease_core.rpc.channels import CLIENT_OPTIONS, interpret
from lease_core.rpc.framing import Unframer, frame
from lease_core.rpc.gen.leaselet_internal_pb2 import Envelope
from lease_core.rpc.gen.leaselet_internal_pb2_grpc import LinksStub


class StreamLink:
    """Opens with a Hello. An agent on this machine answers with a shortcut, which then carries all messages."""

    def __init__(
        self,
        address: str,
        token: str,
        on_messages: Callable[["StreamLink", list[Message]], None],
        on_lost: Callable[["StreamLink", Refused], None],
    ) -> None:
        self.address = address
        # Whether the writing thread has nothing to do, and so could run an errand at once.
        self.is_idle = False
        self._on_messages = on_messages
        self._on_lost = on_lost
        self._queue: SimpleQueue[Message | Callable[[], None] | None] = SimpleQueue()
        self._is_answered = threading.Event()
        self._shortcut: socket.socket | None = None
        self._channel = grpc.insecure_channel(address, options=CLIENT_OPTIONS)
        self._call = LinksStub(self._channel).Open(self._outgoing(), metadata=credentials(token))
        self._reader = threading.Thread(target=self._read, name=f"leaselet {address}", daemon=True)
        self._shortcut_reader = threading.Thread(target=self._read_shortcut, name="leaselet shortcut", daemon=True)

    def start(self) -> None:
        self._reader.start()

    def put(self, item: Message | Callable[[], None]) -> None:
        """A message to send, or an errand for the writing thread."""
        self._queue.put(item)

    def close(self) -> None:
        """Hangs up once what has been put is sent."""
        self.is_idle = False
        self._queue.put(None)

    def join(self, timeout_s: float) -> None:
        """Waits for the other end to hang up too, and then cuts the link."""
        if threading.current_thread() not in (self._reader, self._shortcut_reader):
            self._reader.join(timeout_s)
        self._call.cancel()

    def _outgoing(self) -> Iterator[Envelope]:
        yield from codec.envelopes([Hello(machine=addresses.machine_id())])
        # Or the first messages could be overtaken by later ones on the shortcut.
        self._is_answered.wait()
        is_open = True
        while is_open:
            messages, is_open = self._take()
            if self._shortcut is None:
                yield from codec.envelopes(messages)
                continue
            try:
                for envelope in codec.envelopes(messages):
                    self._shortcut.sendall(frame(envelope))
            except OSError:
                return

    def _take(self) -> tuple[list[Message], bool]:
        """Runs errands until the queue is empty, and gives its messages and whether the link stays open."""
        self.is_idle = True
        item = self._queue.get()
        self.is_idle = False
        messages: list[Message] = []
        while item is not None:
            item() if callable(item) else messages.append(item)
            if self._queue.empty():
                return messages, True
            item = self._queue.get()
        return messages, False

    def _read(self) -> None:
        why = Refused(ErrorCode.UNAVAILABLE, f"{self.address} closed the connection")
        try:
            for envelope in self._call:
                messages = codec.open_envelope(envelope)
                if isinstance(messages[0], Shortcut):
                    self._take_shortcut(messages[0])
                    del messages[0]
                self._is_answered.set()
                if messages:
                    self._on_messages(self, messages)
        except grpc.RpcError as error:
            why = Refused(*interpret(error.code(), error.details(), self.address))
        finally:
            self._is_answered.set()
            self.close()
            self._channel.close()
            if self._shortcut:
                # What has already arrived is still read.
                self._shortcut.shutdown(socket.SHUT_RDWR)
                self._shortcut_reader.join()
                self._shortcut.close()
            self._on_lost(self, why)

    def _take_shortcut(self, offer: Shortcut) -> None:
        shortcut = socket.socket(socket.AF_UNIX)
        try:
            shortcut.setblocking(True)
            shortcut.connect(f"\0{offer.name}")
            shortcut.sendall(offer.ticket)
        except OSError:
            # A sandbox may forbid it, and the stream will do.
            shortcut.close()
            return
        self._shortcut = shortcut
        self._shortcut_reader.start()

    def _read_shortcut(self) -> None:
        assert self._shortcut
        unframer, buffer = Unframer(), memoryview(bytearray(limits.CHUNK_BYTES))
        try:
            with contextlib.suppress(OSError):
                while size := self._shortcut.recv_into(buffer):
                    if messages := unframer.feed(buffer[:size]):
                        self._on_messages(self, messages)
        finally:
            self._call.cancel()
