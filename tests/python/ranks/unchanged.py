"""Sums the ranks with the framework that the argument names, and with no word of collrs."""

import sys


def with_torch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    value = torch.tensor(dist.get_rank() + 1.0)
    dist.all_reduce(value)
    dist.destroy_process_group()
    return value.item()


def with_jax():
    import jax
    import numpy as np

    jax.distributed.initialize()
    mine = np.array([jax.process_index() + 1.0])
    return jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(mine).item()


def with_mpi4py():
    import numpy as np
    from mpi4py import MPI

    value = np.array([MPI.COMM_WORLD.rank + 1.0])
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, value)
    return value.item()


assert globals()[f"with_{sys.argv[1]}"]() == 3
