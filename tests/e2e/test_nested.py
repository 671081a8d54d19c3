import asyncio
from concurrent.futures import as_completed, wait

import pytest

import leaselet
from tests.processes import wait_for


def leaves(depth):
    if not depth:
        return 1
    with leaselet.connect() as client:
        return sum(client.executor().map(leaves, [depth - 1] * (2 if depth > 3 else 1)))


def test_c7_recursion_five_deep_finishes_on_two_cpus(start):
    assert start(1, cpus=2).client().executor().submit(leaves, 5).result() == 4


def test_every_way_of_waiting_lends_the_only_cpu_also_within_a_cap(start):
    def parent():
        async def by_asyncio():
            async with leaselet.aio.connect() as client:
                return await client.executor().submit(abs, -6)

        with leaselet.connect() as client:
            with client.executor() as pool:
                results = [
                    pool.submit(abs, -1).result(),
                    wait([pool.submit(abs, -2)]).done.pop().result(),
                    next(as_completed([pool.submit(abs, -3)])).result(),
                    *pool.map(abs, [-4], ordered=False),
                ]
                last = pool.submit(abs, -5)
            return [*results, last.result(), asyncio.run(by_asyncio()), client.submit_job(["true"]).wait().exit_code]

    client = start(1, cpus=1).client()
    client.set_queue("capped", cap={"cpus": 1})
    assert client.executor(queue="capped").submit(parent).result() == [1, 2, 3, 4, 5, 6, 0]


def test_a_parent_is_suspended_and_can_finish_though_its_node_drains(start, gate):
    def parent():
        pool = leaselet.connect().executor()
        return pool.submit(gate).result(), pool.submit(abs, -1).result()

    cluster = start(1, cpus=1)
    client = cluster.client()
    client.set_queue("team")
    future = client.executor(queue="team").submit(parent)
    gate.wait_for(1)
    held = [(lease.state, lease.queue, lease.resources["cpus"]) for lease in client.leases()]
    assert sorted(held) == [("running", "team", 1), ("suspended", "team", 0)]
    client.drain("node-1", wait=False), cluster.add_node(), gate.open()
    assert future.result() == ("node-1", 1)


@pytest.mark.parametrize(
    ("sizes", "options", "words"), [({"gpus": 1}, {"gpus": 1}, "the gpus are"), ({"slots": 1}, {}, "the slots are")]
)
def test_c7_a_wait_that_can_never_end_is_a_deadlock_and_is_explained(start, sizes, options, words):
    client = start(1, cpus=2, **sizes).client()
    error = (
        client.executor(**options)
        .submit(lambda: leaselet.connect().executor(**options).submit(abs, 1).result())
        .exception()
    )
    assert isinstance(error, leaselet.Deadlock) and f"{words} taken by calls that are themselves waiting" in str(error)


def test_of_two_parents_that_each_want_the_others_gpu_only_one_fails(start, gate):
    def parent():
        gate()
        return leaselet.connect().executor(gpus=1).submit(abs, -1).result()

    pool = start(1, cpus=2, gpus=2).client().executor(gpus=1, idle_timeout=0)
    futures = [pool.submit(parent) for _ in range(2)]
    gate.wait_for(2), gate.open()
    wait_for(lambda: all(future.done() for future in futures))
    assert sorted(type(future.exception()).__name__ for future in futures) == ["Deadlock", "NoneType"]
