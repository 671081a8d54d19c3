"""One gRPC stream, on the synchronous API, with the shortcut that an agent on this machine offers.

An event loop of our own would disturb the user's, and threads are as fast here.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator

from lease_core import limits
from lease_core.auth.tls import ChannelCredentials
from lease_core.messages import Hello, Message, Shortcut
from lease_core.rpc import codec
from lease_core.rpc.codec import Envelope
from lease_core.rpc.framing import Unframer, frame
from lease_core.rpc.link_stub import LinksStub
from leaselet._connection import at_exit


class Stream:
    def __init__(
        self,
        address: str,
        security: ChannelCredentials,
        hello: Hello,
        outgoing: Callable[["Stream"], Iterator[list[Message]]],
    ) -> None:
        """`outgoing` runs on the writing thread, once `start` has been called."""
        self.is_over = False
        self.shortcut: socket.socket | None = None
        self.shortcut_name = ""
        self._is_started = threading.Event()
        self._reader = threading.current_thread()
        self._has_read_all = threading.Event()
        self._shortcut_reader: threading.Thread | None = None
        self._channel = security.channel(address)
        self._call = LinksStub(self._channel).open(self._write(hello, outgoing), metadata=security.metadata)
        at_exit.spare(self._call)
        at_exit.spare(self._channel)

    @property
    def is_read_by_this_thread(self) -> bool:
        return threading.current_thread() in (self._reader, self._shortcut_reader)

    def opening(self) -> list[Message]:
        """The answer to the Hello. Raises RpcError."""
        envelope = next(self._call, None)
        return codec.open_envelope(envelope) if envelope else []

    def run(self, offer: Shortcut | None, deliver: Callable[[list[Message]], None]) -> None:
        """Moves messages until the stream ends. Raises RpcError."""
        if offer:
            self._take_shortcut(offer, deliver)
        self._is_started.set()
        for envelope in self._call:
            deliver(codec.open_envelope(envelope))

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        """Nothing is delivered after it returns."""
        self.is_over = True
        self._is_started.set()
        self._channel.close()
        if self.shortcut and self._shortcut_reader:
            # What has already arrived is still read.
            with contextlib.suppress(OSError):
                self.shortcut.shutdown(socket.SHUT_RDWR)
            self._shortcut_reader.join()
            self.shortcut.close()

    def _write(self, hello: Hello, outgoing: Callable[["Stream"], Iterator[list[Message]]]) -> Iterator[Envelope]:
        yield from codec.envelopes([hello])
        # Or the first messages could be overtaken by later ones on the shortcut.
        self._is_started.wait()
        for messages in outgoing(self):
            if self.shortcut is None:
                yield from codec.envelopes(messages)
                continue
            try:
                for envelope in codec.envelopes(messages):
                    self.shortcut.sendall(frame(envelope))
            except OSError:
                return
        if self.shortcut:
            # The agent must read all of it before the stream's end can make it stop.
            with contextlib.suppress(OSError):
                self.shortcut.shutdown(socket.SHUT_WR)
            self._has_read_all.wait()

    def _take_shortcut(self, offer: Shortcut, deliver: Callable[[list[Message]], None]) -> None:
        # A sandbox may forbid the socket, and an exiting interpreter the thread. The stream will do.
        if (shortcut := connect_shortcut(offer.name)) is None:
            return
        reader = threading.Thread(target=self._read, args=(shortcut, deliver), name="leaselet shortcut", daemon=True)
        try:
            reader.start()
        except RuntimeError:
            shortcut.close()
            return
        self.shortcut, self.shortcut_name, self._shortcut_reader = shortcut, offer.name, reader
        with contextlib.suppress(OSError):
            shortcut.sendall(offer.ticket)

    def _read(self, shortcut: socket.socket, deliver: Callable[[list[Message]], None]) -> None:
        unframer, buffer = Unframer(), memoryview(bytearray(limits.CHUNK_BYTES))
        try:
            with contextlib.suppress(OSError):
                while size := shortcut.recv_into(buffer):
                    if messages := unframer.feed(buffer[:size]):
                        deliver(messages)
        finally:
            self._has_read_all.set()
            self.cancel()


def connect_shortcut(name: str) -> socket.socket | None:
    shortcut = socket.socket(socket.AF_UNIX)
    try:
        shortcut.setblocking(True)
        shortcut.connect(f"\0{name}")
    except OSError:
        shortcut.close()
        return None
    return shortcut
