import os
import re
import threading
import time
from pathlib import Path

import psutil
import pytest

import leaselet
from lease_core import limits
from tests.processes import is_alive, seem_remote, wait_for

MIB = 1 << 20


def hoard(in_children=0, size=300 * MIB):
    for _ in range(in_children):
        if os.fork() == 0:
            hoard(size=size)
    kept = b"x" * size * (not in_children)
    time.sleep(999)
    return len(kept)


@pytest.mark.parametrize("call", [(hoard,), (hoard, 3, 60 * MIB)], ids=["alone", "with its children"])
def test_c8_a_call_over_its_memory_fails_and_its_neighbours_live(client, gate, call):
    pool = client.executor(memory="128MiB", node="node-1")
    neighbour = pool.submit(gate)
    gate.wait_for(1)
    hog, behind = pool.submit(*call), pool.submit(lambda: len(b"x" * 50 * MIB))
    assert isinstance(hog.exception(), leaselet.OutOfMemory)
    assert re.search(r"on node-1 used .* limit of 128 MiB", str(hog.exception()))
    gate.open()
    assert (neighbour.result(), behind.result(), len(gate.arrivals())) == ("node-1", 50 * MIB, 1)


def test_memory_that_forks_share_counts_once(client):
    def fork_with_data():
        data = b"x" * 80 * MIB
        pids = [os.fork() or (time.sleep(0.5), os._exit(0)) for _ in range(4)]
        return [os.waitpid(pid, 0)[1] for pid in pids], len(data)

    assert client.executor(memory="160MiB").submit(fork_with_data).result() == ([0] * 4, 80 * MIB)


def test_a_call_past_its_time_limit_fails_once_and_the_rest_run(client, gate):
    # The imports are done beforehand, so that they cannot use up the quick calls' time.
    pool = client.executor(1, initializer=__import__, initargs=[__name__], time_limit=1)
    before, slow, after = pool.submit(os.getpid), pool.submit(gate), pool.submit(lambda: leaselet.context().attempt)
    assert isinstance(slow.exception(), leaselet.TimeLimitExceeded) and "time_limit of 1s" in str(slow.exception())
    assert (after.result(), len(gate.arrivals()), is_alive(before.result())) == (1, 1, False)
    with client.lease(time_limit="100ms") as lease:
        assert isinstance(lease.submit(gate).exception(), leaselet.TimeLimitExceeded)


def test_a_time_limit_is_for_each_call_and_spares_the_initializer(client):
    pool = client.executor(1, initializer=time.sleep, initargs=(2.5,), time_limit=2)
    assert list(pool.map(time.sleep, [0.1] * 25)) == [None] * 25


@pytest.mark.parametrize(
    "options",
    [
        {"labels": {"k": "v" * (limits.MAX_TEXT_CHARS + 1)}},
        {"labels": {f"k{n}": "v" for n in range(limits.MAX_PAIRS + 1)}},
        {"node": "n" * (limits.MAX_NAME_CHARS + 1)},
        {"env": {f"V{n}": "v" * 100_000 for n in range(11)}},
    ],
)
def test_past_a_limit(client, options):
    with pytest.raises(leaselet.LimitExceeded, match="the limit is"):
        client.executor(**options)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_slow_reader_holds_the_worker_back_and_fills_no_buffer(start, tmp_path, monkeypatch, is_remote):
    def flood(progress):
        for number in range(400):
            print("x" * MIB)
            Path(progress).write_text(str(number))

    class Blocked:
        encoding, size, is_open, flush = "utf-8", 0, threading.Event(), list

        def write(self, text):
            self.is_open.wait()
            self.size += len(text)

    if is_remote:
        seem_remote(monkeypatch)
    cluster, stdout, progress = start(1, cpus=1), Blocked(), tmp_path / "progress"
    agent = psutil.Process(cluster.nodes[0].pid)
    before = agent.memory_info().rss
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout)
        future = cluster.client().executor().submit(flood, progress)
        try:
            wait_for(lambda: progress.exists() and time.time() - progress.stat().st_mtime > 2)
            assert int(progress.read_text()) < 200 and agent.memory_info().rss - before < 200 * MIB
        finally:
            stdout.is_open.set()
        future.result()
    assert stdout.size == 400 * (MIB + 1)


def test_the_manual_has_every_limit():
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    assert [name for name in vars(limits) if name.startswith("MAX_") and f"`{name}`" not in manual] == []
