"""Two ranks on two hosts. Before rank 1 joins, a child of it tries to with what the store holds."""

import os

import collrs
import torch
import torch.distributed as dist
from collrs import _core

store = dist.TCPStore(os.environ["MASTER_ADDR"], 29500, 2, os.environ["RANK"] == "0")
init_rank = _core.init_rank


def after_a_stranger(identity: bytes, *place: object) -> int:
    assert identity in map(store.get, store.list_keys())
    if (child := os.fork()) == 0:
        try:
            init_rank(identity, *place)
        except collrs.UsageError as error:
            os._exit("its key differs" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    return init_rank(identity, *place)


if os.environ["RANK"] == "1":
    _core.init_rank = after_a_stranger
dist.init_process_group("collrs", store=store, rank=int(os.environ["RANK"]), world_size=2)
dist.all_reduce(values := torch.ones(1))
print(f"the sum is {values.item():.0f}", flush=True)
assert not os.path.exists("/nowhere")
dist.barrier()
