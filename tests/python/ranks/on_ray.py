"""The training function in Ray's actors and Ray Train's workers, on one cluster of one host."""

import os
import tempfile
import time
import unittest
from pathlib import Path

import collrs
import collrs.ray
import numpy as np
import ray
import ray.util.collective as col
import training
from numpy.testing import assert_array_equal
from ray.experimental import internal_kv
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.collective.types import ReduceOp


@ray.remote(num_cpus=0)
class Worker:
    def train(self) -> str:
        return training.train()

    def sleep(self) -> None:
        time.sleep(60)

    def barrier(self) -> None:
        collrs.barrier()


@ray.remote(num_cpus=0)
class Runner:
    def run(self, function: object, *arguments: object) -> object:
        return function(*arguments)


def every_call(name: str) -> dict:
    import torch

    col.barrier(name)
    rank, size = col.get_rank(name), col.get_collective_group_size(name)
    table = np.arange(1.0, 1 + size * 4).reshape(size, 4)
    for make in (np.array, torch.tensor, lambda row: np.repeat(row, 2)[::2]):
        for op, reference in zip(ReduceOp, (np.sum, np.prod, np.min, np.max), strict=True):
            col.allreduce(mine := make(table[rank]), name, op)
            assert_array_equal(mine, reference(table, 0))
            col.reduce(mine := make(table[rank]), 1, name, op)
            assert_array_equal(mine, reference(table, 0) if rank == 1 else table[rank])
            blocks = [make(table[rank] + peer) for peer in range(size)]
            col.reducescatter(blocks[0], blocks, name, op)
            assert_array_equal(blocks[0], reference(table + rank, 0))
        col.broadcast(mine := make(table[rank]), 2, name)
        assert_array_equal(mine, table[2])
        blocks = [make(table[rank]) for _ in range(size)]
        for mine in (blocks[rank], make(table[rank])):
            col.allgather(blocks, mine, name)
            assert_array_equal(np.stack(blocks), table)
        if rank == 2:
            col.send(make(table[2]), 0, name)
        elif rank == 0:
            col.recv(mine, 2, name)
            assert_array_equal(mine, table[2])
    # What comes from Ray's object store is shared with other processes.
    with unittest.TestCase().assertRaisesRegex(collrs.ArgumentError, "read-only"):
        col.allreduce(ray.get(ray.put(table)), name)
    return col.get_group_handle(name).comm.stats()


def join(size: int, rank: int, name: str, seconds: int = 60) -> None:
    os.environ["COLLRS_INIT_TIMEOUT"] = str(seconds)
    col.init_collective_group(size, rank, "collrs", name)


def setUpModule() -> None:
    ray.init(
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
    )
    unittest.addModuleCleanup(ray.shutdown)


class OnRay(unittest.TestCase):
    def test_the_manuals_example(self) -> None:
        page = (Path(__file__).resolve().parents[3] / "docs/python.md").read_text()
        names = {"ray": ray, "Worker": Worker}
        for example in page.split("```python\n")[1:]:
            if "import collrs.ray" in example.split("```")[0]:
                exec(example.split("```")[0], names)  # noqa: S102
        self.assertEqual(names.pop("sums"), [[2, 2], [2, 2]])
        names.pop("summers")
        workers = names.pop("workers")
        self.assertEqual(ray.get([each.train.remote() for each in workers])[-1], "trained 3/4")

    def test_actors(self) -> None:
        def train(actors: list) -> list[str]:
            return ray.get([actor.train.remote() for actor in actors], timeout=60)

        a, b, c = (Worker.remote() for _ in range(3))
        self.assertEqual(train([a]), ["trained 0/1"])
        collrs.ray.connect([c, a, b])
        self.assertEqual(train([c, a, b]), [f"trained {rank}/3" for rank in range(3)])

        with self.assertRaisesRegex(collrs.ArgumentError, "once"):
            collrs.ray.connect([a, a])
        c.sleep.remote()
        with self.assertRaises(collrs.Timeout) as late:
            collrs.ray.connect([a, b, c], timeout=1)
        self.assertIn(2, late.exception.absent_ranks)

        waiting = [actor.barrier.remote() for actor in (a, b)]
        ray.kill(c)
        for call in waiting:
            with self.assertRaises(collrs.RemoteError) as caught:
                ray.get(call, timeout=60)
            self.assertEqual(caught.exception.failed_ranks, (0,))
        with self.assertRaises(ray.exceptions.RayActorError):
            collrs.ray.connect([a, b, c])

        collrs.ray.connect([a, b])
        self.assertEqual(train([a, b]), ["trained 0/2", "trained 1/2"])

    def test_the_backend_of_rays_collectives(self) -> None:
        def on(actors: list, function: object, *arguments: object) -> list:
            return ray.get([each.run.remote(function, *arguments) for each in actors], timeout=120)

        def keys() -> list[bytes]:
            return internal_kv._internal_kv_list("collrs/")

        a, b, c = actors = [Runner.remote() for _ in range(3)]
        col.create_collective_group(actors, 3, [2, 0, 1], "collrs", "declared")
        for statistics in on(actors, every_call, "declared"):
            self.assertEqual(statistics["allreduce-calls"]["count"], 12)
        self.assertEqual(on(actors, col.get_rank, "declared"), [2, 0, 1])
        on(actors, col.destroy_collective_group, "declared")

        for rank in (0, 1):
            with self.assertRaises(collrs.Timeout) as late:
                on([a], join, 2, rank, "lonely", 1)
            self.assertEqual(late.exception.absent_ranks, (1 - rank,))
        self.assertEqual(keys(), [])

        # A rank 0 dies while it waits, and the next group of that name must not follow it.
        c.run.remote(join, 2, 0, "again")
        deadline = time.monotonic() + 60
        while not keys():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
        ray.kill(c)
        with self.assertRaises(ray.exceptions.RayActorError):
            on([c], os.getpid)
        early = b.run.remote(join, 2, 1, "again")
        while len(keys()) < 2:
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
        ray.get([early, a.run.remote(join, 2, 0, "again")], timeout=60)
        waiting = a.run.remote(col.barrier, "again")
        ray.kill(b)
        with self.assertRaises(collrs.RemoteError) as caught:
            ray.get(waiting, timeout=60)
        self.assertEqual(caught.exception.failed_ranks, (1,))

    def test_the_driver_is_alone(self) -> None:
        self.assertEqual(training.train(), "trained 0/1")

    def test_train_workers(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())

        def function() -> None:
            os.mkdir(f"{folder}/{training.train().replace('/', ' of ')}")

        scaling, storage = ScalingConfig(num_workers=2), RunConfig("run", folder)
        DataParallelTrainer(function, scaling_config=scaling, run_config=storage).fit()
        self.assertEqual(sorted(os.listdir(folder)), ["run", "trained 0 of 2", "trained 1 of 2"])
