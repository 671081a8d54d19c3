import re
import typing
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from lease_core import messages
from lease_core.addresses import split_address
from lease_core.expiring_map import ExpiringMap
from lease_core.model.labels import check_selectors
from lease_core.model.leases import TRANSITIONS
from lease_core.quantities import parse_duration, parse_size
from lease_core.rpc import codec
from lease_core.rpc.framing import Unframer, frame


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GiB", 4 << 30),
        ("4 GiB", 4 << 30),
        ("4G", 4 << 30),
        ("512mb", 512 * 10**6),
        ("1.5Ki", 1536),
        ("100", 100),
        (1e3, 1000),
    ],
)
def test_sizes(text, size):
    assert parse_size("memory", text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("1h 30 min", 5400), ("01:30:00", 5400), ("250ms", 0.25), ("0", 0), (3, 3)],
)
def test_durations(text, seconds):
    assert parse_duration("deadline", text) == seconds


@pytest.mark.parametrize(
    ("parse", "value", "words"),
    [
        (parse_duration, "01:30", "write 1h30m or 1m30s"),
        (parse_duration, "30", "30s, 30m or 30h"),
        (parse_duration, "1h30", "a duration such as"),
        (parse_duration, "", "a duration such as"),
        (parse_duration, float("inf"), "a number up to"),
        (parse_size, "1,5G", "a size such as"),
        (parse_size, -1, "negative"),
    ],
)
def test_what_cannot_be_read_says_what_can(parse, value, words):
    with pytest.raises(ValueError, match=words):
        parse("it", value)


@pytest.mark.parametrize("selector", ["", "!", "in()", "in(a,)", "in(a", "a,b", "!!a"])
def test_malformed_selectors(selector):
    with pytest.raises(ValueError, match="label selector"):
        check_selectors({"key": selector})


@pytest.mark.parametrize(
    ("text", "parts"),
    [("host:1", ("host", 1)), ("host", ("host", 7470)), (":9", ("127.0.0.1", 9)), ("[::1]:9", ("::1", 9))],
)
def test_addresses(text, parts):
    assert split_address("address", text) == parts


def values_of(hint):
    arguments = typing.get_args(hint)
    if hint == messages.Message:
        return st.just(messages.Done())
    if type(None) in arguments:
        return st.none() | values_of(arguments[0])
    if typing.get_origin(hint) is tuple and typing.get_origin(arguments[0]) is tuple:
        pairs = st.dictionaries(*map(values_of, typing.get_args(arguments[0])), max_size=2)
        return pairs.map(lambda mapping: tuple(sorted(mapping.items())))
    if typing.get_origin(hint) is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if issubclass(hint, Struct):
        return st.builds(hint, **{name: values_of(inner) for name, inner in typing.get_type_hints(hint).items()})
    return {int: st.integers(0, 2**31), float: st.floats(0, 1e9), str: st.text("aé-", max_size=3)}.get(
        hint, st.from_type(hint)
    )


@pytest.mark.parametrize("kind", typing.get_args(messages.Message))
@settings(max_examples=8)
@given(data=st.data())
def test_every_message_crosses_the_wire_whole(kind, data):
    message = data.draw(values_of(kind))
    (framed,), unframer = map(frame, codec.envelopes([message])), Unframer()
    assert unframer.feed(framed[:-1]) + unframer.feed(framed[-1:]) == [message]


def test_subclasses_of_text_and_numbers_cross_as_their_base():
    (envelope,) = codec.envelopes([messages.Drain(numpy.str_("a"), deadline_s=numpy.float64(2))])
    assert codec.open_envelope(envelope) == [messages.Drain("a", deadline_s=2)]


def test_the_manuals_state_table_is_the_codes():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    rows = re.findall(
        r"^\| `(\w+)` \|.*\|(.*)\|$", manual.partition("## Lease states")[2].partition("\n## ")[0], re.MULTILINE
    )
    assert {state: set(re.findall(r"`(\w+)`", following)) for state, following in rows} == TRANSITIONS
    assert set(re.findall(r"(\w+) --> (\w+)", manual)) == {(a, b) for a in TRANSITIONS for b in TRANSITIONS[a]}


def test_recent_keeps_at_least_the_newer_half_and_never_more_than_its_bound():
    recent = ExpiringMap(10)
    for number in range(100):
        recent.put(number, str(number))
        kept = [key for key in range(100) if key in recent]
        assert min(number + 1, 5) <= len(kept) <= 10 and kept == list(range(number + 1))[-len(kept) :]
    assert (recent.pop(99), recent.get(99), recent.get(98)) == ("99", None, "98")
