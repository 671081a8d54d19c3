"""Objects that belong to a module. In a worker they are that module's own, since its code uses those and no copy."""

import copyreg
import importlib
import multiprocessing
from collections import OrderedDict, defaultdict, deque
from functools import lru_cache, reduce
from types import FunctionType, SimpleNamespace
from typing import Any

from lease_core.calls import modules
from lease_core.calls.modules import Attribute, Origin

# By name, so as not to import them. A copy would give every worker the same numbers.
_GENERATORS = frozenset(
    {("random", "Random"), ("numpy", "RandomState"), ("numpy", "Generator"), ("torch", "Generator")}
)
_REFILLABLE = (object, SimpleNamespace, dict, OrderedDict, defaultdict, list, set, deque)
_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def is_generator(obj: object) -> bool:
    return any((str(base.__module__).partition(".")[0], base.__name__) in _GENERATORS for base in type(obj).__mro__)


def is_sentinel(obj: object) -> bool:
    """Whether it has nothing but its identity."""
    return builtin_base(type(obj)) is object and object.__getstate__(obj) is None  # type: ignore[arg-type]


def owner_of(obj: object) -> Attribute | None:
    attribute = modules.attributes.find(obj)
    if attribute and attribute.path.startswith("_") and modules.origin(attribute.module) is Origin.STANDARD:
        # Most likely the script's own object, which the library keeps, as `install_opener` does.
        return attribute if is_sentinel(obj) or is_generator(obj) else None
    return attribute


def holder_of(module: str, path: str) -> tuple[Any, str]:
    """The module, class or function that has the attribute, and its name there."""
    *above, name = path.split(".")
    return reduce(getattr, above, importlib.import_module(module)), name


# Pickles name these four, and stored actors keep them.


def prefer_start_method(method: str) -> None:
    """Unlike `set_start_method`, it leaves a call free to choose another."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context(method)  # type: ignore[attr-defined]


def own_object(module: str, path: str, kind: str, *copy: object) -> object:
    """The module's object of that kind. A copy stands in for it where the module is missing, or has none."""
    try:
        found = reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        if not copy:
            raise
        return copy[0]
    if type(found).__qualname__ == kind:
        return found
    if not copy:
        raise TypeError(
            f"{module}.{path} is a {kind} in the client, which cannot be pickled, and a {type(found).__qualname__} "
            "here; set it in an initializer"
        )
    return copy[0]


def assign(module: str, path: str, value: object) -> object:
    setattr(*holder_of(module, path), value)
    return value


def refilled(module: str, path: str, copy: Any) -> object:
    """The module's object, with the contents of the client's. The copy, if its type has no such way in."""
    # The script may have changed it, as in `from settings import CONFIG; CONFIG["depth"] = 5`.
    base = builtin_base(type(copy))  # type: ignore[arg-type]
    own: Any = own_object(module, path, type(copy).__qualname__, copy)
    if base not in _REFILLABLE or own is copy or type(own) is not type(copy):
        return copy
    if base is list or base is deque:
        base.clear(own)
        base.extend(own, base.__iter__(copy))
    elif issubclass(base, (dict, set)):
        # A library's table may have entries that its code in this process relies on.
        if modules.origin(module) is Origin.OWN:
            base.clear(own)
        base.update(own, base.items(copy) if issubclass(base, dict) else copy)
    state: Any = object.__getstate__(copy) if base is not SimpleNamespace else vars(copy)
    for fields in filter(None, state if isinstance(state, tuple) else [state]):
        for name, value in fields.items():
            object.__setattr__(own, name, value)
    return own


@lru_cache(maxsize=1024)
def builtin_base(kind: Any) -> Any:
    """The type in C that holds an instance's state besides its attributes. None if the class has its own pickling."""
    if (
        any(type(getattr(kind, hook, None)) is FunctionType for hook in _PICKLING_HOOKS)
        or kind in copyreg.dispatch_table
    ):
        return None
    made_in_c = (base for base in kind.__mro__ if not isinstance(vars(base).get("__new__"), (staticmethod, type(None))))
    base = next((special for special in (OrderedDict, defaultdict) if issubclass(kind, special)), next(made_in_c))
    has_c_reducer = kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    return None if base is object and has_c_reducer else base
