"""Groups that are split, shrunk, reconfigured and recovered."""

import os
import unittest
from datetime import timedelta

import collrs.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch_forks import Case, full, needs_current_torch, on_ranks, same


def gathered(value: int, group: object = None) -> list[int]:
    dist.all_gather_object(values := [None] * dist.get_world_size(group), value, group)
    return values


def check_ddp(rank: int, ranks: list[int], group: object = None) -> None:
    """The gradient is the mean of the inputs of `ranks`."""
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False), process_group=group)
    model(full(rank)).backward()
    torch.testing.assert_close(model.module.weight.grad[0], full(sum(ranks) / len(ranks)))


class Split(Case):
    @on_ranks(3)
    def test_the_method(self, rank: int) -> None:
        group = dist.group.WORLD.split_group([2, 0])
        if rank == 1:
            self.assertIsNone(group)
        else:
            self.assertEqual((group.rank(), group.size()), (rank == 0, 2))
            group.allreduce([values := full(rank + 1)]).wait()
            same(values, 4)
        dist.barrier()

    @needs_current_torch
    @on_ranks(4, gloo=True)
    def test_split_group(self, rank: int) -> None:
        for _ in range(2):
            group = dist.split_group(split_ranks=[[1, 2, 3]], group_desc="last three")
        alone = dist.split_group(split_ranks=[[0], [1, 2, 3]])
        self.assertEqual(gathered(rank, alone), [1, 2, 3] if rank else [0])
        if rank == 0:
            self.assertEqual(group, dist.GroupMember.NON_GROUP_MEMBER)
        else:
            self.assertEqual(
                (group.group_desc, dist.get_backend(group)), ("last three", self.backend)
            )
            check_ddp(rank, [1, 2, 3], group)
            inner = dist.split_group(group, [[2, 0], [1]])
            self.assertEqual(gathered(rank, inner), [2] if rank == 2 else [3, 1])
        dist.barrier()

    @needs_current_torch
    @on_ranks(3)
    def test_it_has_its_own_timeout_and_global_ranks(self, rank: int) -> None:
        dist.barrier()
        group = dist.split_group(None, [[0, 2]], timedelta(seconds=3), group_desc="ends")
        if rank == 0:
            self.assertRaisesRegex(collrs.Timeout, "ends.*rank 2", dist.barrier, group)
        dist.barrier()


class Shrink(Case):
    @on_ranks(3)
    def test_the_world_after_a_death(self, rank: int) -> None:
        dist.barrier()
        if rank == 0:
            os._exit(0)
        self.assertRaises(dist.DistError, dist.all_reduce, full(1))
        world = dist.shrink_group([0], shrink_flags=c10d.SHRINK_ABORT)
        self.assertIs(world, dist.group.WORLD)
        self.assertEqual((dist.get_rank(), gathered(rank)), (rank - 1, [1, 2]))
        check_ddp(rank, [1, 2])
        self.assertEqual(gathered(rank, dist.new_group()), [1, 2])
        dist.destroy_process_group()

    @on_ranks(4)
    def test_a_healthy_subgroup(self, rank: int) -> None:
        group = dist.new_group([0, 1, 3])
        if rank != 2:
            dist.all_reduce(values := full(1), group=group, async_op=True)
        if rank in (0, 3):
            group = dist.shrink_group([1], group)
            same(values, 3)
            self.assertEqual(dist.get_process_group_ranks(group), [0, 3])
            check_ddp(rank, [0, 3], group)
            with self.assertRaisesRegex(collrs.MismatchError, "shrunk.*rank 3"):
                dist.all_reduce(full(1, rank + 1), group=group)
        dist.barrier()


@unittest.skipUnless(hasattr(dist, "_reconfigure"), "older versions of torch lack this")
class Reconfigure(Case):
    def reconfigure(self, uuid: int, ranks: list[int], kind: type = list) -> None:
        self.signal(f"handle-{uuid}-{self.rank}", dist._get_reconfigure_handle())
        handles = kind(self.await_signal(f"handle-{uuid}-{rank}") for rank in ranks)
        dist._reconfigure(uuid, handles, timeout=timedelta(seconds=30)).wait()
        place = ranks.index(self.rank), len(ranks)
        self.assertEqual((dist.get_rank(), dist.get_world_size()), place)
        self.assertEqual(gathered(self.rank), ranks)

    @on_ranks(4, gloo=True, starts=False)
    def test_ranks_come_and_go(self, rank: int) -> None:
        self.start(enable_reconfigure=True)
        self.assertTrue(dist._supports_reconfigure())
        self.assertRaises(RuntimeError, dist.all_reduce, full(1))
        if rank != 3:
            self.reconfigure(1, [0, 1, 2], set)
            self.reconfigure(2, [2, 0, 1])
            if rank == 0:
                os._exit(0)
            self.assertRaises(RuntimeError, dist.all_reduce, full(1))
            self.reconfigure(3, [2, 1])
        self.reconfigure(4, [1, 3, 2])
        check_ddp(rank, [1, 2, 3])
        dist.barrier()

    @on_ranks(3, starts=False)
    def test_the_survivors_need_no_store(self, rank: int) -> None:
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            self.signal("port", str(store.port))
        else:
            store = dist.TCPStore("127.0.0.1", int(self.await_signal("port")))
        dist.init_process_group("collrs", store=store, rank=rank, world_size=3)
        dist.barrier()
        if rank == 0:
            os._exit(0)
        self.await_exit(0)
        pending = dist.irecv(full(0), 3 - rank)
        self.reconfigure(1, [1, 2])
        self.assertRaises(dist.DistError, pending.wait)
        self.assertEqual(dist.get_process_group_ranks(dist.group.WORLD), [0, 1])

    @on_ranks()
    def test_wrong_handles_are_refused(self, rank: int) -> None:
        self.reconfigure(1, [0, 1])
        own, other = dist._get_reconfigure_handle(), self.await_signal(f"handle-1-{1 - rank}")
        for text, uuid, handles in [
            ("not a reconfigure handle", 2, [own, "gloo:0"]),
            ("twice", 2, [own, own]),
            ("not in the list", 2, [other]),
            ("already used", 1, [own, other]),
        ]:
            self.assertRaisesRegex(ValueError, text, dist._reconfigure, uuid, handles)
        dist.barrier()
        dist.group.WORLD.abort()
        self.reconfigure(2, [1, 0])


class Recover(Case):
    @on_ranks(4)
    def test_the_world_and_a_subgroup(self, rank: int) -> None:
        group = dist.new_group([1, 2, 3])
        dist.barrier()
        if rank == 2:
            os._exit(0)
        if rank:
            self.assertRaises(dist.DistError, dist.barrier, group)
            self.assertEqual(collrs.torch.recover(group), (1, 3))
            self.assertEqual((dist.get_rank(group), gathered(rank, group)), (rank // 2, [1, 3]))
            dist.broadcast(values := full(rank), 3, group)
            same(values, 3)
        pending = dist.all_reduce(full(1), async_op=True)
        for survivors in ((0, 1, 3), (0, 1, 2)):
            self.assertEqual(collrs.torch.recover(), survivors)
            self.assertEqual((dist.get_rank(), gathered(rank)), (min(rank, 2), [0, 1, 3]))
        self.assertRaises(dist.DistError, pending.wait)
        check_ddp(rank, [0, 1, 3])
        dist.barrier()
