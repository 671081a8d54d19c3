"""Runs a chunk of `map`'s items as one call."""

from collections.abc import Callable
from typing import Any

from lease_core.calls.modules import main_globals
from lease_core.calls.outcomes import pack_exception


def run_chunk(function: Callable[..., Any], width: int, *arguments: Any) -> tuple[list[Any], dict[int, bytes]]:
    """The values, and by position the packed exceptions: one item's failure does not hide the others' results."""
    values: list[Any] = []
    failures: dict[int, bytes] = {}
    for at in range(0, len(arguments), width):
        try:
            values.append(function(*arguments[at : at + width]))
        except Exception as error:
            failures[len(values)] = pack_exception(error, main_globals())
            values.append(None)
    return values, failures
