"""Plain torch.distributed, with a DataLoader whose worker must outlive the signal."""

import torch
from torch import distributed
from torch.utils.data import DataLoader
from witness import Witness

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    batches = iter(DataLoader(range(10**6), num_workers=1))
    witness = Witness(distributed.get_rank())
    for _ in batches:
        distributed.all_reduce(total := torch.tensor(distributed.get_rank() + 1))
        distributed.all_reduce(stopping := torch.tensor(witness.step(total.item())))
        if stopping:
            break
    witness.save()
    # A new group needs the store, which under torchrun is in the launcher.
    distributed.barrier(distributed.new_group())
    distributed.destroy_process_group()
