"""What "gloo" means under COLLRS_GLOO=1. The program does nothing to ask for collrs."""

import sys
import unittest
from unittest import mock

import torch
import torch.distributed as dist

assert "collrs" not in sys.modules
dist.init_process_group()
RANK, SIZE = dist.get_rank(), dist.get_world_size()
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def sums_counted(group: object) -> int:
    """Checks an `all_reduce`, and gives how many collrs has counted in the group."""
    from collrs.torch import communicator

    dist.all_reduce(total := torch.ones(3), group=group)
    assert total.tolist() == [dist.get_world_size(group)] * 3
    return communicator(group).stats()["allreduce-calls"]["count"]


def gpus(count: int) -> object:
    return mock.patch("torch.cuda.device_count", return_value=count)


class OnGpu(torch.Tensor):
    is_cuda = True


class AsGloo(unittest.TestCase):
    def test_the_default_backend(self) -> None:
        self.assertGreaterEqual(sums_counted(None), 1)

    def test_each_name_means_collrs_and_is_kept(self) -> None:
        both = "cpu:gloo,cuda:gloo"
        for name, config in ("gloo", both), ("GLOO", both), ("cpu:gloo", "cpu:gloo"), (both, both):
            group = dist.new_group(backend=name)
            self.assertEqual(sums_counted(group), 1)
            self.assertEqual(dist.get_backend(group), name.lower())
            self.assertEqual(dist.get_backend_config(group), config)
            dist.destroy_process_group(group)
        self.assertEqual(dist.get_backend(dist.new_group(backend="collrs")), "collrs")

    def test_a_subgroup(self) -> None:
        group = dist.new_group([SIZE - 1], backend="gloo")
        if RANK == SIZE - 1:
            self.assertEqual(sums_counted(group), 1)
        else:
            self.assertEqual(group, dist.GroupMember.NON_GROUP_MEMBER)

    def test_what_torch_does_for_gloo_alone(self) -> None:
        group = dist.new_group(backend="gloo")
        dist.monitored_barrier(group)
        group.monitored_barrier()
        self.train(group)

    def test_the_profiler_has_gloos_name(self) -> None:
        with torch.profiler.profile() as profile:
            sums_counted(None)
        self.assertIn("gloo:all_reduce", [event.name for event in profile.events()])

    @unittest.skipIf(torch.__version__ < (2, 16), "older versions of torch need NCCL for this")
    def test_a_split(self) -> None:
        parent = dist.new_group(backend="gloo")
        for name in (None, "gloo"):
            part = dist.split_group(parent, [list(range(SIZE))], backend=name)
            self.assertEqual((sums_counted(part), dist.get_backend(part)), (1, "gloo"))
            self.train(part)

    def train(self, group: object) -> None:
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(1, 1), process_group=group
        )
        model(torch.tensor([2.0 * RANK])).backward()
        self.assertEqual(model.module.weight.grad.item(), SIZE - 1)

    def test_gloo_serves_cuda_if_every_rank_has_a_gpu(self) -> None:
        with gpus(1):
            group = dist.new_group(backend="gloo")
        self.assertEqual(set(group._device_types), {CPU, CUDA})
        gloo = group._get_backend(CUDA)
        self.assertIsInstance(gloo, dist.ProcessGroupGloo)
        gloo.allreduce([total := torch.ones(1)]).wait()
        self.assertEqual(total.item(), SIZE)
        if torch.__version__ < (2, 14):
            # There, our code chooses the backend for each call.
            dist.all_reduce(total := torch.ones(1).as_subclass(OnGpu), group=group)
            self.assertEqual(total.item(), SIZE)
        self.assertEqual(sums_counted(group), 1)
        dist.barrier(group)
        self.train(group)
        dist.destroy_process_group(group)

    def test_a_barrier_covers_the_calls_of_both_backends(self) -> None:
        with gpus(1):
            group = dist.new_group(backend="gloo")
        for device in (CPU, torch.device("cuda", 0)):
            options = dist.BarrierOptions()
            options.device = device
            ours, theirs = torch.ones(1 << 20), torch.ones(1 << 22)
            group._get_backend(CUDA).allreduce([theirs])
            dist.all_reduce(ours, group=group, async_op=True)
            group.barrier(opts=options).wait()
            self.assertEqual((theirs.min().item(), ours.min().item()), (SIZE, SIZE))
        dist.destroy_process_group(group)

    def test_ranks_agree_if_one_has_no_gpu(self) -> None:
        with gpus(RANK):
            group = dist.new_group(backend="gloo")
        self.assertEqual(list(group._device_types), [CPU])
        self.assertEqual(sums_counted(group), 1)

    def test_a_group_that_names_gloo_for_cuda_alone_is_left(self) -> None:
        group = dist.new_group(backend="cuda:gloo")
        self.assertIsInstance(group._get_backend(CUDA), dist.ProcessGroupGloo)

    def test_a_group_with_another_backend_for_cuda(self) -> None:
        import torch.testing._internal.distributed.fake_pg

        group = dist.new_group(backend="cpu:gloo,cuda:fake")
        self.assertEqual(type(group._get_backend(CUDA)).__name__, "FakeProcessGroup")
        if torch.__version__ >= (2, 16):
            self.assertEqual(sums_counted(group), 1)
        else:
            self.assertIsInstance(group._get_backend(CPU), dist.ProcessGroupGloo)


if __name__ == "__main__":
    result = unittest.main(exit=False, failfast=True).result
    assert result.wasSuccessful() and result.testsRun > 0
    # Last, since torch then names new groups differently on the ranks that were left out.
    if torch.__version__ >= (2, 16):
        parent = dist.new_group(backend="gloo")
        if RANK == 0:
            alone = dist.shrink_group(list(range(1, SIZE)), parent)
            assert (sums_counted(alone), dist.get_backend(alone)) == (1, "gloo")
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.write("passed\n")
