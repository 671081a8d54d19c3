"""State that belongs to a module, and modules that are not simply imported by name."""

from tests.differential.ingredient import Ingredient

INGREDIENTS = [
    Ingredient(
        "the random module's generator",
        """
        import random
        from random import randint, random as uniform_draw
        def seeded_draws():
            random.seed(7)
            first = randint(0, 10**9), uniform_draw()
            random.seed(7)
            return first == (random.randint(0, 10**9), random.random())
        """,
        {"seeded_draws": True},
    ),
    Ingredient(
        "the standard library's own objects",
        """
        import os, sys
        from os import environ
        from sys import modules, path as search_path
        def are_the_workers():
            environ["COLOUR"] = "teal"
            return os.getenv("COLOUR"), modules is sys.modules, search_path is sys.path
        """,
        {"are_the_workers": ("teal", True, True)},
    ),
    Ingredient(
        "a module's table, read through the script",
        """
        from tally import COUNTS, LOCK, count_word
        def count_twice():
            with LOCK:
                count_word("a"), count_word("a")
            return dict(COUNTS)
        """,
        {"count_word, 'b'": None, "count_twice": {"b": 1, "a": 2}},
        files={
            "tally.py": """
            import collections, threading
            COUNTS, LOCK = collections.defaultdict(int), threading.RLock()
            def count_word(word):
                with LOCK:
                    COUNTS[word] += 1
            """
        },
    ),
    Ingredient(
        "a module's settings, changed by the script and by the initializer",
        """
        import settings
        from settings import CONFIG, options
        CONFIG["depth"], options.verbose = 5, True
        del CONFIG["obsolete"]
        def configured():
            return CONFIG, options.verbose, options.model, settings.depth()
        """,
        {"settings.depth": 5, "configured": ({"depth": 5, "warm": True}, True, "loaded", 5)},
        files={
            "settings.py": """
            class Options:
                def __init__(self):
                    self.verbose, self.model = False, None
            CONFIG, options = {"depth": 2, "obsolete": 1}, Options()
            def depth():
                return CONFIG["depth"]
            def warm_up():
                CONFIG["warm"], options.model = True, "loaded"
            """
        },
        initializer="settings.warm_up()",
    ),
    Ingredient(
        "a module's attributes, set by the script",
        """
        import knobs
        def shout(text):
            return text.upper()
        def turn_knobs():
            knobs.VOLUME += 10
            knobs.LEVELS["bass"] = 2
            knobs.PLAYED.append("intro")
            knobs.voice = shout
            knobs.Band.size = 4
        turn_knobs()
        """,
        {"knobs.play": (11, {"bass": 2}, ["intro"], "LA", 4)},
        files={
            "knobs.py": """
            VOLUME, LEVELS, PLAYED, voice = 1, {}, [], str
            class Band:
                size = 1
            def play():
                return VOLUME, LEVELS, PLAYED, voice("la"), Band.size
            """
        },
    ),
    Ingredient(
        "a decorator that keeps state in its module",
        """
        import tracing
        @tracing.counted
        def traced():
            return tracing.calls
        """,
        {"traced": 1},
        files={
            "tracing.py": """
            import functools
            calls = 0
            def counted(function):
                @functools.wraps(function)
                def wrapper():
                    global calls
                    calls += 1
                    return function()
                return wrapper
            """
        },
    ),
    Ingredient(
        "a module loaded from a path",
        """
        import importlib.util, os, sys
        spec = importlib.util.spec_from_file_location("formula", os.path.join(sys.path[0], "extras", "formula-v2.py"))
        formula = sys.modules["formula"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(formula)
        def through_formula():
            return formula.Term(2).doubled().size, formula.uses
        """,
        {"formula.use": 1, "through_formula": (4, 1), "formula.Term(3).doubled": "Term(6)"},
        files={
            "extras/formula-v2.py": """
            uses = 0
            def use():
                global uses
                uses += 1
                return uses
            class Term:
                def __init__(self, size):
                    self.size = size
                def doubled(self):
                    return Term(2 * self.size)
                def __repr__(self):
                    return repr(f"Term({self.size})")
            """
        },
    ),
    Ingredient(
        "a package whose folder was on the path only for its import",
        """
        import os, sys
        sys.path.append(os.path.join(sys.path[0], "vendored"))
        import geometry.circle
        sys.path.pop()
        def circumference():
            return geometry.circle.around(1)
        """,
        {"circumference": 6},
        files={
            "vendored/geometry/__init__.py": "PI = 3",
            "vendored/geometry/circle.py": "from . import PI\ndef around(radius):\n    return 2 * PI * radius",
        },
    ),
    Ingredient(
        "a module made at run time",
        """
        import sys, types
        made = sys.modules["made"] = types.ModuleType("made")
        exec("BASE = 40\\ndef plus(n):\\n    return BASE + n", vars(made))
        def through_made():
            return made.plus(1)
        """,
        {"made.plus, 2": 42, "through_made": 41},
    ),
    Ingredient(
        "submodules of the standard library",
        """
        import xml.dom.minidom, email.mime.text
        def tags():
            return [(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName)()]
        def mime():
            return getattr(getattr(email, "mime"), "text").MIMEText("x").get_content_type()
        """,
        {"tags": ["a"], "mime": "text/plain"},
    ),
    Ingredient(
        "a plugin that is imported only to register",
        """
        from codecs_of_ours import names
        import codecs_of_ours.rot
        def codec_names():
            return names()
        """,
        {"codec_names": ["rot"]},
        files={
            "codecs_of_ours/__init__.py": "known = []\ndef names():\n    return known",
            "codecs_of_ours/rot.py": "from . import known\nknown.append('rot')",
        },
    ),
]
