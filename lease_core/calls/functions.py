"""Pickles a function by value.

Unlike cloudpickle's, the copy can have the real globals of `__main__` or of a module, and functions that share
a closure's variable go on sharing it.
"""

import builtins
import contextlib
import dis
import functools
import importlib
import sys
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from lease_core.calls import modules
from lease_core.calls.modules import Origin

_DESCRIBING = ("__name__", "__qualname__", "__module__", "__doc__")
_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    instructions = (op for part in modules.nested_code(code) for op in dis.get_instructions(part))
    reading = ("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS")
    return tuple(dict.fromkeys(op.argval for op in instructions if op.opname.endswith(reading)))


@functools.lru_cache(maxsize=4096)
def all_names(code: CodeType) -> frozenset[str]:
    """Those of attributes and imports too, and strings that could be given to `getattr`."""
    names = (name for part in modules.nested_code(code) for name in (*part.co_names, *part.co_consts))
    return frozenset(name for name in names if isinstance(name, str) and name.isidentifier())


def annotations_of(owner: Any) -> dict[str, Any]:
    try:
        return dict(owner.__annotations__)
    except Exception:
        # From Python 3.14 they are evaluated on first use, and may name what only a type checker imports.
        annotationlib = importlib.import_module("annotationlib")
        return dict(annotationlib.get_annotations(owner, format=annotationlib.Format.STRING))


def filled_cells(cells: Iterable[CellType]) -> list[tuple[CellType, object]]:
    found = []
    for cell in cells:
        with contextlib.suppress(ValueError):
            found.append((cell, cell.cell_contents))
    return found


def home_module(function: FunctionType) -> str:
    """The module whose real globals the copy is to have: a decorator's wrapper keeps its state there.

    Empty for a lambda or a local function outside the standard library. It gets copies of the globals that it names,
    so that it sees them as they are now, and needs no module on the node.
    """
    name = function.__globals__.get("__name__")
    if not modules.goes_by_name(name) or modules.contents(sys.modules[str(name)]) is not function.__globals__:
        return ""
    is_wrapper = function.__module__ == "__main__"
    return str(name) if is_wrapper or modules.origin(str(name)) is Origin.STANDARD else ""


def new_globals(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in _MODULE_NAMES if name in function.__globals__}


def describe(function: FunctionType) -> dict[str, Any]:
    described = {name: getattr(function, name) for name in _DESCRIBING}
    if annotations := annotations_of(function):
        described["__annotations__"] = annotations
    if parameters := getattr(function, "__type_params__", ()):
        described["__type_params__"] = parameters
    return described


def submodules_named(code: CodeType, values: Iterable[object]) -> list[str]:
    """The loaded submodules of those values that the code could reach, as `xml.etree` from `xml`."""
    packages = [value.__name__ for value in values if type(value) is ModuleType]
    found: list[str] = []
    for package in packages:
        if not modules.is_leaselet(package):
            below = sorted(name for part in all_names(code) if (name := f"{package}.{part}") in sys.modules)
            found += below
            packages += below
    return found


# Pickles name the functions below, and stored actors keep them.


def module_globals(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def import_optional(names: Iterable[str]) -> None:
    """The call may never use them. If it does use one that is missing, it raises then."""
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def with_submodules(package: ModuleType, names: Iterable[str]) -> ModuleType:
    import_optional(names)
    return package


def new_cell() -> CellType:
    return CellType()


def new_function(code: CodeType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, None, None, closure)


def restore_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    described, attributes, copied_globals, cells, submodules = state
    for name, value in described.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    function.__globals__.update(copied_globals)
    for cell, value in cells:
        cell.cell_contents = value
    import_optional(submodules)
