"""One stream to an agent or the head, on gRPC's synchronous API.

An event loop of our own would disturb the user's, and threads are as fast here.
"""

import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

import grpc

from lease_core.errors import ErrorCode
from lease_core.messages import Message, Refused
from lease_core.rpc import codec
from lease_core.rpc.auth import credentials
from lease_core.rpc.channels import CLIENT_OPTIONS, interpret
from lease_core.rpc.gen.leaselet_internal_pb2 import Envelope
from lease_core.rpc.gen.leaselet_internal_pb2_grpc import LinksStub


class StreamLink:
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
        self._channel = grpc.insecure_channel(address, options=CLIENT_OPTIONS)
        self._call = LinksStub(self._channel).Open(self._outgoing(), metadata=credentials(token))
        self._reader = threading.Thread(target=self._read, name=f"leaselet {address}", daemon=True)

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
        if self._reader is not threading.current_thread():
            self._reader.join(timeout_s)
        self._call.cancel()

    def _outgoing(self) -> Iterator[Envelope]:
        while True:
            self.is_idle = True
            item = self._queue.get()
            self.is_idle = False
            messages: list[Message] = []
            try:
                while item is not None:
                    item() if callable(item) else messages.append(item)
                    item = self._queue.get_nowait()
            except Empty:
                pass
            yield from codec.envelopes(messages)
            if item is None:
                return

    def _read(self) -> None:
        why = Refused(ErrorCode.UNAVAILABLE, f"{self.address} closed the connection")
        try:
            for envelope in self._call:
                self._on_messages(self, codec.open_envelope(envelope))
        except grpc.RpcError as error:
            why = Refused(*interpret(error.code(), error.details(), self.address))
        finally:
            self.close()
            self._channel.close()
            self._on_lost(self, why)
