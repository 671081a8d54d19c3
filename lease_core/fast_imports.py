"""Imports are most of the time that a head or an agent takes to start. Each calls this before the rest of its own."""

import gc
import sys


def hasten_imports() -> None:
    """The caller turns the collector on again once they are done."""
    gc.disable()
    # structlog imports it wherever it is installed, for tracebacks that the logs do not use.
    sys.modules["rich"] = None  # type: ignore[assignment]
