"""Picks out of a dead worker's stderr what tells why it died."""

import os

from lease_core import limits
from node_agent.worker import frames

_KEPT_BYTES = 32 * limits.KIB
_MAX_LINES = 40
_FAULT = "Fatal Python error: "
# How the worker was started, and what it had loaded.
_NOISE = (os.path.dirname(frames.__file__), '"<frozen runpy>"', '"<string>", line 1 in <module>', "Extension modules:")


class CrashReport:
    def __init__(self) -> None:
        self._last_errors = b""

    def on_stderr(self, payload: bytes) -> None:
        self._last_errors = (self._last_errors + payload[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def explain(self, fate: str) -> str:
        """The fate, with Leaselet's own exception if it raised one, or with `faulthandler`'s trace on further lines."""
        text = self._last_errors.decode(errors="replace")
        if (marker := frames.FAILED.decode()) in text:
            return f"failed with {text.rpartition(marker)[2].strip()}"
        if _FAULT not in text:
            return fate
        lines = (_FAULT + text.rpartition(_FAULT)[2]).splitlines()
        telling = [line for line in lines if line and not any(noise in line for noise in _NOISE)]
        return "\n".join([fate, *telling[:_MAX_LINES]])
