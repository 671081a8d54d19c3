"""An object that a script reaches in two ways is one object."""

from tests.differential.ingredient import Ingredient

INGREDIENTS = [
    Ingredient(
        "sentinel defaults",
        """
        OMITTED = object()
        def trim(text, limit=OMITTED, *, fill=OMITTED):
            return limit is OMITTED, fill is OMITTED
        """,
        {"trim, 'a'": (True, True), "trim, 'a', 2": (False, True)},
    ),
    Ingredient(
        "constants as sentinels",
        """
        NO_TEXT, NO_COUNT, NO_RATE, NO_SHAPE = "not set at all", -999, float("nan"), ("no", "shape")
        def defaults(text=NO_TEXT, count=NO_COUNT, rate=NO_RATE, shape=NO_SHAPE):
            return [text is NO_TEXT, count is NO_COUNT, rate is NO_RATE, shape is NO_SHAPE]
        """,
        {"defaults": [True] * 4},
    ),
    Ingredient(
        "an instance as a field's default",
        """
        import dataclasses
        class Absent:
            def __bool__(self):
                return False
        ABSENT = Absent()
        @dataclasses.dataclass(frozen=True)
        class Style:
            width: int = 1
        PLAIN = Style()
        @dataclasses.dataclass
        class Query:
            limit: object = ABSENT
            style: Style = PLAIN
        def is_blank():
            return Query().limit is ABSENT, Query().style is PLAIN, Query.limit is ABSENT
        """,
        {"is_blank": (True, True, True)},
    ),
    Ingredient(
        "two names for a list",
        """
        journal = []
        history = journal
        def write_down(entry):
            journal.append(entry)
        def read_back():
            return list(history)
        """,
        {"write_down, 1": None, "write_down, 2": None, "read_back": [1, 2]},
    ),
    Ingredient(
        "a global inside another",
        """
        memo = {}
        services = {"memo": memo, "all": (memo, [memo])}
        def memorise():
            memo["k"] = "v"
        def look_inside():
            return services["memo"].get("k"), services["all"][0] is services["all"][1][0] is memo
        """,
        {"memorise": None, "look_inside": ("v", True)},
    ),
    Ingredient(
        "a shared object with no name",
        """
        class Account:
            def __init__(self, bank):
                self.bank = bank
        def open_accounts():
            bank = {"total": 0}
            return Account(bank), Account(bank)
        alice, bob = open_accounts()
        def deposit(amount):
            alice.bank["total"] += amount
        def balance():
            return bob.bank["total"]
        """,
        {"deposit, 5": None, "balance": 5},
    ),
    Ingredient(
        "a model's parameters in its optimizer",
        """
        import types, tensors
        model = types.SimpleNamespace(weight=tensors.Tensor())
        optimizer = {"parameters": [model.weight]}
        def step():
            optimizer["parameters"][0].value = 1
            return model.weight.value
        """,
        {"step": 1},
        files={
            "tensors.py": """
            class Tensor:
                value = 0
                def __eq__(self, other):
                    raise NotImplementedError
                def __hash__(self):
                    return id(self)
            """
        },
    ),
    Ingredient(
        "globals that refer to each other",
        """
        class Vertex:
            pass
        left, right = Vertex(), Vertex()
        left.next, right.next = right, left
        def round_trip():
            return left.next is right and right.next is left
        """,
        {"round_trip": True},
    ),
    Ingredient(
        "closures that share a variable",
        """
        def make_tally():
            count = 0
            def bump():
                nonlocal count
                count += 1
            return bump, lambda: count
        bump, peek = make_tally()
        def bump_twice():
            bump(), bump()
        def peeked():
            return peek()
        """,
        {"bump_twice": None, "peeked": 2},
    ),
    Ingredient(
        "a mutable default and a class's attribute",
        """
        seen = set()
        class Visitor:
            visited = seen
        def visit(name, into=seen):
            into.add(name)
        def visits():
            return sorted(Visitor.visited), Visitor.visited is seen
        """,
        {"visit, 'a'": None, "visits": (["a"], True)},
    ),
    Ingredient(
        "a bound method of a global",
        """
        inbox = []
        receive = inbox.append
        def post(letter):
            receive(letter)
            return inbox
        """,
        {"post, 'x'": ["x"]},
    ),
    Ingredient(
        "a library's sentinels",
        """
        import dataclasses, flags
        from dataclasses import MISSING
        from flags import NOTHING
        @dataclasses.dataclass
        class Row:
            cell: int
        def sentinels(a=NOTHING, b=flags.Option.UNSET):
            field = dataclasses.fields(Row)[0]
            return field.default is MISSING is dataclasses.MISSING, flags.is_nothing(a), flags.Option.is_unset(b)
        """,
        {"sentinels": (True, True, True)},
        files={
            "flags.py": """
            NOTHING = object()
            def is_nothing(value):
                return value is NOTHING
            class Option:
                UNSET = object()
                @classmethod
                def is_unset(cls, value):
                    return value is cls.UNSET
            """
        },
    ),
    Ingredient(
        "a singleton that is pickled by name",
        """
        class Tombstone:
            def __reduce__(self):
                return "TOMBSTONE"
        TOMBSTONE = Tombstone()
        def is_tombstone(value):
            return value is TOMBSTONE
        """,
        {"is_tombstone, TOMBSTONE": True},
    ),
    Ingredient(
        "an argument is a copy",
        """
        basket = [1]
        def fill_copy(items):
            items.append(2)
            return items is basket, basket
        """,
        {"fill_copy, basket": (False, [1])},
    ),
    Ingredient(
        "an initializer fills a shared object",
        """
        weights = {}
        bundle = {"weights": weights}
        def load_weights():
            weights["w"] = 3
        def weigh():
            return bundle["weights"]["w"]
        """,
        {"weigh": 3},
        initializer="load_weights()",
    ),
]
