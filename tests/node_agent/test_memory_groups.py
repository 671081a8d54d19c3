"""On a folder that stands in for a delegated cgroup v2. The watcher is tested on real processes."""

import os

import pytest

from node_agent.runtime import memory_cgroups


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_cgroups, "_is_delegated", lambda _: True)
    (tmp_path / "cgroup.controllers").write_text("cpu memory pids\n")
    (tmp_path / "cgroup.procs").write_text(f"{os.getpid()}\n")
    return tmp_path


@pytest.mark.parametrize(("events", "was_over"), [("oom 1\noom_kill 2\n", True), ("oom 0\noom_kill 1\n", False)])
def test_a_worker_is_confined_and_only_its_own_limit_counts(group, events, was_over):
    groups = memory_cgroups.MemoryGroups.claim(group)
    assert groups.confine("w1", 123, 1 << 30)
    files = ["agent/cgroup.procs", "cgroup.subtree_control", "w1/memory.max", "w1/memory.oom.group", "w1/cgroup.procs"]
    assert [(group / name).read_text() for name in files] == [str(os.getpid()), "+memory", str(1 << 30), "1", "123"]
    (group / "w1/memory.events").write_text(events)
    assert groups.release("w1") is was_over


@pytest.mark.parametrize(("name", "text"), [("cgroup.controllers", "cpu\n"), ("cgroup.procs", "1\n")])
def test_a_group_without_the_controller_or_with_strangers_is_left_alone(group, name, text):
    (group / name).write_text(text)
    assert memory_cgroups.MemoryGroups.claim(group) is None and not (group / "agent").exists()
