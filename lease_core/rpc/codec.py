"""Messages to bytes and back. An envelope is a MessagePack array of messages that are handled together."""

from collections.abc import Iterable, Iterator

from msgspec import DecodeError, msgpack

from lease_core import limits
from lease_core.messages import Message, weight_bytes

Envelope = bytes


def envelopes(messages: Iterable[Message]) -> Iterator[Envelope]:
    """As few as will keep each near the size of a chunk."""
    batch: list[Message] = []
    size_bytes = 0
    for message in messages:
        batch.append(message)
        size_bytes += weight_bytes(message)
        if size_bytes >= limits.CHUNK_BYTES:
            yield _encode(batch)
            batch, size_bytes = [], 0
    if batch:
        yield _encode(batch)


def open_envelope(envelope: Envelope | memoryview) -> list[Message]:
    """Raises ValueError if a message is of no known kind, or has a value that its field cannot."""
    try:
        return _decode(envelope)
    except DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("a message is nested too deeply") from None


def _plain(value: object) -> object:
    """For what a user gave as a subclass, such as NumPy's strings and floats."""
    for kind in (str, int, float, bytes):
        if isinstance(value, kind):
            return str.__str__(value) if isinstance(value, str) else kind(value)  # type: ignore[arg-type]
    raise TypeError(f"a {type(value).__name__} cannot go in a message")


_encode = msgpack.Encoder(enc_hook=_plain).encode
_decode = msgpack.Decoder(list[Message]).decode
