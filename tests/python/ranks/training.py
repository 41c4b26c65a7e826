"""One training function, for every launcher."""

import os
import sys

import collrs


def train() -> str:
    rank, size = collrs.world().rank, collrs.world().size
    settings = {"rate": 0.1, "weights": list(range(100_000))}
    assert collrs.broadcast_from_rank_zero(settings if rank == 0 else None) == settings
    if size > 1:
        try:
            collrs.broadcast_from_rank_zero(sys.stdout)
        except collrs.ObjectError as error:
            assert error.failed_ranks == (0,)
        else:
            raise AssertionError("a file was pickled")
    assert len(set(collrs.world().all_gather_object(os.getpid()))) == size
    collrs.barrier()
    return f"trained {rank}/{size}"


if __name__ == "__main__":
    collrs.barrier()
    sys.stdout.write(train() + "\n")
