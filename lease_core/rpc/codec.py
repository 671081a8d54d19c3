"""Converts between lease_core's messages and the protobuf messages of the same names."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import NoneType, UnionType
from typing import Any

from lease_core import limits
from lease_core.messages import Message, weight_bytes
from lease_core.rpc.gen import leaselet_internal_pb2 as pb

_Convert = Callable[[Any], Any]

_FIELD_OF: dict[type, str] = {
    kind: field.name
    for kind in typing.get_args(Message)
    for field in pb.Message.DESCRIPTOR.fields
    if field.message_type and field.message_type.name == kind.__name__
}
_KIND_OF = {name: kind for kind, name in _FIELD_OF.items()}


def envelopes(messages: Iterable[Message]) -> Iterator[pb.Envelope]:
    """As few as will keep each near the size of a chunk."""
    batch: list[Any] = []
    size_bytes = 0
    for message in messages:
        batch.append(_encode(message))
        size_bytes += weight_bytes(message)
        if size_bytes >= limits.CHUNK_BYTES:
            yield pb.Envelope(messages=batch)
            batch, size_bytes = [], 0
    if batch:
        yield pb.Envelope(messages=batch)


def open_envelope(envelope: pb.Envelope) -> list[Message]:
    """Raises ValueError if a message is of no known kind, or has a value that its field cannot."""
    return [_decode(message) for message in envelope.messages]


def _encode(message: Message) -> dict[str, Any]:
    kind: type = type(message)
    return {_FIELD_OF[kind]: _converters(kind)[0](message)}


def _decode(wrapper: pb.Message) -> Message:
    name = wrapper.WhichOneof("kind")
    if name is None:
        raise ValueError("a message of an unknown kind")
    return typing.cast(Message, _converters(_KIND_OF[name])[1](getattr(wrapper, name)))


@functools.cache
def _converters(kind: type) -> tuple[_Convert, _Convert]:
    """For a dataclass: to the dict that protobuf builds a message from, and back from the message."""
    hints = typing.get_type_hints(kind)
    plan = [(field.name, *_field_plan(hints[field.name])) for field in dataclasses.fields(kind)]
    # Most fields hold a zero or are empty, which protobuf takes for granted, and each that is set costs time.
    writing = [
        (name, to_wire, optional or dataclasses.is_dataclass(hints[name])) for name, to_wire, _, optional in plan
    ]

    def encode(value: Any) -> dict[str, Any]:
        fields = {}
        for name, to_wire, is_always_sent in writing:
            item = getattr(value, name)
            if item or (is_always_sent and item is not None):
                fields[name] = to_wire(item) if to_wire else item
        return fields

    def decode(wire: Any) -> Any:
        items: list[Any] = []
        for name, _, from_wire, is_optional in plan:
            if is_optional and not wire.HasField(name):
                items.append(None)
            else:
                items.append(from_wire(getattr(wire, name)) if from_wire else getattr(wire, name))
        return kind(*items)

    return encode, decode


def _field_plan(hint: Any) -> tuple[_Convert | None, _Convert | None, bool]:
    """How a field goes to the wire, how it comes back, and whether it may be missing. None: as it is."""
    arguments = typing.get_args(hint)
    if hint == Message:
        return _encode, _decode, False
    if isinstance(hint, UnionType) and NoneType in arguments:
        return *_field_plan(arguments[0])[:2], True
    if typing.get_origin(hint) is tuple:
        if typing.get_origin(arguments[0]) is tuple:
            return dict, lambda pairs: tuple(sorted(pairs.items())) if pairs else (), False
        to_wire, from_wire, _ = _field_plan(arguments[0])
        if to_wire and from_wire:
            return lambda items: list(map(to_wire, items)), lambda items: tuple(map(from_wire, items)), False
        return None, tuple, False
    if dataclasses.is_dataclass(hint):
        return *_converters(typing.cast(type, hint)), False
    if issubclass(hint, Enum):
        return str, hint, False
    return None, _duration if hint is float else None, False


def _duration(seconds: float) -> float:
    # A NaN among the ages would upset every order that it is sorted into.
    if not 0 <= seconds <= 2 * limits.MAX_AMOUNT:
        raise ValueError(f"{seconds} is not a duration")
    return seconds
