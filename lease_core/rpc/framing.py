"""Envelopes on a plain socket, each after its length."""

import struct

from lease_core.messages import Message
from lease_core.rpc import codec
from lease_core.rpc.gen.leaselet_internal_pb2 import Envelope

_LENGTH = struct.Struct("<I")


def frame(envelope: Envelope) -> bytes:
    body = envelope.SerializeToString()
    return _LENGTH.pack(len(body)) + body


class Unframer:
    def __init__(self) -> None:
        self._received = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Message]:
        """The messages of every envelope that is now whole."""
        received, messages = self._received, []
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            with memoryview(received) as view:
                body = view[_LENGTH.size : end].tobytes()
            del received[:end]
            messages += codec.open_envelope(Envelope.FromString(body))
        return messages
