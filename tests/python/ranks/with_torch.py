"""Runs the torch tests in one set of ranks, which is slow to start. The last rank then dies."""

import os
import signal
import sys
import unittest

import torch
import torch.distributed as dist
from torch_job import EVERYONE, RANK, SIZE, everyones, same

# isort: split
import collrs

# With no launcher's variables, as after `torch.multiprocessing.spawn`.
for name in list(os.environ):
    if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("COLLRS_JOB", "TORCHELASTIC")):
        del os.environ[name]
assert collrs.world().all_gather_object(RANK) == list(EVERYONE)

names = sys.argv[1:] or ["torch_calls", "torch_models"]
result = unittest.main(None, argv=["tests", *names], exit=False, failfast=True).result
assert result.wasSuccessful() and result.testsRun > 0

# The same store serves again, and the group has the same name.
store = dist.FileStore(f"{os.environ['STORE']}-again", SIZE)
for _ in range(2):
    dist.destroy_process_group()
    dist.init_process_group("collrs", store=store, rank=RANK, world_size=SIZE)
    dist.all_reduce(values := everyones()[RANK])
    same(values, everyones().sum(0))

model, group = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), dist.new_group()
loss = model(torch.ones(2)).sum()
dist.gather(torch.ones(1), list(torch.ones(SIZE, 1)) if RANK == SIZE - 1 else None, SIZE - 1)
if RANK == SIZE - 1:
    os.kill(os.getpid(), signal.SIGKILL)
for call in (lambda: dist.all_reduce(values, group=group), loss.backward):
    with unittest.TestCase().assertRaisesRegex(RuntimeError, f"rank {SIZE - 1} .*died"):
        call()
sys.stdout.write("survived\n")
