"""Lightning's Fabric, with the arguments that the manual gives."""

import os

from lightning import Fabric
from witness import Witness

fabric = Fabric(num_nodes=int(os.environ["GROUP_WORLD_SIZE"]), devices=int(os.environ["LOCAL_WORLD_SIZE"]))
fabric.launch()
witness = Witness(fabric.global_rank)
stopping = 0
while not stopping:
    total = fabric.all_reduce(fabric.global_rank + 1, reduce_op="sum")
    stopping = fabric.all_reduce(witness.step(total.item()), reduce_op="sum").item()
witness.save()
