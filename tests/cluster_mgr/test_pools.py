from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster_mgr.workloads.pools.sizing import Need, size_pools
from tests.sim.cluster import Cluster
from tests.sim.hosts import PoolClient, WorkingAgent
from tests.sim.services import add_elastic_pool


@pytest.fixture
def sim():
    """`starts` has each call and hook that has begun."""
    cluster = Cluster()
    cluster.agent_type, cluster.starts = WorkingAgent, Counter()
    cluster.net.judge = SimpleNamespace(
        on_start=lambda name, _: cluster.starts.update([name]),
        on_end=lambda _: None,
        on_command_start=lambda *_: 10,
        on_command_done=lambda _: 0,
        on_command_end=lambda _: None,
    )
    cluster.user = PoolClient(cluster.net, "user", "head", ())
    return cluster


def running(*pools):
    return [sum(member.state == "running" for member in pool.members.values()) for pool in pools]


@pytest.mark.parametrize(
    ("gpus", "wants", "members"),
    [
        (8, [(300, 1), (100, 1)], [6, 2]),
        (8, [(25, 1), (50, 2)], [2, 3]),
        (8, [(20, 1), (20, 1)], [4, 4]),
        (4, [(9, 1)] * 3, [2, 1, 1]),
        (4, [(1000, 1), (1, 1)], [3, 1]),
        (4, [(0, 1), (10, 1)], [0, 4]),
    ],
)
def test_pools_split_the_gpus_by_remaining_work(sim, gpus, wants, members):
    sim.add("n", cpus=8, gpus=gpus)
    pools = [add_elastic_pool(sim.user, f"p{n}", remaining, gpus=size) for n, (remaining, size) in enumerate(wants)]
    sim.run(3)
    assert running(*pools) == members


NEEDS = st.builds(
    lambda remaining, size, least, more: Need(remaining, size, least, least + more),
    st.integers(0, 50) | st.floats(0, 1e9), st.integers(1, 4), st.integers(0, 3), st.integers(1, 20),
)  # fmt: skip


@given(st.integers(0, 40), st.lists(NEEDS, max_size=6))
def test_the_planner_keeps_to_the_budget_wastes_nothing_and_is_repeatable(budget, needs):
    members = size_pools(budget, needs)
    left = budget - sum(count * need.size for count, need in zip(members, needs, strict=True))
    assert left >= 0 and members == size_pools(budget, list(needs))
    for count, need in zip(members, needs, strict=True):
        assert count <= need.most and (count == need.most or need.size > left if need.remaining else not count)
    if sum(max(1, need.least) * need.size for need in needs if need.remaining) <= budget:
        assert all(count >= max(1, need.least) for count, need in zip(members, needs, strict=True) if need.remaining)


def test_s3_a_pool_shrinks_without_running_a_call_again_and_nothing_oscillates(sim):
    sim.add("n", cpus=8, gpus=4)
    first = add_elastic_pool(sim.user, "first", 100, gpus=1)
    for number in range(100):
        sim.user.submit(first, f"call{number}", 0.7)
    sim.run(2)
    second = add_elastic_pool(sim.user, "second", 100, gpus=1)
    sim.run(60)
    assert running(first, second) == [2, 2] and all(future.done() for future in sim.user.futures.values())
    assert sim.starts == Counter(list(sim.user.futures)) + Counter({"hook start": 6, "hook suspend": 2})
    assert "Its target is 2 members; it has 2, and 2 suspended. Its gap is +0.00" in sim.why("first")


@pytest.mark.parametrize(("suspends", "made"), [(True, 4), (False, 6)])
def test_a_member_that_can_suspend_resumes_on_its_own_device_but_not_within_the_hold_time(sim, suspends, made):
    sim.add("n", cpus=8, gpus=2)
    first, second = (add_elastic_pool(sim.user, name, float(name == "a"), suspends, hold_s=5, gpus=1) for name in "ab")
    sim.run(1)
    devices = {id: member.lease.grant.gpu_ids for id, member in first.members.items()}
    for turn in range(2):
        sim.user.apply(first.set_remaining(turn)), second.set_remaining(1 - turn)
        sim.run(3)
        assert running(first, second)[turn] == 2
        sim.run(3)
        assert running(first, second)[1 - turn] == 2
    assert sim.starts["hook start"] == made
    assert ({id: member.lease.grant.gpu_ids for id, member in first.members.items()} == devices) == suspends


def test_waiting_calls_keep_a_member_though_nothing_is_said_to_remain(sim):
    sim.add("n", cpus=2)
    done, busy = add_elastic_pool(sim.user, "done", 0), add_elastic_pool(sim.user, "busy", 1000)
    sim.run(1), sim.user.submit(done, "late", 0.1), sim.run(5)
    assert sim.user.futures["late"].done() and running(done, busy) == [0, 2]


def test_a_higher_priority_job_takes_devices_from_the_pools_and_gives_them_back(sim):
    sim.add("n", cpus=16, gpus=6)
    pools = [add_elastic_pool(sim.user, name, 10, gpus=1) for name in "ab"]
    sim.run(2)
    sim.submit("training", gpus=4, priority=1)
    sim.run(3)
    assert (sim.running(), running(*pools)) == ({"training": 1}, [1, 1])
    sim.run(12)
    assert (sim.job("training").state, running(*pools)) == ("succeeded", [3, 3])


def test_progress_never_competes_across_queues_and_a_new_head_changes_nothing(sim):
    sim.add("n", cpus=8)
    sim.set_queue("other", 3)
    pools = [add_elastic_pool(sim.user, "boastful", 1e9), add_elastic_pool(sim.user, "modest", 1, queue="other")]
    sim.run(3)
    before = sim.starts.copy()
    sim.head.kill(), sim.start_head(), sim.run(20)
    assert (running(*pools), sim.starts) == ([2, 6], before)
