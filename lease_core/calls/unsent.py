"""Stands in for the script's globals that a worker was not sent, where code looks globals up by a string.

Without them, `globals().get(name)` would silently give None.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

from lease_core.calls.modules import main_globals
from lease_core.calls.notes import unsent_global

_USES = "call bool eq ne lt le gt ge hash repr str format len iter contains getitem setitem int float index neg enter"
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"


class Unsent:
    """Any use of it raises."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattribute__(self, _: str) -> NoReturn:
        _refuse(self)


def _refuse(unsent: Unsent, *_: Any, **__: Any) -> NoReturn:
    raise NameError(unsent_global(object.__getattribute__(unsent, "_name")))


for _method in (*_USES.split(), *(side + operator for operator in _OPERATORS.split() for side in ("", "r"))):
    setattr(Unsent, f"__{_method}__", _refuse)


def mark_unsent(names: Iterable[str]) -> None:
    namespace = main_globals()
    for name in names:
        namespace.setdefault(name, Unsent(name))
