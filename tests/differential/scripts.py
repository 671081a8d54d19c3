"""Writes scripts from ingredients, and runs them under either executor."""

import os
import random
import sys

from tests.differential import classes, identity, modules, process
from tests.processes import Program

INGREDIENTS = [one for kind in (identity, modules, classes, process) for one in kind.INGREDIENTS if one.is_available]
# A process pool takes none of the lambdas that would make more ways.
WAYS = (
    "pool.submit({call}).result()",
    "pool.submit(functools.partial({call})).result()",
    "next(pool.map(operator.call, [functools.partial({call})]))",
    "next(pool.map(operator.call, [functools.partial({call})], chunksize=2))",
)
HEAD = """\
import concurrent.futures, functools, multiprocessing, operator, os
def outcome(get):
    try:
        return repr(get())
    except Exception as error:
        path = type(error).__qualname__.split(".")
        is_own = type(error) is functools.reduce(lambda at, name: getattr(at, name, None), path, __import__("__main__"))
        return repr(f"raised {type(error).__qualname__}({str(error)!r})" + ", the script's own" * is_own)
def new_executor():
    if os.environ["EXECUTOR"] == "pool":
        return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initialize)
    import leaselet
    return leaselet.Executor(1, initializer=initialize)
"""


def generate(seed):
    """Its ingredients, and the source. Any run of as many seeds as there are ingredients has them all."""
    rng = random.Random(seed)
    first = INGREDIENTS[seed % len(INGREDIENTS)]
    chosen = [first, *rng.sample([one for one in INGREDIENTS if one is not first], rng.randint(2, 7))]
    rng.shuffle(chosen)
    turns = [one for one in chosen for _ in one.calls]
    rng.shuffle(turns)
    left = {one.name: iter(one.calls) for one in chosen}
    return chosen, source_of(chosen, [(next(left[one.name]), rng.choice(WAYS)) for one in turns])


def source_of(ingredients, calls):
    initializer = "; ".join(one.initializer for one in ingredients if one.initializer) or "pass"
    steps = "".join(
        f"        print({call!r}, '->', outcome(lambda: {way.format(call=call)}), flush=True)\n" for call, way in calls
    )
    parts = "".join(one.source for one in ingredients)
    main = f"if __name__ == '__main__':\n    with new_executor() as pool:\n{steps}"
    return f"{HEAD}{parts}def initialize():\n    {initializer}\n{main}"


def run(folder, ingredients, source, executor, env=None):
    """All that can be seen of the run: its exit code, its output and the files that it wrote."""
    for path, text in {"script.py": source, **{p: t for one in ingredients for p, t in one.files.items()}}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    env = {"EXECUTOR": executor, "PYTHONWARNINGS": "ignore::DeprecationWarning", **(env or {})}
    program = Program([sys.executable, folder / "script.py"], env, cwd=folder)
    try:
        program.finish()
    finally:
        program.stop()
    written = {name: (folder / name).read_text() for name in sorted(os.listdir(folder)) if name.endswith(".out")}
    return {"code": program.returncode, "out": program.out.splitlines(), "err": program.err, **written}
