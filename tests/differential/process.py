"""What a call sees of its process, and what it writes."""

from tests.differential.ingredient import Ingredient

INGREDIENTS = [
    Ingredient(
        "the command line",
        """
        import argparse, sys
        sys.argv += ["--epochs", "3"]
        def epochs():
            parser = argparse.ArgumentParser()
            parser.add_argument("--epochs", type=int, default=1)
            return parser.parse_args().epochs
        """,
        {"epochs": 3},
    ),
    Ingredient(
        "the recursion limit",
        """
        import sys
        sys.setrecursionlimit(5000)
        def descend(depth):
            return depth and 1 + descend(depth - 1)
        """,
        {"descend, 3000": 3000},
    ),
    Ingredient(
        "decimal's context, and telling a worker from the script",
        """
        import decimal, multiprocessing
        decimal.getcontext().prec = 5
        def third():
            return str(decimal.Decimal(1) / 3), multiprocessing.current_process().name == "MainProcess"
        """,
        {"third": ("0.33333", False)},
    ),
    *(
        Ingredient(
            f"{method} children",
            f"""
            import multiprocessing
            OFFSET_{method} = 10
            class Point_{method}:
                def __init__(self, x):
                    self.x = x + OFFSET_{method}
            def fan_out_{method}():
                with multiprocessing.get_context("{method}").Pool(1) as children:
                    return [point.x for point in children.map(Point_{method}, [1, 2])]
            """,
            {f"fan_out_{method}": [11, 12]},
        )
        for method in ("spawn", "forkserver")
    ),
    Ingredient(
        "log records",
        """
        import logging
        logging.basicConfig(filename="log.out", level=logging.INFO, format="%(levelname)s %(name)s %(message)s")
        logging.getLogger("chatty").setLevel(logging.ERROR)
        logging.addLevelName(25, "NOTICE")
        def hide_passwords(record):
            record.args = tuple("***" if arg == "hunter2" else arg for arg in record.args)
            return True
        logging.getLogger("app").addFilter(hide_passwords)
        def log_things():
            logging.getLogger("app").log(25, "%s has %r", "ann", "hunter2")
            logging.debug("hidden")
            logging.info("%d%%", 100)
            logging.getLogger("chatty.part").warning("hidden")
            logging.getLogger("app").error("ünïcode", extra={"user": object()})
        """,
        {"log_things": None},
    ),
    Ingredient(
        "printing from Python and from C",
        """
        import ctypes
        def print_things():
            print("é" * 50_000, flush=True)
            ctypes.CDLL(None).puts(b"from C")
            ctypes.CDLL(None).fflush(None)
        """,
        {"print_things": None},
    ),
    Ingredient(
        "exit handlers",
        """
        import multiprocessing.util
        def open_ledger():
            global ledger
            ledger = open("ledger.out", "w")
            multiprocessing.util.Finalize(None, ledger.close, exitpriority=0)
        def enter_row():
            return ledger.write("row")
        """,
        {"enter_row": 3},
        initializer="open_ledger()",
    ),
]
