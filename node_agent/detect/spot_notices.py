"""Watches a cloud's metadata service for the notice that this machine is to be taken back."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple, Protocol

import aiohttp
import msgspec
import structlog

# All three clouds answer here. Google's name for it would need DNS.
_METADATA_URL = "http://169.254.169.254"
_POLL_EVERY_S = 1.0
_TIMEOUT_S = 3.0
# For the kills, and for logs and actors' state to reach the head.
_MARGIN_S = 5.0
_MAX_BODY_BYTES = 1 << 20


class Notice(NamedTuple):
    what: str
    # Until the machine goes. None: the cloud does not say.
    left_s: float | None


class _Reply(NamedTuple):
    status: int
    body: bytes
    # By the service's own clock where it says, so that this machine's need not be right.
    sent_at: datetime

    def ok(self) -> bytes:
        if self.status != 200:
            raise ValueError(f"it answered with status {self.status}")
        return self.body


class _Service:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url.rstrip("/")

    async def ask(self, method: str, path: str, headers: dict[str, str], within_s: float = _TIMEOUT_S) -> _Reply:
        patience = aiohttp.ClientTimeout(total=within_s, connect=_TIMEOUT_S)
        async with self._session.request(
            method, self._url + path, headers=headers, allow_redirects=False, timeout=patience
        ) as response:
            body = b""
            while len(body) <= _MAX_BODY_BYTES and (piece := await response.content.readany()):
                body += piece
            sent_at = _read_time(response.headers.get("Date", ""), parsedate_to_datetime)
            return _Reply(response.status, body, sent_at or datetime.now(UTC))


class _Cloud(Protocol):
    async def look(self, service: _Service) -> Notice | None: ...


class _AwsAction(msgspec.Struct):
    action: str = "interruption"
    time: str = ""


class _Aws:
    """IMDSv2. The item is missing until there is a notice."""

    _token = ""
    _renew_at = -math.inf

    async def look(self, service: _Service) -> Notice | None:
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + 3600
            granted = await service.ask("PUT", "/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"})
            self._token = granted.ok().decode().strip()
        reply = await service.ask(
            "GET", "/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": self._token}
        )
        if reply.status == 404:
            return None
        action = msgspec.json.decode(reply.ok(), type=_AwsAction)
        return Notice(action.action, _left_s(_read_time(action.time, datetime.fromisoformat), reply))


class _Gcp:
    async def look(self, service: _Service) -> Notice | None:
        reply = await service.ask("GET", "/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if (word := reply.ok().strip().upper()) not in (b"TRUE", b"FALSE"):
            raise ValueError("it answered neither TRUE nor FALSE")
        return Notice("preempted", None) if word == b"TRUE" else None


class _AzureEvent(msgspec.Struct, rename="pascal"):
    event_type: str
    resources: list[str]
    event_status: str = ""
    not_before: str | None = None


class _AzureEvents(msgspec.Struct, rename="pascal"):
    events: list[_AzureEvent]


class _Azure:
    """Scheduled Events. A machine hears of its neighbours' too, so it must know its own name."""

    _name = ""
    # The first question turns the service on, which can take two minutes.
    _within_s = 150.0

    async def look(self, service: _Service) -> Notice | None:
        headers = {"Metadata": "true"}
        if not self._name:
            named = await service.ask(
                "GET", "/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers
            )
            self._name = named.ok().decode().strip().lower()
        reply = await service.ask("GET", "/metadata/scheduledevents?api-version=2020-07-01", headers, self._within_s)
        events, self._within_s = msgspec.json.decode(reply.ok(), type=_AzureEvents).events, _TIMEOUT_S
        notices = []
        for event in events:
            if event.event_type in ("Preempt", "Terminate") and self._name in map(str.lower, event.resources):
                left_s = _left_s(_read_time(event.not_before or "", parsedate_to_datetime), reply)
                notices.append(Notice(event.event_type, 0.0 if event.event_status == "Started" else left_s))
        return min(notices, key=lambda notice: notice.left_s or 0.0, default=None)


_CLOUDS: dict[str, type[_Cloud]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}


async def watch(name: str, url: str | None, usual_deadline_s: float, drain: Callable[[float, str], None]) -> None:
    """Never returns. The usual deadline is for a notice that has no time in it."""
    cloud, log = _CLOUDS[name](), structlog.get_logger().bind(cloud=name)
    kill_at, is_failing = math.inf, None
    # It uses no proxy from the environment.
    async with aiohttp.ClientSession() as session:
        service = _Service(session, url or _METADATA_URL)
        while True:
            try:
                notice = await cloud.look(service)
            except Exception as error:
                # No answer may end the agent, or be remembered: it can be what the service said before that was wrong.
                cloud = _CLOUDS[name]()
                if not is_failing:
                    log.warning("cannot read spot notices; still trying", why=str(error) or "it does not answer")
                notice, is_failing = None, True
            else:
                if is_failing is not False:
                    log.info("watching for spot notices")
                is_failing = False
            if notice:
                deadline_s = usual_deadline_s if notice.left_s is None else max(0.0, notice.left_s - _MARGIN_S)
                # Each look repeats the notice, give or take the rounding of its times.
                if time.monotonic() + deadline_s < kill_at - 2 * _POLL_EVERY_S:
                    kill_at = time.monotonic() + deadline_s
                    drain(deadline_s, f"{name} spot notice: {notice.what[:100]}")
            await asyncio.sleep(_POLL_EVERY_S)


def _read_time(text: str, parse: Callable[[str], datetime]) -> datetime | None:
    """None if it cannot be read: a notice still counts without its time."""
    try:
        at = parse(text)
    except (ValueError, OverflowError):
        return None
    return at if at.tzinfo else at.replace(tzinfo=UTC)


def _left_s(at: datetime | None, reply: _Reply) -> float | None:
    return None if at is None else (at - reply.sent_at).total_seconds()
