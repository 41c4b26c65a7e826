"""`collrs.world()` in ranks that no launcher started, with some of torch's variables set."""

import os
import sys
import unittest

import collrs
import torch.distributed as dist
import torch.multiprocessing

PLACE = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
check = unittest.TestCase()


def main(rank: int) -> None:
    os.environ["MASTER_ADDR"] = PLACE["MASTER_ADDR"]
    with check.assertRaisesRegex(collrs.ArgumentError, "MASTER_ADDR is set, but RANK is not"):
        collrs.world()
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    own = {"RANK": str(rank), "WORLD_SIZE": "2"}
    everything = PLACE | own
    for names in (["MASTER_ADDR"], ["MASTER_PORT"], PLACE, own, [*PLACE, "WORLD_SIZE"], []):
        for name in everything:
            os.environ.pop(name, None)
        os.environ.update({name: everything[name] for name in names})
        collrs.set_world(None)
        check.assertEqual(collrs.world().all_gather_object(rank), [0, 1], names)
    # Another fault is not taken for a missing launcher.
    collrs.set_world(None)
    os.environ["COLLRS_TIMEOUT"] = "soon"
    if rank == 1:
        with check.assertRaisesRegex(collrs.ArgumentError, "COLLRS_TIMEOUT"):
            collrs.world()
    dist.barrier()
    sys.stdout.write("found\n")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
