"""Trains a small network with DistributedDataParallel, and survives being drained.

    leaselet run -N 2 -- python train.py FOLDER

Leaselet sets the variables that `torchrun` does. FOLDER must be one that every node can reach.
"""

import argparse
import os
import signal
import threading
from pathlib import Path

import torch
from torch import distributed, nn


def batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on two spirals. They depend only on the step and the rank, so a resumed run sees the same ones."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    labels = torch.randint(2, (256,), generator=generator)
    radius = torch.rand(256, generator=generator)
    angle = 9 * radius + torch.pi * labels
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return points + 0.02 * torch.randn(256, 2, generator=generator), labels


def save(path: Path, **state: object) -> None:
    """By a rename, so that a kill halfway leaves the last checkpoint whole."""
    torch.save(state, draft := path.with_suffix(".draft"))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    must_leave = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: must_leave.set())
    distributed.init_process_group("gloo")
    rank, path = distributed.get_rank(), arguments.folder / "checkpoint.pt"
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer, step = torch.optim.Adam(network.parameters(), lr=3e-3), 0
    if path.exists():
        saved = torch.load(path)
        network.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    print(f"rank {rank} on {os.environ.get('LEASELET_NODE')} starts at step {step}", flush=True)
    model = nn.parallel.DistributedDataParallel(network)
    while step < arguments.steps:
        points, labels = batch(step, rank)
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % 250 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        # The ranks get the signal at slightly different times, and must stop at the same step.
        leaving = torch.tensor(int(must_leave.is_set()))
        distributed.all_reduce(leaving)
        if leaving:
            break
    if rank == 0:
        save(path, weights=network.state_dict(), optimizer=optimizer.state_dict(), step=step)
        print(f"saved step {step}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
