"""However a script changes its globals between calls, each call sees the same graph of objects as the script has."""

import random
import sys
from types import FunctionType, ModuleType, SimpleNamespace

import pytest

from lease_core.calls.catalog import Catalog
from lease_core.calls.wire import Setup
from leaselet._dispatch.in_flight import SentDefinitions
from node_agent.worker.namespace import Namespace

NAMES = "abcdef"
SETUP = Setup((), "", False, None)


def parts(obj):
    if type(obj) is FunctionType:
        return list(obj.__defaults__)
    return list(vars(obj).values() if type(obj) is SimpleNamespace else obj.values() if type(obj) is dict else obj)


def shape(obj, seen):
    """Equal for two graphs only if the same objects are shared."""
    if type(obj) is int:
        return obj
    if type(obj) is not tuple:
        if id(obj) in seen:
            return f"#{seen[id(obj)]}"
        seen[id(obj)] = len(seen)
    return type(obj).__name__, [shape(part, seen) for part in parts(obj)]


class Script:
    def __init__(self, rng):
        self.rng, self.module, self.objects = rng, ModuleType("__main__"), []
        self.functions = {}
        for name in NAMES:
            setattr(self.module, name, self.value())

    def value(self):
        rng = self.rng
        if self.objects and rng.random() < 0.45:
            return rng.choice(self.objects)
        if rng.random() < 0.3:
            return rng.randrange(2)
        first = self.value()
        makers = [first], {"x": first}, SimpleNamespace(x=first), (first, 0), []
        self.objects.append(rng.choice([*makers, eval("lambda x=x: x", vars(self.module), {"x": first})]))
        return self.objects[-1]

    def change(self):
        target = self.rng.choice([self.module, self.module, *self.objects[-6:]])
        if target is self.module:
            setattr(target, self.rng.choice(NAMES), self.value())
        elif type(target) is list:
            target[:] = [*target[-1:], self.value()]
        elif type(target) in (dict, SimpleNamespace):
            (target if type(target) is dict else vars(target))["x"] = self.value()

    def function(self):
        """One that was submitted before, or a new one with a default that the globals may share."""
        names = ", ".join(self.rng.sample(NAMES, self.rng.randint(1, 3)))
        if names not in self.functions:
            self.functions[names] = eval(f"lambda x=x: ({names}, x)", vars(self.module), {"x": self.value()})
        return self.functions[names]


@pytest.mark.parametrize("first", range(0, 100, 50))
def test_seeds(monkeypatch, first):
    for name in ("__main__", "__mp_main__"):
        monkeypatch.setitem(sys.modules, name, sys.modules["__main__"])
    for seed in range(first, first + 50):
        rng = random.Random(seed)
        script, catalog = Script(rng), Catalog()
        workers = [(Namespace(), sys.modules["__main__"], SentDefinitions()) for _ in range(2)]
        for step in range(25):
            for _ in range(rng.randrange(3)):
                script.change()
            sys.modules["__main__"], function = script.module, script.function()
            bundle = catalog.bundle(function)
            namespace, sys.modules["__main__"], sent_definitions = rng.choice(workers)
            if news := sent_definitions.news([bundle], SETUP):
                namespace.learn(*news[:3])
            assert shape(namespace.function(bundle.id)(), {}) == shape(function(), {}), (seed, step)
