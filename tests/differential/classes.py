"""The script's classes arrive whole."""

from tests.differential.ingredient import Ingredient

INGREDIENTS = [
    Ingredient(
        "an enum with a constructor",
        """
        import enum
        class Planet(enum.Enum):
            EARTH = (6, 2)
            MARS = (1, 1)
            HOME = (6, 2)
            def __init__(self, mass, radius):
                self.mass, self.radius = mass, radius
            @property
            def gravity(self):
                return self.mass / self.radius**2
        def survey(planet):
            return planet.gravity, planet is Planet.HOME is Planet((6, 2)), list(Planet.__members__), Planet["MARS"]
        """,
        {"survey, Planet.EARTH": "(1.5, True, ['EARTH', 'MARS', 'HOME'], <Planet.MARS: (1, 1)>)"},
    ),
    Ingredient(
        "an enum with __new__ and _missing_",
        """
        import enum
        class Status(int, enum.Enum):
            def __new__(cls, code, phrase):
                member = int.__new__(cls, code)
                member._value_, member.phrase = code, phrase
                return member
            OK = 200, "fine"
            GONE = 410, "gone"
            @classmethod
            def _missing_(cls, value):
                return cls.GONE
        def phrase(code):
            return Status(code).phrase, Status.OK + 1, isinstance(Status.OK, int)
        """,
        {"phrase, 200": ("fine", 201, True), "phrase, 1": ("gone", 201, True)},
    ),
    Ingredient(
        "flags",
        """
        import enum
        class Right(enum.Flag):
            NONE = 0
            READ = enum.auto()
            WRITE = enum.auto()
            RUN = enum.auto()
            EDIT = READ | WRITE
        class Bits(enum.IntFlag, boundary=enum.KEEP):
            LOW = 1
        USUAL = Right.READ | Right.RUN
        def rights(granted):
            return granted == USUAL, Right.READ in Right.EDIT, (~granted).name, Right.NONE.value, int(Bits(9))
        """,
        {"rights, Right.READ | Right.RUN": (True, True, "WRITE", 0, 9)},
    ),
    Ingredient(
        "enums of strings, dates, data classes and a call",
        """
        import dataclasses, datetime, enum
        class Mode(enum.StrEnum):
            FAST = enum.auto()
        class Holiday(datetime.date, enum.Enum):
            NEW_YEAR = 2030, 1, 1
        @dataclasses.dataclass
        class Limbs:
            legs: int
        class Animal(Limbs, enum.Enum):
            ANT = 6
        Suit = enum.Enum("Suit", "HEARTS SPADES")
        class Sizes(enum.Enum):
            SMALL = [1, 2]
        def enums():
            looked_up = Suit(2).name, Sizes([1, 2]).name
            return f"{Mode.FAST}", Mode("fast").upper(), Holiday.NEW_YEAR.year, Animal.ANT.legs, *looked_up
        """,
        {"enums": ("fast", "FAST", 2030, 6, "SPADES", "SMALL")},
    ),
    Ingredient(
        "__init_subclass__ with a keyword and a registry",
        """
        class Reader:
            by_suffix = {}
            order = []
            def __init_subclass__(cls, *, suffix):
                Reader.by_suffix[suffix] = cls
                Reader.order.append(cls.title)
        class TsvReader(Reader, suffix=".tsv"):
            title = "tabs"
        class XmlReader(Reader, suffix=".xml"):
            title = "tags"
        readers = Reader.by_suffix
        def reader_for(suffix):
            return readers[suffix].title, Reader.order, readers is Reader.by_suffix, readers[".xml"] is XmlReader
        def extend_reader():
            class Late(Reader, suffix=".late"):
                title = "late"
            return sorted(readers)
        """,
        {
            "isinstance, TsvReader(), Reader": True,
            "reader_for, '.tsv'": ("tabs", ["tabs", "tags"], True, True),
            "extend_reader": [".late", ".tsv", ".xml"],
        },
    ),
    Ingredient(
        "a metaclass with a registry",
        """
        import abc
        commands = []
        class Registering(abc.ABCMeta):
            def __new__(metaclass, name, bases, body, rank=0):
                cls = super().__new__(metaclass, name, bases, body)
                commands.append((body["verb"], rank, cls))
                return cls
        class Command(metaclass=Registering):
            verb = "none"
            @abc.abstractmethod
            def run(self): ...
        class Push(Command, rank=2):
            verb = "push"
            def run(self):
                return super().verb
        def verbs():
            ranks = [(verb, rank) for verb, rank, _ in commands]
            return ranks, commands[1][2]().run(), sorted(Command.__abstractmethods__)
        """,
        {"verbs": ([("none", 0), ("push", 2)], "none", ["run"])},
    ),
    Ingredient(
        "a library's registry, by a keyword and by an attribute",
        """
        import exporters
        class Pdf(exporters.Exporter, format="pdf"):
            label = "Portable"
        """,
        {"exporters.listing": {"pdf": "Portable"}},
        files={
            "exporters.py": """
            labels = {}
            class Exporter:
                label = None
                def __init_subclass__(cls, format=None):
                    labels[format] = cls.label
            def listing():
                return labels
            """
        },
    ),
    Ingredient(
        "subclasses, in order",
        """
        class Check:
            pass
        class First(Check):
            pass
        class Second(Check):
            pass
        class Deeper(First):
            pass
        generated = [type(name, (Check,), {}) for name in ("Third", "Fourth")]
        def checks(_):
            return [cls.__name__ for cls in Check.__subclasses__() + First.__subclasses__()]
        """,
        {"checks, Second()": ["First", "Second", "Third", "Fourth", "Deeper"]},
    ),
    Ingredient(
        "subclasses that a module looks for",
        """
        import steps
        class Wash(steps.Step):
            pass
        class Dry(steps.Step):
            pass
        """,
        {"steps.every_step": ["Wash", "Dry"]},
        files={
            "steps.py": """
            class Step:
                pass
            def every_step():
                return [cls.__name__ for cls in Step.__subclasses__()]
            """
        },
    ),
    Ingredient(
        "a weak registry",
        """
        import weakref
        kinds = weakref.WeakValueDictionary()
        class Kind:
            def __init_subclass__(cls):
                kinds[cls.__name__] = cls
        class Fruit(Kind):
            pass
        def kind_names():
            return list(kinds)
        """,
        {"kind_names": ["Fruit"]},
    ),
    Ingredient(
        "typing's constructs",
        """
        import typing
        UserId = typing.NewType("UserId", int)
        Item, Parameters = typing.TypeVar("Item"), typing.ParamSpec("Parameters")
        class Crate(typing.Generic[Item]):
            def __init__(self, item: Item):
                self.item = item
        class Movie(typing.TypedDict, total=False):
            year: UserId
        @typing.runtime_checkable
        class HasItem(typing.Protocol):
            def unpack(self): ...
        class IntCrate(Crate[int]):
            def unpack(self, *args: Parameters.args, then: typing.Callable[Parameters, int] = abs):
                return self.item
        def typed(user: UserId) -> typing.Optional[UserId]:
            hints = typing.get_type_hints(Movie)
            crates = isinstance(IntCrate(1), HasItem), Crate[str]("s").item
            return UserId(user) + 1, hints["year"] is UserId, Movie(year=1), *crates
        """,
        {"typed, 4": (5, True, {"year": 1}, True, "s")},
    ),
    Ingredient(
        "type parameters and aliases",
        """
        type Tree[Leaf] = Leaf | list[Tree[Leaf]]
        class Stack[Element]:
            def top[Other](self, tree: Tree[int], other: Other) -> Element: ...
        def parameters():
            (element,) = Stack.__type_params__
            return Tree.__name__, len(Tree[int].__args__), Stack[int].__origin__ is Stack, element.__name__
        """,
        {"parameters": ("Tree", 1, True, "Element")},
        since=(3, 12),
    ),
    Ingredient(
        "annotations that name what is not there",
        """
        import dataclasses
        @dataclasses.dataclass
        class Link:
            following: Link | None = None
            table: OnlyForTypeCheckers = None
        def chain(table: OnlyForTypeCheckers = None) -> Link:
            return Link(Link())
        """,
        {"chain": "Link(following=Link(following=None, table=None), table=None)"},
        since=(3, 14),
    ),
    Ingredient(
        "slots, descriptors, nested classes and own instances",
        """
        import collections, ctypes
        class Doubled:
            def __set_name__(self, owner, name):
                self.name = name
            def __get__(self, instance, owner):
                return 2 * self.name
        class Money:
            __slots__ = ("__cents",)
            ab = Doubled()
            class Error(Exception):
                pass
            def __init__(self, cents):
                self.__cents = cents
            def __hash__(self):
                return self.__cents
            def __eq__(self, other):
                return hash(self) == hash(other)
        Money.names = {Money(1): "penny"}
        Span = collections.namedtuple("Span", "start end", defaults=[9])
        class Packed(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int16), ("y", ctypes.c_int16),
                        ("z", ctypes.c_char * 2), ("p", ctypes.POINTER(ctypes.c_int))]
        def money(amount):
            return Money.names[amount], amount.ab, hasattr(amount, "__dict__"), Span(1).end, Packed(1, 2).y
        def refuse():
            raise Money.Error("no")
        """,
        {"money, Money(1)": ("penny", "abab", False, 9, 2), "refuse": "raised Money.Error('no'), the script's own"},
    ),
    Ingredient(
        "instances that their own methods would spoil",
        """
        import argparse, collections
        class Only:
            _instance = None
            def __new__(cls):
                cls._instance = cls._instance or super().__new__(cls)
                return cls._instance
        class Dotted(dict):
            def __init__(self):
                self.__dict__ = self
        class Doubling(collections.OrderedDict):
            def __init__(self, factor):
                self.factor = factor
            def __setitem__(self, key, value):
                super().__setitem__(key, self.factor * value)
        class Wrapping:
            def __init__(self, inner):
                self.inner = inner
            def __getattr__(self, name):
                return getattr(self.inner, name)
        class Metres(float):
            def __new__(cls, feet, inches):
                return super().__new__(cls, feet + inches)
        class Town:
            def __init__(self, name):
                self.name, self.roads = name, set()
            def __hash__(self):
                return hash(self.name)
        only, dotted, doubling, wrapping, height = Only(), Dotted(), Doubling(2), Wrapping("a"), Metres(1, 2)
        north, south = Town("north"), Town("south")
        doubling["k"] = 1
        north.roads.add(south), south.roads.add(north)
        flags_parser = argparse.ArgumentParser()
        def unspoiled():
            dotted.x = 1
            plain = dotted["x"], dict(doubling), wrapping.upper(), height + 0, north in south.roads
            return Only() is only, *plain, vars(flags_parser.parse_args([]))
        """,
        {"unspoiled": (True, 1, {"k": 2}, "A", 3.0, True, {})},
    ),
    Ingredient(
        "a reducer from copyreg, and a cached function's attribute",
        """
        import copyreg, functools
        class Handle:
            def __init__(self, origin):
                self.origin = origin
        copyreg.pickle(Handle, lambda handle: (Handle, ("reduced",)))
        Handle.__repr__ = lambda handle: repr(handle.origin)
        @functools.cache
        def make_handle():
            return Handle(make_handle.origin)
        make_handle.origin = "made"
        """,
        {"make_handle": "reduced"},
    ),
    Ingredient(
        "a result leaves the client's class alone",
        """
        made_here = []
        class Shape:
            def __init_subclass__(cls):
                made_here.append(cls.__name__)
        class Outer:
            class Inner(Shape):
                hits = 0
                def __repr__(self):
                    return repr((self.hits, made_here))
        def hit():
            Outer.Inner.hits += 1
            return Outer.Inner()
        """,
        {"hit": (0, ["Inner"])},
    ),
]
