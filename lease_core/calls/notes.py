"""Adds to an error what it does not say itself: where it arose, and what to do about it."""

import pickle
import re

from lease_core.calls.modules import main_globals

_CANNOT_TRAVEL = (
    "Workers get copies, and this cannot be copied. Make it in the call, in an initializer or in a module that the "
    "nodes import; to share state or a lock between calls, use an actor"
)
_QUOTED_NAME = re.compile(r"(?:name|variable|^module '__main__' has no attribute) '(\w+)'")


def with_note(error: BaseException, note: str) -> BaseException:
    # Not add_note, which a frozen dataclass refuses.
    object.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])
    return error


def explain_unpicklable(error: BaseException, what: str) -> None:
    with_note(error, f"Raised while pickling {what}.")
    is_pickles_own = type(error) in (TypeError, RuntimeError, NotImplementedError, pickle.PicklingError)
    if is_pickles_own and len(error.args) == 1 and _CANNOT_TRAVEL not in str(error):
        error.args = (f"{str(error).rstrip('.')}. {_CANNOT_TRAVEL}",)


def unsent_global(name: str) -> str:
    return (
        f"The script's global {name!r} was not sent to the worker, as the call's code names it only in a string. "
        f"Name it in the function (a line with just `{name}` will do), or pass it as an argument."
    )


def explain_raised(error: BaseException) -> None:
    """In the client, for what a call raised only because it ran in a worker."""
    text = error.args[0] if len(error.args) == 1 and isinstance(error.args[0], str) else ""
    if isinstance(error, (NameError, AttributeError)):
        found = _QUOTED_NAME.search(text)
        if found and found[1] in main_globals() and not isinstance(error, UnboundLocalError):
            with_note(error, unsent_global(found[1]))
    elif "Unsent" in text.replace("'", " ").split():
        with_note(
            error, "It met one of the script's globals that the call's code does not name. Name that in the function."
        )
    elif type(error) is ValueError and text.endswith("read-only"):
        with_note(
            error,
            "An array that comes from `put`, or that is shared memory in the client, is read-only in a worker. "
            "Copy it and return the result, or open its file in the call.",
        )
    elif type(error).__module__.startswith("multiprocessing") and "digest" in text:
        with_note(error, "Only a private executor has the script's multiprocessing key. On a cluster, use an actor.")
