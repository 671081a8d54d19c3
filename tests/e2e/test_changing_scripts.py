"""A script, or a notebook, that changes its globals and its modules between calls."""

import sys

import pytest

from tests.processes import Program

EDIT = """
    import importlib, pathlib, sys, time, leaselet
    sys.dont_write_bytecode = True
    def edit(name, text):
        pathlib.Path(sys.path[0], f"{name}.py").write_text(text)
        importlib.invalidate_caches()
"""


def test_shared_objects_follow_the_clients_changes(script, cluster):
    source = """
        import leaselet
        inner = [1]
        outer = {"inner": inner, "n": 0}
        def look():
            return outer["inner"] is inner, inner, outer["n"]
        pool = leaselet.Executor(1)
        for change in "pass;inner.append(2);outer['n'] = 1;inner = [1, 2];outer['inner'] = inner;inner = 3".split(";"):
            exec(change)
            print(*pool.submit(look).result())
    """
    assert script(source, env=cluster.env).output() == [
        "True [1] 0",
        "True [1, 2] 0",
        "True [1, 2] 1",
        "False [1, 2] 1",
        "True [1, 2] 1",
        "False 3 1",
    ]


@pytest.mark.parametrize("reads", ["row, table", "table, row"])
def test_a_loops_variable_does_not_make_its_table_go_again(script, cluster, reads):
    source = f"""
        import leaselet
        table = [{{"n": n}} for n in range(4)]
        def mark():
            {reads}
            row["seen"] = True
            return sum("seen" in other for other in table)
        pool = leaselet.Executor(1)
        for row in table:
            print(pool.submit(mark).result())
    """
    assert script(source, env=cluster.env).output() == ["1", "2", "3", "4"]


def test_a_global_that_stops_being_picklable_fails_only_the_calls_that_use_it(script, cluster):
    source = """
        import threading, leaselet
        part = [1]
        whole = {"part": part}
        pool = leaselet.Executor(1)
        print(pool.submit(lambda: (whole, part)).result())
        whole["lock"] = threading.Lock()
        print(pool.submit(lambda: part).result(), type(pool.submit(lambda: whole).exception()).__name__)
    """
    assert script(source, env=cluster.env).output() == ["({'part': [1]}, [1])", "[1] TypeError"]


def test_a_class_that_the_client_changes_keeps_its_instances_and_gains_subclasses(script, cluster):
    source = """
        import leaselet
        class Base:
            __registry__ = []
            limit = 1
            def __init_subclass__(cls):
                Base.__registry__.append(cls.__name__)
        one = Base()
        def look():
            return one.limit, type(one) is Base, [cls.__name__ for cls in Base.__subclasses__()], Base.__registry__
        pool = leaselet.Executor(1)
        print(*pool.submit(look).result())
        Base.limit = 2
        print(*pool.submit(look).result())
        class Late(Base):
            pass
        print(*pool.submit(look).result())
    """
    assert script(source, env=cluster.env).output() == ["1 True [] []", "2 True [] []", "2 True ['Late'] ['Late']"]


def test_what_an_initializer_set_stays_when_the_client_changes_another_entry(script, cluster):
    source = """
        import leaselet
        state = {"model": None, "done": 0, "seen": []}
        class Job:
            made, database = 0, None
        def start():
            state["model"], state["added"], Job.database = "loaded", 1, "connected"
            state["seen"].append("start")
        pool = leaselet.Executor(1, initializer=start)
        for change in "pass;state['done'] += 1;Job.made += 1;state['model'] = 'sent';state = dict(state)".split(";"):
            exec(change)
            print(*pool.submit(lambda: (*state.values(), Job.made, Job.database)).result())
        state = {"done": 0}
        print(pool.submit(lambda: state).result())
    """
    assert script(source, env=cluster.env).output() == [
        "loaded 0 ['start'] 1 0 connected",
        "loaded 1 ['start'] 1 0 connected",
        "loaded 1 ['start'] 1 1 connected",
        *["sent 1 ['start'] 1 1 connected"] * 2,
        "{'done': 0}",
    ]


def test_a_module_that_differs_on_the_node_is_replaced_by_the_clients_with_a_warning(script, cluster, tmp_path):
    source = f"""{EDIT}
    edit("helper", "def word(): return 'imported'")
    import helper
    pool = leaselet.Executor(max_tasks_per_child=1)
    print(pool.submit(helper.word).result())
    edit("helper", "def word(): return 'edited'")
    print(pool.submit(helper.word).result())
    """
    program = script(source, env=cluster.env).finish()
    assert program.out.split() == ["imported"] * 2 and f"{tmp_path}/helper.py differs on node-" in program.err


def test_a_node_without_the_scripts_folder_finds_its_file_in_the_workdir(script, cluster, tmp_path):
    source = """
        import os, pathlib, shutil, sys, leaselet
        __file__ = f"{sys.argv[1]}/script.py"
        os.mkdir(sys.argv[1]), pathlib.Path(__file__).write_text("text")
        pool = leaselet.Executor(workdir=sys.argv[1])
        shutil.rmtree(sys.argv[1])
        print(pool.submit(lambda: pathlib.Path(__file__).read_text()).result())
    """
    assert script(source, tmp_path / "project", env=cluster.env).output() == ["text"]


def test_no_worker_cleans_up_what_the_script_or_a_moved_actor_still_uses(script, start, tmp_path):
    source = """
        import os, sys, tempfile, leaselet
        class Scratch:
            def __init__(self):
                self.path = tempfile.mkdtemp(dir=sys.argv[1])
            def __del__(self, remove=os.rmdir):
                remove(self.path)
            def exists(self):
                return os.path.isdir(self.path)
        scratch, client = Scratch(), leaselet.connect()
        with client.executor() as pool:
            pool.submit(lambda: scratch.exists()).result()
        actor = client.actor(Scratch, prefer_node="node-1")
        actor.exists().result(), client.drain("node-1")
        print(scratch.exists(), actor.exists().result())
    """
    assert script(source, tmp_path, env=start(2, cpus=1).env).output() == ["True True"]


def test_each_worker_draws_its_own_numbers(script, cluster):
    source = """
        import random, leaselet, numpy
        from random import randint
        from numpy.random import rand
        def draw(fill=numpy.nan):
            return randint(0, 2**60), rand(), fill is numpy.nan
        pool = leaselet.Executor(max_tasks_per_child=1)
        print(*(len(set(column)) for column in zip(*[pool.submit(draw).result() for _ in range(3)])))
        print(len({pool.submit(random.randint, 0, 2**60).result() for _ in range(3)}), pool.submit(draw).result()[2])
    """
    assert script(source, env=cluster.env).output() == ["3 3 1", "3 True"]


def test_after_a_reload_no_worker_has_the_old_code_and_the_initializer_has_run(script, cluster):
    source = f"""{EDIT}
    edit("inner", "def word(): return 'old'")
    edit("outer", "import time\\nfrom inner import word\\nready = False\\ndef start():\\n global ready; ready = True\\n"
                  "def say(_):\\n time.sleep(0.05); return word(), ready")
    import inner, outer
    with leaselet.Executor(3, initializer=outer.start) as pool:
        print(set(pool.map(outer.say, range(12))))
        for word in ("new", "end"):
            edit("inner", f"def word(): return {{word!r}}")
            importlib.reload(inner)
            print(set(pool.map(outer.say, range(12))))
    """
    assert script(source, env=cluster.env).output() == [f"{{('{word}', True)}}" for word in ("old", "new", "end")]


@pytest.mark.parametrize(
    "holder", ["client.executor(workdir=sys.path[0])", "client.lease()"], ids=["an old workdir", "a raw lease"]
)
@pytest.mark.parametrize("again", ["importlib.reload(helper)", "del sys.modules['helper']; import helper"])
def test_a_reload_reaches_a_worker_that_has_the_old_file_or_cannot_be_replaced(script, cluster, holder, again):
    source = f"""{EDIT}
    edit("helper", "def word(): return 'old'")
    import helper
    from helper import word
    client = leaselet.connect()
    pool = {holder}
    print(pool.submit(helper.word).result(), pool.submit(lambda: word()).result())
    edit("helper", "def word(): return 'new'")
    {again}
    from helper import word
    print(pool.submit(helper.word).result(), pool.submit(lambda: word()).result())
    """
    assert script(source, env=cluster.env).output() == ["old old", "new new"]


def test_a_module_is_loaded_from_its_path_again_and_a_folder_joins_the_path_late(script, cluster, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/addition.py").write_text("def word(): return 'late'")
    source = f"""{EDIT}
    import importlib.util
    pool = leaselet.Executor(1)
    for word in ("old", "new"):
        edit("a-recipe", f"def word(): return {{word!r}}")
        spec = importlib.util.spec_from_file_location("recipe", f"{{sys.path[0]}}/a-recipe.py")
        recipe = sys.modules["recipe"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(recipe)
        print(pool.submit(recipe.word).result())
    sys.path.append(f"{{sys.path[0]}}/late")
    import addition
    print(pool.submit(addition.word).result())
    """
    assert script(source, env=cluster.env).output() == ["old", "new", "late"]


def test_a_reload_between_joblibs_loops(script, cluster):
    source = f"""{EDIT}
    import joblib, leaselet.joblib
    edit("helper", "def word(): return 'old'")
    import helper
    with leaselet.joblib.parallel_config():
        print(set(joblib.Parallel()(joblib.delayed(helper.word)() for _ in range(9))))
        edit("helper", "def word(): return 'new'")
        importlib.reload(helper)
        print(set(joblib.Parallel()(joblib.delayed(helper.word)() for _ in range(9))))
    """
    assert script(source, env=cluster.env).output() == ["{'old'}", "{'new'}"]


def test_an_actors_sentinels_and_classes_survive_a_move(script, start):
    source = """
        import enum, leaselet
        class Blank:
            pass
        UNSET, BLANK = object(), Blank()
        class Light(enum.Enum):
            RED = 1
        class Keeper:
            def __init__(self):
                self.kept = UNSET, BLANK, Light.RED
            def look(self):
                return leaselet.context().node, [a is b for a, b in zip(self.kept, (UNSET, BLANK, Light.RED))]
        client = leaselet.connect()
        keeper = client.actor(Keeper, prefer_node="node-1")
        print(*keeper.look().result())
        client.drain("node-1")
        print(*keeper.look().result())
    """
    assert script(source, env=start(2, cpus=1).env).output() == [f"node-{n} [True, True, True]" for n in (1, 2)]


CANNOT_TRAVEL = {
    "threading.Lock()": ("shared.acquire()", "in an initializer"),
    "multiprocessing.Value('i')": ("shared.value", "use an actor"),
    "multiprocessing.RawArray('i', 2)": ("shared[0]", "use an actor"),
    "multiprocessing.Queue()": ("shared.put(1)", "use an actor"),
    "multiprocessing.Pipe()": ("shared[0].send(1)", "use an actor"),
    "open('/dev/null', 'w')": ("shared.write('')", "in an initializer"),
    "numpy.memmap(sys.argv[1], mode='w+', shape=2)": ("shared.fill(1)", "open its file in the call"),
    "numpy.frombuffer(mmap.mmap(-1, 8))": ("shared.fill(1)", "Copy it and return the result"),
    "numpy.frombuffer(multiprocessing.RawArray('d', 2))[:1]": ("shared.fill(1)", "Copy it and return the result"),
    "open(sys.argv[1] + '.txt', 'w+')": ("print(shared.read(), file=shared)", "open the file in the call"),
    "0": ("__import__('not_installed')", "Raised on node-"),
    "1": ("eval('shared')", "a line with just `shared`"),
    "2": ("globals()['shared'] + 1", "a line with just `shared`"),
    "3": ("globals().get('sha' + 'red')", "a line with just `shared`"),
    "4": ("bool(getattr(sys.modules[__name__], 'shared', None))", "a line with just `shared`"),
}


def test_what_cannot_travel_fails_with_a_remedy(cluster, tmp_path):
    source = f"""if True:
        import mmap, multiprocessing, sys, threading, traceback, leaselet, numpy
        for value, (use, _) in {CANNOT_TRAVEL!r}.items():
            shared = eval(value)
            error = leaselet.Executor(1).submit(eval(f"lambda: {{use}}")).exception()
            print(repr("".join(traceback.format_exception_only(error))))
    """
    errors = Program([sys.executable, "-c", source, tmp_path / "array"], cluster.env).output()
    for (value, (_, remedy)), error in zip(CANNOT_TRAVEL.items(), errors, strict=True):
        assert remedy in error, value
