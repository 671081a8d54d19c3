"""JAX, with the arguments that the manual gives."""

import os

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from witness import Witness

jax.distributed.initialize(num_processes=int(os.environ["WORLD_SIZE"]), process_id=int(os.environ["RANK"]))
# Only now, as `initialize` takes TERM for itself.
witness = Witness(jax.process_index())
stopping = 0
while not stopping:
    total = process_allgather(np.int32(jax.process_index() + 1)).sum()
    stopping = process_allgather(np.int32(witness.step(total))).sum()
witness.save()
