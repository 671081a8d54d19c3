"""The agent's end of a worker's socket pair."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable

from lease_core import limits
from node_agent.worker.frames import HEADER

# Shared, as the agent has one thread and copies out at once.
_scratch = memoryview(bytearray(limits.CHUNK_BYTES))


class FramedSocket:
    """Not an asyncio transport: when a worker exits, what it sent must be read before its exit is reported."""

    def __init__(self, sock: socket.socket, on_frame: Callable[[int, int, bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._fd = sock.fileno()
        self._on_frame = on_frame
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._has_ended = False
        sock.setblocking(False)
        self.resume()

    def pause(self) -> None:
        if not self._has_ended:
            self._loop.remove_reader(self._fd)

    def resume(self) -> None:
        if not self._has_ended:
            self._loop.add_reader(self._fd, self._read)

    def send(self, data: bytes) -> None:
        self._unsent.append(memoryview(data))
        if len(self._unsent) == 1 and not self._write_all():
            self._loop.add_writer(self._fd, self._on_writable)

    def stop_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        while self._read():
            pass
        self.pause()
        self._has_ended = True
        self._loop.remove_writer(self._fd)
        self._socket.close()

    def _on_writable(self) -> None:
        if self._write_all():
            self._loop.remove_writer(self._fd)

    def _write_all(self) -> bool:
        while self._unsent:
            try:
                written = self._socket.send(self._unsent[0])
            except BlockingIOError:
                return False
            except OSError:
                # The worker has died, which its shim will report.
                self._unsent.clear()
                break
            if written < len(self._unsent[0]):
                self._unsent[0] = self._unsent[0][written:]
            else:
                self._unsent.popleft()
        return True

    def _read(self) -> bool:
        try:
            size = self._socket.recv_into(_scratch)
        except BlockingIOError:
            return False
        except OSError:
            size = 0
        if not size:
            self.pause()
            self._has_ended = True
            return False
        received = self._received
        received += _scratch[:size]
        while len(received) >= HEADER.size:
            kind, _, count, length = HEADER.unpack_from(received)
            if len(received) < (end := HEADER.size + length):
                break
            payload = bytes(memoryview(received)[HEADER.size : end])
            del received[:end]
            self._on_frame(kind, count, payload)
        return True
