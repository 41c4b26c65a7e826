"""Programs that work on Gloo. Those marked so run on Gloo too, which proves that."""

import copy
import os
import pickle
import threading
import time
from datetime import timedelta

import collrs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch_forks import BRIEF, CPU, LARGE, Case, column, full, on_ranks, same, until


class Order(Case):
    @on_ranks()
    def test_each_call_reads_what_the_one_before_wrote(self, rank: int) -> None:
        if rank:
            self.await_signal("made")
        values, blocks, shard, out = column(1), [column(0), full(0)], column(0), column(0, 8)
        dist.all_reduce(values, async_op=True)
        dist.all_reduce(values, async_op=True)
        dist.all_gather(blocks, values, async_op=True)
        dist.reduce_scatter(shard, blocks, async_op=True)
        dist.all_gather_into_tensor(out, shard, async_op=True)
        dist.all_to_all(blocks, [out[:4], out[4:]], async_op=True)
        sending = dist.isend(blocks[0], 1 - rank)
        behind = dist.isend(full(-1), 1 - rank)
        self.signal(f"made{rank or ''}")
        for wanted in (8, -1):
            dist.recv(received := column(0), 1 - rank)
            same(received, wanted)
        sending.wait(), behind.wait()

    @on_ranks(gloo=True)
    def test_outputs_are_written_before_a_later_barrier_ends(self, rank: int) -> None:
        blocks, gathered, values = [full(0), full(0)], [full(0), full(0)], full(1)
        if not self.is_gloo:
            # Gloo takes no notice of strides.
            values = column(1)
        works = [
            dist.all_gather(blocks, full(rank + 1), async_op=True),
            dist.gather(full(rank + 3), None if rank else gathered, 0, async_op=True),
            dist.all_reduce(values, async_op=True),
        ]
        future = works[-1].get_future()
        dist.barrier()
        same(blocks, [full(1), full(2)])
        same(gathered, [full(0)] * 2 if rank else [full(3), full(4)])
        same(values, 2)
        self.assertTrue(future.done() and all(work.is_completed() for work in works))

    @on_ranks(gloo=True)
    def test_a_call_that_no_one_waits_for_goes_on(self, rank: int) -> None:
        blocks = [full(0), full(0)]
        dist.all_gather(blocks, full(rank + 1), async_op=True)
        until(lambda: blocks[0][0] == 1 and blocks[1][-1] == 2)
        dist.barrier()

    @on_ranks()
    def test_later_calls_read_what_a_receive_wrote(self, rank: int) -> None:
        for make in (full, column):
            if rank:
                self.await_signal(make.__name__)
                dist.send(full(5), 0)
                dist.recv(values := full(0), 0)
                same(values, 5)
                dist.all_reduce(values)
            else:
                dist.irecv(values := make(0), 1)
                dist.isend(values, 1)
                work = dist.all_reduce(values, async_op=True)
                self.signal(make.__name__)
                work.wait()
            same(values, 10)
        dist.isend(full(7), 1 - rank)
        dist.irecv(values := column(0), 1 - rank)
        until(lambda: values[-1] == 7)

    @on_ranks()
    def test_columns_of_one_matrix_do_not_wait_for_each_other(self, rank: int) -> None:
        matrix = torch.full((LARGE // 8, 2), rank + 1.0)
        for work in (dist.irecv(matrix[:, 0], 1 - rank), dist.isend(matrix[:, 1], 1 - rank)):
            work.wait()
        same(matrix, [2 - rank, rank + 1])

    @on_ranks(gloo=True)
    def test_messages_pass_a_collective(self, rank: int) -> None:
        work = None if rank else dist.all_reduce(full(1), async_op=True)
        for sender in (0, 1):
            (dist.send if rank == sender else dist.recv)(full(1, LARGE), 1 - rank)
        dist.all_reduce(full(1)) if rank else work.wait()

    @on_ranks()
    def test_calls_on_the_communicator_follow_earlier_collectives(self, rank: int) -> None:
        comm = collrs.torch.communicator()

        def grouped(values: torch.Tensor) -> object:
            group = comm.group()
            group.all_reduce(values)
            return group

        calls = (
            comm.all_reduce,
            lambda values: comm.start.all_reduce(values).wait(),
            lambda values: grouped(values).run(),
            lambda values: grouped(values).start().wait(),
            lambda values: values.fill_(sum(comm.all_gather_object(100))),
            lambda values: comm.split(0).all_reduce(values),
        )
        for call in calls:
            work = dist.all_reduce(first := column(1), async_op=True)
            if rank:
                work.wait()
            call(second := full(100))
            work.wait()
            same([first, second], [full(2), full(200)])

    @on_ranks()
    def test_the_communicator_blocks_only_in_its_collectives(self, rank: int) -> None:
        comm, called = collrs.torch.communicator(), threading.Event()
        if rank:
            comm.recv(full(0), 0)
        dist.all_reduce(values := column(1), async_op=True)
        request = comm.start.all_reduce(other := full(10))
        request.add_done_callback(lambda _: called.set())
        last = dist.all_reduce(other, async_op=True)
        if not rank:
            self.assertFalse(request.done())
            self.assertIsNone(comm.diagnose().fault)
            comm.stats()
            comm.send(full(1), 1)
        last.wait()
        self.assertTrue(called.wait(30))
        same([values, other], [full(2), full(40)])

    @on_ranks()
    def test_a_sparse_sum_has_ended_when_it_returns(self, rank: int) -> None:
        time.sleep(0.2 * rank)
        dist.all_reduce(values := torch.eye(3).to_sparse(), async_op=True)
        same(values.to_dense(), 2 * torch.eye(3))

    @on_ranks()
    def test_a_message_to_this_rank_releases_what_it_held(self, rank: int) -> None:
        dist.irecv(values := full(0), rank)
        sending = dist.isend(values, 1 - rank)
        dist.isend(full(rank + 1), rank)
        sending.wait(timedelta(seconds=10))
        dist.recv(out := full(0), 1 - rank)
        same(out, 2 - rank)

    @on_ranks(gloo=True)
    def test_threads_share_a_group(self, rank: int) -> None:
        def exchange(tag: int) -> None:
            for step in range(100):
                work = dist.isend(full(step), 1 - rank, tag=tag)
                dist.recv(out := full(-1), 1 - rank, tag=tag)
                work.wait()
                seen.append(out[0].item() == step)

        seen = []
        threads = [threading.Thread(target=exchange, args=(tag,)) for tag in (1, 2)]
        for thread in threads:
            thread.start()
        for step in range(200):
            work = dist.all_reduce(values := full(step), async_op=step % 3 > 0)
            if work:
                (work.get_future() if step % 3 == 1 else work).wait()
            same(values, 2 * step)
        for thread in threads:
            thread.join()
        self.assertEqual(seen, [True] * 200)


class Callbacks(Case):
    @on_ranks(gloo=True)
    def test_a_callback_waits_for_another_collective(self, rank: int) -> None:
        def again(done: torch.Future) -> torch.Tensor:
            values = done.value()[0]
            dist.all_reduce(values)
            dist.all_reduce(values, async_op=True).wait()
            return dist.all_reduce(values, async_op=True).get_future().wait()[0]

        if rank:
            self.await_signal("chained")
        future = dist.all_reduce(full(1), async_op=True).get_future().then(again)
        if not rank:
            self.signal("chained")
        same(future.wait(), 16)

    @on_ranks()
    def test_callbacks_nest_deeply(self, rank: int) -> None:
        def descend(depth: int) -> torch.Tensor:
            if rank:
                self.await_signal(f"chained-{depth}")
            future = dist.all_reduce(full(1), async_op=True).get_future()
            future = future.then(lambda done: done.value()[0] + (depth and descend(depth - 1)))
            if not rank:
                self.signal(f"chained-{depth}")
            return future.wait()

        same(descend(7), 16)

    @on_ranks(gloo=True)
    def test_a_callback_waits_for_a_later_future(self, rank: int) -> None:
        if rank:
            self.await_signal("chained")
        first, second = (dist.all_reduce(full(n), async_op=True).get_future() for n in (1, 2))
        total = first.then(lambda done: done.value()[0] + second.wait()[0])
        if not rank:
            self.signal("chained")
        same(total.wait(), 6)

    @on_ranks(gloo=True)
    def test_asynchronous_calls_do_not_block_in_backward(self, rank: int) -> None:
        def hook(gradient: torch.Tensor) -> None:
            if rank:
                dist.recv(full(0), 0)
            futures.extend(dist.all_reduce(full(n), async_op=True).get_future() for n in (1, 2))
            if not rank:
                dist.send(full(1), 1)

        futures, weights = [], full(1).requires_grad_()
        weights.register_hook(hook)
        weights.sum().backward()
        dist.all_reduce(after := full(3))
        same([*(future.wait()[0] for future in futures), after], [full(2), full(4), full(6)])

    @on_ranks()
    def test_power_sgd_on_several_buckets(self, rank: int) -> None:
        """Each bucket's callbacks make two more collectives. The reference has one bucket."""
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(6)))
        gloo, gradients = dist.new_group(backend="gloo"), []

        def at_once(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            future.wait()
            return future

        for group, hook in ((None, powerSGD_hook.powerSGD_hook), (gloo, at_once)):
            model = copy.deepcopy(layers)
            parallel = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
            parallel.register_comm_hook(state, hook)
            torch.manual_seed(rank)
            for _ in range(20):
                model.zero_grad()
                parallel(torch.randn(4, 48)).square().sum().backward()
            self.assertGreater(len(state.p_memory_dict), 1)
            gradients.append([parameter.grad for parameter in model.parameters()])
        same(*gradients)


class Leniencies(Case):
    @on_ranks(gloo=True)
    def test_inputs_that_overlap_outputs(self, rank: int) -> None:
        for start in range(3):
            data = torch.arange(4.0)
            dist.reduce_scatter_tensor(data[start : start + 2], data)
            same(data[start : start + 2], [4 * rank, 4 * rank + 2])
            data = torch.arange(4.0) + 10 * rank
            dist.all_gather_into_tensor(data, data[start : start + 2])
            same(data, [start, start + 1, start + 10, start + 11])
        blocks = [full(rank), full(rank)]
        dist.all_gather(blocks, blocks[0])
        same(blocks, [full(0), full(1)])

    @on_ranks()
    def test_more_inputs_that_overlap_outputs(self, rank: int) -> None:
        for shift in range(3):
            data = torch.arange(6.0) + 10 * rank
            dist.all_to_all_single(data[shift : shift + 4], data[:4])
            same(data[shift : shift + 4], torch.tensor([0.0, 1, 10, 11]) + 2 * rank)
        data = torch.arange(4.0)
        dist.scatter(data[1:3], None if rank else [data[:2], data[2:]], 0)
        same(data[1:3], [2 * rank, 2 * rank + 1])
        data = torch.arange(4.0) + 10 * rank
        dist.gather(data[1:3], None if rank else [data[:2], data[2:]], 0)
        same(data, [10, 11, 12, 13] if rank else [1, 2, 11, 12])

    @on_ranks(gloo=True)
    def test_repeated_tensors(self, rank: int) -> None:
        tied = full(1)
        dist.all_reduce_coalesced([tied, tied, tied[1:]])
        same(tied, 2)
        dist.all_gather([tied, tied], full(rank + 5))
        same(tied, 6)
        dist.scatter(out := full(0), None if rank else [tied, tied], 0)
        same(out, 6)
        if rank:
            dist.send(full(1, LARGE), 0, tag=2), dist.send(full(3, LARGE), 0, tag=1)
        else:
            flag = full(0, LARGE)
            for work in [dist.irecv(flag, 1, tag=tag) for tag in (1, 2)]:
                work.wait()
            same(flag, 3)

    @on_ranks(gloo=True)
    def test_a_larger_tensor_to_receive_into(self, rank: int) -> None:
        for length in (0, 3, LARGE):
            for how in ("recv", "irecv", "any")[: 3 if length else 2]:
                if rank == 0:
                    dist.send(full(1, length), 1)
                    continue
                room = full(7, length + 5)
                if how == "irecv":
                    dist.irecv(room, 0).wait()
                else:
                    self.assertEqual(dist.recv(room, 0 if how == "recv" else None), 0)
                same(room, torch.cat([full(1, length), full(7, 5)]))
        dist.barrier()

    @on_ranks()
    def test_a_smaller_tensor_is_refused(self, rank: int) -> None:
        if rank == 0:
            dist.send(full(1, 2), 1), dist.send(full(1, 5), 1)
            return self.await_signal("refused")
        dist.recv(room := column(7), 0)
        same(room, [1, 1, 7, 7])
        self.assertRaisesRegex(collrs.MismatchError, "rank 0 .*20", dist.recv, room, 0)
        self.signal("refused")

    @on_ranks(gloo=True)
    def test_the_same_bytes_under_another_dtype(self, rank: int) -> None:
        def own(values: torch.Tensor) -> torch.Tensor:
            return values.view(torch.uint8) if rank else values

        values = full(1 - rank)
        dist.recv(own(values), 0) if rank else dist.send(values, 1)
        same(values, 1)
        dist.broadcast(own(values := full(rank + 2)), 1)
        same(values, 3)
        blocks = [full(0), full(0)]
        dist.all_gather(list(map(own, blocks)), own(full(rank)))
        same(blocks, [full(0), full(1)])
        dist.all_to_all_single(own(values), own(full(rank)))
        same(values, [0, 0, 1, 1])

    @on_ranks()
    def test_strided_tensors_behind_an_odd_number_of_bytes(self, rank: int) -> None:
        def pair(value: int) -> list[torch.Tensor]:
            return [full(value, 3).byte(), column(value)]

        dist.group.WORLD.allgather_coalesced(lists := [pair(0), pair(0)], pair(rank + 1)).wait()
        same(lists, [pair(1), pair(2)])

    @on_ranks(gloo=True)
    def test_several_tensors_in_a_call(self, rank: int) -> None:
        group = dist.group.WORLD
        for op, wanted in (("SUM", 10), ("PRODUCT", 24), ("MIN", 1), ("MAX", 4), ("AVG", 5)):
            tensors, options = [full(2 * rank + 1), full(2 * rank + 2)], dist.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, op)
            group.allreduce(tensors, options).wait()
            same(tensors[0], wanted)
            # Gloo divides only the first.
            same(tensors[1], 10 if self.is_gloo and op == "AVG" else wanted)
        tensors, options = [full(2 * rank + index) for index in (0, 1)], dist.BroadcastOptions()
        lists = [[full(-1) for _ in range(4)] for _ in range(2)]
        group.allgather(lists, tensors).wait()
        same(lists, [[full(value) for value in range(4)]] * 2)
        options.rootRank = options.rootTensor = 1
        group.broadcast(tensors, options).wait()
        same(tensors, [full(3)] * 2)
        group.allreduce(values := full(rank), dist.ReduceOp.MAX).wait()
        group.broadcast(other := full(rank + 1), 1).wait()
        same([values, other], [full(1), full(2)])
        work = group.allreduce([torch.eye(3).to_sparse() for _ in range(2)])
        work.wait()
        same([total.to_dense() for total in work.result()], [4 * torch.eye(3)] * 2)

    @on_ranks()
    def test_a_message_to_this_rank(self, rank: int) -> None:
        receiving = dist.irecv(first := column(0), rank)
        dist.isend(full(1), rank).wait(), dist.isend(column(2), rank, tag=1).wait()
        dist.irecv(second := full(0), rank, tag=1).wait(), receiving.wait()
        same([first, second], [full(1), full(2)])


class Errors(Case):
    @on_ranks(4)
    def test_they_name_global_ranks_and_the_group(self, rank: int) -> None:
        groups = [dist.new_group([1, 3], group_desc="odd ones") for _ in range(5)]
        if rank % 2 == 0:
            return

        def check(kind: type, pattern: str, call: object, *arguments: object, **options: object):
            with self.assertRaisesRegex(kind, f"odd ones.*{pattern}") as caught:
                call(*arguments, **options)
            error = pickle.loads(pickle.dumps(caught.exception))
            self.assertIsInstance(error, dist.DistBackendError)
            self.assertNotRegex(str(error), "rank [02]")
            return error

        for pattern, call, *arguments in (
            ("has 1 tensors", dist.all_gather, [full(0)], full(1), groups[0]),
            ("BAND", dist.all_reduce, full(1), dist.ReduceOp.BAND, groups[0]),
            ("out of range", groups[0].send, [full(1)], 7, 0),
            ("negative", groups[0].recv, [full(1)], 0, -1),
        ):
            check(collrs.ArgumentError, pattern, call, *arguments)
        error = check(
            collrs.MismatchError, "rank 3", dist.all_reduce, full(1, rank), group=groups[0]
        )
        self.assertEqual(error.failed_ranks, (1, 3))
        if rank == 3:
            self.await_signal("late")
            os._exit(0)
        waiting = dist.barrier(groups[1], async_op=True)
        self.assertEqual(check(collrs.Timeout, "rank 3", waiting.wait, BRIEF).absent_ranks, (3,))
        check(collrs.Timeout, "rank 3", dist.irecv(full(0), 3, groups[2]).wait, BRIEF)
        groups[3]._get_backend(CPU).set_timeout(BRIEF)
        self.assertEqual(
            check(collrs.Timeout, "rank 3", dist.barrier, groups[3]).absent_ranks, (3,)
        )
        self.signal("late")
        error = check(dist.DistNetworkError, "rank 3", dist.recv, full(0), 3, groups[4])
        self.assertEqual(error.failed_ranks, (3,))
        self.assertRaisesRegex(RuntimeError, "odd ones.*rank 3", waiting.get_future().wait)
