import asyncio
import contextlib
import shutil
import sqlite3
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from cluster_mgr.asks import Asker
from cluster_mgr.coordinator import Coordinator
from cluster_mgr.durable import AnswerWhenSaved, Save, StoredNode
from cluster_mgr.head import store as store_module
from cluster_mgr.head.__main__ import _Head
from cluster_mgr.head.keeper import Keeper
from cluster_mgr.head.sqlite import SqliteStore
from cluster_mgr.head.store import MIGRATIONS, StoreError
from lease_core import messages as m
from lease_core.effects import Send
from lease_core.errors import ErrorCode
from lease_core.nodes import Mark, NodeSpec, NodeState
from tests.sim.cluster import request, room

GPU_SPEC = NodeSpec(
    "gpu-1", "a1", "127.0.0.1:1", room(8, 2, 2**36, 64, {"licence": 2.5}), ("2", "3"), (("zone", "a"),), "3.11"
)
IN_THE_FIXTURES = [
    StoredNode(GPU_SPEC, NodeState.DRAINED, Mark.MAINTENANCE, "new fans ✓", False),
    StoredNode(
        NodeSpec("spot-1", "b2", "127.0.0.1:2", room(2, 0, 2**32), python="3.12"), NodeState.LOST, Mark.CORDON, "", True
    ),
]


def copy_fixture(folder, version=1):
    return Path(shutil.copy(Path(__file__).parents[1] / f"fixtures/store-{version}.db", folder / "head.db"))


def load(path):
    with contextlib.closing(SqliteStore(path)) as store:
        return store.load()


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_each_formats_fixture_opens_whole(tmp_path, version):
    path = copy_fixture(tmp_path, version)
    assert execute(path, "SELECT version FROM leaselet_format") == [(version,)]
    assert load(path) == IN_THE_FIXTURES
    assert execute(path, "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("works", [True, False])
def test_a_migration_is_all_or_nothing(tmp_path, monkeypatch, works):
    path = copy_fixture(tmp_path)
    later = ["CREATE TABLE later (x INTEGER)", "INSERT INTO later VALUES (1)" if works else "NONSENSE"]
    monkeypatch.setattr(store_module, "MIGRATIONS", [*MIGRATIONS, later])
    with contextlib.nullcontext() if works else pytest.raises(StoreError):
        assert load(path) == IN_THE_FIXTURES
    assert execute(path, "SELECT version FROM leaselet_format") == [(len(MIGRATIONS) + 1 if works else 1,)]
    assert bool(execute(path, "SELECT 1 FROM sqlite_master WHERE name = 'later'")) == works


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: execute(path, "UPDATE leaselet_format SET version = 99"), "from a newer Leaselet"),
        (lambda path: path.write_bytes(b"notes " * 999), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:8192] + b"\xff" * 4096 + path.read_bytes()[12288:]),
            "is damaged",
        ),
        (lambda path: execute(path, "UPDATE leaselet_nodes SET details = '{}'"), "is damaged"),
        (lambda path: execute(path, "DROP TABLE leaselet_format"), "some other program's"),
    ],
)
def test_f4_a_store_that_cannot_be_trusted_is_refused_and_left_as_it_was(tmp_path, spoil, words):
    path = copy_fixture(tmp_path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=words):
        load(path)
    assert path.read_bytes() == before


async def test_writes_are_grouped_and_a_failed_one_is_refused_and_kept(tmp_path):
    store, groups, answers = SqliteStore(tmp_path / "head.db"), [], asyncio.Queue()
    keeper, write = Keeper(store), store.write
    store.write = lambda changes: (groups.append(len(changes)), write(changes))
    await keeper.become_leader()
    keeping = asyncio.create_task(keeper.keep(answers.put_nowait))

    async def save(names):
        for name in names:
            keeper.take(Save(name, replace(IN_THE_FIXTURES[0], spec=replace(GPU_SPEC, name=name), message="x" * 900)))
        keeper.take(AnswerWhenSaved(Asker("link", 1), m.Done()))
        return (await answers.get()).message.message

    assert (await save("abc"), groups, len(store.load())) == (m.Done(), [3], 3)
    store._database.execute("PRAGMA max_page_count = 1")
    refusal = await save([f"more{n}" for n in range(50)])
    assert (refusal.code, len(store.load())) == (ErrorCode.STORE_FAILED, 3) and "disk is full" in refusal.message
    store._database.execute("PRAGMA max_page_count = 10000")
    assert (await save([]), len(store.load())) == (m.Done(), 53)
    keeping.cancel()
    store.close()


async def test_a_head_whose_term_has_lapsed_places_nothing(tmp_path, monkeypatch):
    with contextlib.closing(SqliteStore(tmp_path / "head.db")) as store:
        store.is_shared, clock = True, [0.0]
        monkeypatch.setattr("cluster_mgr.head.keeper._now", lambda: clock[0])
        keeper = Keeper(store)
        await keeper.become_leader()
    head = _Head(Coordinator(Random(0), 0), keeper)
    link, outbox = head.open_link()
    # A standby waits 6 s, counted from no earlier than this head does.
    for clock[0], id in ((4.9, "in time"), (5.0, "too late")):
        head.carry_out(Send(link, m.Forward(request(id))))
    assert [message.request.id for message in await outbox.take()] == ["in time"]
