"""What the documentation of `concurrent.futures` promises."""

import asyncio
import concurrent.futures as cf
import gc
import itertools
import os
import threading
import weakref
from concurrent.futures.process import BrokenProcessPool

import psutil
import pytest

import leaselet
from tests.processes import is_alive, queued, tree_of, wait_for


@pytest.fixture
def pool(client):
    return client.executor(2)


def test_it_is_a_real_executor_with_real_futures(pool):
    future = pool.submit(lambda fn, self: (fn, self), fn=1, self=2)
    assert isinstance(pool, cf.Executor) and type(future) is cf.Future and future.result() == (1, 2)


def test_wait(pool, gate):
    slow, quick, failing = pool.submit(gate), pool.submit(abs, -1), pool.submit(divmod, 1, 0)
    assert slow in cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED).not_done
    assert cf.wait([slow, failing], return_when=cf.FIRST_EXCEPTION) == ({failing}, {slow})
    assert cf.wait([slow], timeout=0.01).not_done == {slow}
    gate.open()
    assert not cf.wait([slow, quick, failing]).not_done


def test_as_completed(pool, gate):
    slow, quick = pool.submit(gate), pool.submit(abs, -1)
    finishing = cf.as_completed([slow, quick])
    assert next(finishing) is quick
    with pytest.raises(TimeoutError):
        next(cf.as_completed([slow], timeout=0.01))
    gate.open()
    assert list(finishing) == [slow]


def test_cancel(pool, gate):
    futures = [pool.submit(gate) for _ in range(5)]
    gate.wait_for(2)
    assert [future.running() for future in futures] == [True, True, False, False, False]
    assert [future.cancel() for future in futures[:4]] == [False, False, True, True]
    gate.open()
    assert not cf.wait(futures).not_done
    assert len(gate.arrivals()) == 3


def maybe_wait(gate):
    return gate and gate()


def test_calls_sent_behind_a_long_one_become_cancellable_again(client, gate):
    pool = client.executor(1)
    for _ in range(100):
        pool.submit(maybe_wait, None).result()
    futures = [pool.submit(maybe_wait, gate) for _ in range(20)]
    gate.wait_for(1)
    wait_for(lambda: all(future.cancel() for future in futures[1:]))
    gate.open()
    pool.shutdown()
    assert len(gate.arrivals()) == 1


def test_cancelling_every_call_withdraws_the_requests(client):
    pool = client.executor(gpus=99, infeasible_after=None)
    futures = [pool.submit(abs, n) for n in range(3)]
    wait_for(lambda: len(queued(client)) == 3)
    assert all(future.cancel() for future in futures)
    wait_for(lambda: not client.leases())
    assert not cf.wait(futures).not_done


@pytest.mark.parametrize("chunksize", [1, 3, 50])
@pytest.mark.parametrize("buffersize", [None, 2])
def test_map(pool, chunksize, buffersize):
    options = {"chunksize": chunksize, "buffersize": buffersize}
    assert list(pool.map(pow, range(10), range(99), **options)) == list(map(pow, range(10), range(99)))
    assert list(pool.map(abs, [], **options)) == []
    assert sorted(pool.map(abs, range(10), ordered=False, **options)) == list(range(10))
    results = pool.map(divmod, [1, 1, 1], [1, 0, 1], **options)
    assert next(results) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    kept = pool.map(divmod, [1, 1, 1], [1, 0, 1], return_exceptions=True, **options)
    assert list(map(type, kept)) == [tuple, ZeroDivisionError, tuple]


def test_map_takes_no_more_from_a_longer_input_than_the_built_in_does(pool):
    longer = itertools.count()
    assert (list(pool.map(pow, longer, [1, 1, 1])), next(longer)) == ([0, 1, 2], 4)


def test_a_chunk_is_one_call(pool):
    assert len(set(pool.map(lambda _: os.getpid(), range(500), chunksize=500))) == 1


@pytest.mark.parametrize("ordered", [True, False])
def test_a_map_that_times_out_cancels_the_rest(client, gate, ordered):
    pool = client.executor(1)
    results = pool.map(gate, range(1, 10), timeout=0.05, ordered=ordered)
    gate.wait_for(1)
    with pytest.raises(TimeoutError):
        next(results)
    gate.open()
    pool.shutdown()
    assert len(gate.arrivals()) == 1


def test_map_submits_at_once_or_with_buffersize_lazily(pool, gate):
    numbers = itertools.count()
    results = pool.map(abs, numbers, buffersize=4)
    assert [next(results), next(results), next(numbers)] == [0, 1, 6]
    pool.map(gate, [1, 2])
    gate.wait_for(2)
    gate.open()


def test_unordered_map_does_not_wait_for_a_slow_item(pool, gate):
    results = pool.map(maybe_wait, [gate, 0, 0], ordered=False)
    assert [next(results), next(results)] == [0, 0]
    gate.open()
    assert len(list(results)) == 1


@pytest.mark.parametrize("options", [{"chunksize": 0}, {"buffersize": 0}])
def test_bad_map_sizes(pool, options):
    with pytest.raises(ValueError, match="must be 1 or more"):
        pool.map(abs, [1], **options)


def test_shutdown_waits_for_all_calls_and_frees_the_leases(client, pool):
    futures = [pool.submit(abs, n) for n in range(500)]
    pool.shutdown()
    assert all(future.done() for future in futures) and client.leases() == []
    pool.shutdown()
    for late in (lambda: pool.submit(abs, 1), lambda: pool.map(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            late()


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown_without_waiting(pool, gate, cancel_futures):
    futures = [pool.submit(gate) for _ in range(6)]
    pids = {pid for _, pid, _ in gate.wait_for(2)}
    pool.shutdown(wait=False, cancel_futures=cancel_futures)
    assert [future.cancelled() for future in futures] == [False] * 2 + [cancel_futures] * 4
    gate.open()
    assert not cf.wait(futures).not_done
    assert len(gate.arrivals()) == (2 if cancel_futures else 6)
    wait_for(lambda: not any(map(is_alive, pids)))


def test_c6_shutdown_while_other_threads_submit(pool):
    futures, errors = [], []

    def submit_until_refused():
        try:
            while True:
                futures.append(pool.submit(abs, -1))
        except Exception as error:
            errors.append(type(error))

    threads = [threading.Thread(target=submit_until_refused) for _ in range(3)]
    for thread in threads:
        thread.start()
    wait_for(lambda: len(futures) > 500 and futures[0].done())
    pool.shutdown()
    for thread in threads:
        thread.join()
    assert errors == [RuntimeError] * 3 and {future.result(0) for future in futures} == {1}


def test_an_initializer_runs_once_in_each_worker(client, gate):
    def initialize(mark):
        os.environ["MARKS"] = os.environ.get("MARKS", "") + mark

    pool = client.executor(2, initializer=initialize, initargs=["x"])
    futures = [pool.submit(lambda: (gate(), os.environ["MARKS"])[1]) for _ in range(8)]
    gate.wait_for(2), gate.open()
    assert {future.result() for future in futures} == {"x"}


def test_a_failed_initializer_breaks_the_executor(client):
    pool = client.executor(2, initializer=divmod, initargs=(1, 0))
    futures = []
    with pytest.raises(BrokenProcessPool, match="ZeroDivisionError"):
        while True:
            futures.append(pool.submit(abs, 1))
    for future in futures:
        assert isinstance(future.exception(), BrokenProcessPool)
    assert isinstance(futures[0].exception().__cause__, ZeroDivisionError)
    pool.shutdown()
    assert client.leases() == []


def test_an_initializer_that_crashes_or_cannot_be_pickled(client):
    crashing = client.executor(initializer=os._exit, initargs=(5,))
    assert "exited with code 5" in str(crashing.submit(abs, 1).exception())
    unpicklable = client.executor(initializer=id, initargs=(threading.Lock(),))
    assert isinstance(unpicklable.submit(abs, 1).exception(), TypeError)


def test_max_tasks_per_child(client):
    pids = list(client.executor(1, max_tasks_per_child=3).map(lambda _: os.getpid(), range(10)))
    assert [len(list(run)) for _, run in itertools.groupby(pids)] == [3, 3, 3, 1]


def test_done_callbacks_run_in_order_and_may_raise_submit_or_shut_down(pool, gate, caplog):
    seen, chained = [], cf.Future()

    def chain(_):
        chained.set_result(pool.submit(abs, -7))
        pool.shutdown()

    future = pool.submit(gate, "value")
    for callback in (lambda done: seen.append(done.result()), lambda _: 1 / 0, lambda _: seen.append("after"), chain):
        future.add_done_callback(callback)
    gate.open()
    assert (chained.result().result(), seen) == (7, ["value", "after"])
    assert "ZeroDivisionError" in caplog.text


async def test_run_in_executor(pool):
    loop = asyncio.get_running_loop()
    assert await asyncio.gather(*(loop.run_in_executor(pool, pow, 2, n) for n in range(4))) == [1, 2, 4, 8]


class Thing:
    def make(self, _=None):
        return Thing()


def test_nothing_of_finished_work_is_kept(pool):
    owner, argument, captured = Thing(), Thing(), Thing()
    closure = lambda held=captured: held  # noqa: E731
    futures = [pool.submit(owner.make, argument), pool.submit(closure)]
    references = [weakref.ref(item) for item in (owner, argument, captured, closure, *futures)]
    references += [weakref.ref(future.result()) for future in futures]
    del owner, argument, captured, closure, futures
    wait_for(lambda: not any(reference() for reference in references))


def test_map_drops_each_result_once_it_is_yielded(pool):
    results = pool.map(Thing().make, range(5))
    first = weakref.ref(next(results))
    next(results)
    wait_for(lambda: first() is None)


def test_a_dropped_executor_finishes_its_work_and_then_lets_go(client, gate):
    future = client.executor(initializer=abs, initargs=(1,)).submit(gate, "done")
    gc.collect()
    gate.open()
    assert future.result() == "done"
    wait_for(lambda: not client.leases())


def test_closing_the_client_ends_its_work(cluster, gate):
    with cluster.client() as client:
        pool = client.executor(1)
        running, waiting = pool.submit(gate), pool.submit(gate)
        pid = gate.wait_for(1)[0][1]
    assert isinstance(running.exception(0), leaselet.ClusterUnavailable) and waiting.cancelled()
    for late in (lambda: pool.submit(abs, 1), client.nodes, client.executor, client.lease):
        with pytest.raises(leaselet.ClusterUnavailable, match="closed"):
            late()
    pool.shutdown()
    wait_for(lambda: not is_alive(pid))


def test_it_uses_the_cluster_in_the_environment_unless_told_not_to(cluster, monkeypatch):
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    with leaselet.Executor() as shared, leaselet.Executor(1, local=True) as private:
        nodes = [pool.submit(lambda: leaselet.context().node).result() for pool in (shared, private)]
    assert nodes[0] in [node.name for node in cluster.nodes] and nodes[1] == "local"


def test_a_private_executor_runs_max_workers_at_once_in_the_scripts_setting(gate, tmp_path, monkeypatch):
    setting = {"CUDA_VISIBLE_DEVICES": "3,5", "OMP_NUM_THREADS": "6", "ANYTHING": "else"}
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children())
    with leaselet.Executor(5, mp_context=object()) as pool:
        futures = [pool.submit(gate) for _ in range(9)]
        gate.wait_for(5)
        assert sum(future.running() for future in futures) == 5
        gate.open()
        env, cwd = pool.submit(lambda: (dict(os.environ), os.getcwd())).result()
        started = [process for child in set(psutil.Process().children()) - before for process in tree_of(child.pid)]
    assert setting.items() <= env.items() and cwd == str(tmp_path)
    assert [name for name in env if "LEASELET" in name] == ["LEASELET_HOME"]
    assert len({pid for _, pid, _ in gate.arrivals()}) == 5
    assert len(started) == 13 and not any(map(is_alive, started))


def test_a_private_executor_whose_agent_dies_is_broken(gate):
    with leaselet.Executor(1) as pool:
        futures = [pool.submit(gate), pool.submit(gate)]
        psutil.Process(gate.wait_for(1)[0][1]).parents()[2].kill()
        assert all(isinstance(future.exception(), BrokenProcessPool) for future in futures)
