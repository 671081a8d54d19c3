"""A node's totals: what was asked for, and otherwise what is there."""

import os

import psutil

from lease_core.model.resources import UNIT, NodeResources, default_slots
from lease_core.process_config import AgentConfig
from node_agent.detect import cgroups, gpus


def totals(launch: AgentConfig) -> tuple[NodeResources, tuple[str, ...]]:
    """With the GPUs' ids."""
    cpus = _cpus() if launch.cpus is None else launch.cpus
    if launch.private:
        # A process pool runs at least one worker, however small the quota.
        cpus = max(cpus, UNIT)
    memory = _memory_bytes() if launch.memory is None else launch.memory
    slots = default_slots(cpus) if launch.slots is None else launch.slots
    gpu_ids = gpus.detect(launch.gpus)
    return NodeResources(cpus, (UNIT,) * len(gpu_ids), memory, slots, tuple(sorted(launch.resources.items()))), gpu_ids


def _cpus() -> int:
    # The affinity mask reflects a cpuset too.
    allowed = len(os.sched_getaffinity(0))
    return round(min(allowed, cgroups.cpu_quota() or allowed) * UNIT)


def _memory_bytes() -> int:
    installed: int = psutil.virtual_memory().total
    return min(installed, cgroups.memory_limit_bytes() or installed)
