"""What other machines should call this one, when it listens on every interface."""

import contextlib
import socket
from pathlib import Path

from lease_core.addresses import is_loopback, is_wildcard


def host_to_dial(listening_on: str) -> str:
    """The host's name; but Debian and others resolve that to loopback, where an agent would then hide."""
    if not is_wildcard(listening_on):
        return listening_on
    name = socket.gethostname()
    with contextlib.suppress(OSError, UnicodeError):
        if not is_loopback(socket.gethostbyname(name)):
            return name
    # Only here, so that no other head spends its start on it.
    import psutil

    routed = _default_interfaces()
    addresses = [
        (interface not in routed, one.address)
        for interface, theirs in psutil.net_if_addrs().items()
        for one in theirs
        if one.family == socket.AF_INET and not is_loopback(one.address)
    ]
    return min(addresses)[1] if addresses else name


def _default_interfaces() -> list[str]:
    with contextlib.suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        return [interface for interface, destination, *_ in routes if destination == "00000000"]
    return []
