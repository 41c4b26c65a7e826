"""Each call of torch.distributed, against one process's arithmetic and against Gloo."""

import functools
import os
import unittest
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from blocked import once_blocked
from footprint import shared_mib
from torch.distributed import ReduceOp
from torch_job import (
    EVERYONE,
    GLOO,
    IS_BACKEND,
    IS_CURRENT,
    LEFT,
    RANK,
    RIGHT,
    SIZE,
    data,
    everyones,
    same,
)

# isort: split
import collrs
import collrs.torch

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
ROOT = SIZE - 1


def strided(values: torch.Tensor) -> torch.Tensor:
    return torch.zeros((*values.shape, 3), dtype=values.dtype)[..., 1].copy_(values)


def reductions(values: torch.Tensor, op: object) -> dict:
    """Each reducing call on `values`, which has a row for each rank."""
    row = torch.empty_like(values[0])
    return {
        "all_reduce": lambda: dist.all_reduce(values, op),
        "reduce": lambda: dist.reduce(values, ROOT, op),
        "reduce_scatter": lambda: dist.reduce_scatter(row, list(values), op),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(row, values.flatten(), op),
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced([values], op),
    }


class Quiet(unittest.TestCase):
    def setUp(self) -> None:
        self.enterContext(warnings.catch_warnings(action="ignore"))


class Collectives(Quiet):
    def test_each_call(self) -> None:
        for is_async in (False, True):
            for lay in (torch.clone, strided):
                for dtype in (torch.float32, torch.complex64):
                    for width in (0, 5, 20_000):
                        self.each_call(is_async, lay, everyones((SIZE, width), dtype))

    def each_call(self, is_async: bool, lay: object, inputs: torch.Tensor) -> None:
        total, is_root, note = inputs.sum(0), RANK == ROOT, (is_async, lay, inputs.shape)

        def run(call: object, *arguments: object) -> None:
            outcome = call(*arguments, async_op=is_async)
            if is_async:
                outcome.wait()

        def own() -> torch.Tensor:
            return lay(inputs[RANK])

        def room(like: torch.Tensor) -> torch.Tensor:
            return lay(torch.full_like(like, -1))

        run(dist.all_reduce, out := own())
        same(out, total, note)
        run(dist.all_reduce_coalesced, out := [own(), lay(2 * inputs[RANK, 0])])
        same(out, [total, 2 * total[0]], note)
        run(dist.broadcast, out := own(), ROOT)
        same(out, inputs[ROOT], note)
        run(dist.reduce, out := own(), ROOT)
        same(out, total if is_root else inputs[RANK], note)
        run(dist.all_gather, list(out := room(inputs)), own())
        same(out, inputs, note)
        run(dist.all_gather_into_tensor, out := room(inputs), own())
        same(out, inputs, note)
        run(dist.all_gather_coalesced, list(map(list, out := room(inputs))), list(own()))
        same(out, inputs, note)
        out = room(inputs)
        run(dist.gather, own(), list(out) if is_root else None, ROOT)
        same(out, inputs if is_root else room(inputs), note)
        run(dist.scatter, out := room(total[0]), list(own()) if is_root else None, ROOT)
        same(out, inputs[ROOT, RANK], note)
        run(dist.reduce_scatter, out := room(total[0]), list(own()))
        same(out, total[RANK], note)
        run(dist.reduce_scatter_tensor, out := room(total[:1]), own())
        same(out[0], total[RANK], note)
        run(dist.all_to_all_single, out := room(total), own())
        same(out, inputs[:, RANK], note)
        run(dist.all_to_all, list(out := room(total)), list(own()))
        same(out, inputs[:, RANK], note)
        if hasattr(dist, "gather_single"):
            out = room(inputs)
            run(dist.gather_single, own(), out if is_root else None, ROOT)
            same(out, inputs if is_root else room(inputs), note)
        run(dist.barrier)

    def test_the_coalescing_manager_and_functional_collectives(self) -> None:
        inputs = everyones((SIZE * 2,))
        total, own = inputs.sum(0), inputs[RANK]
        for is_async in (False, True):
            for call, wanted in [
                (lambda out, given: dist.all_reduce(out.copy_(given)), total),
                (dist.all_gather_into_tensor, inputs.flatten()),
                (dist.reduce_scatter_tensor, total.chunk(SIZE)[RANK]),
            ]:
                outs = [torch.empty_like(wanted) for _ in range(2)]
                with dist._coalescing_manager(async_ops=is_async) as manager:
                    call(outs[0], own), call(outs[1], 2 * own)
                manager.wait()
                same(outs, [wanted, 2 * wanted])
        world = dist.group.WORLD
        same(functional.all_reduce(own, "avg", world).wait(), total / SIZE)
        same(functional.all_gather_tensor(own, 0, world).wait(), inputs.flatten())
        same(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), total.chunk(SIZE)[RANK])

    def test_uneven_sizes(self) -> None:
        sent = [(RANK + peer) % 3 for peer in EVERYONE]
        results = []
        for group in (None, GLOO):
            results.append(torch.empty(sum(sent), 2))
            dist.all_to_all_single(results[-1], data(RANK, (sum(sent), 2)), sent, sent, group)
        same(*results)
        outs = [torch.empty(rows, 2) for rows in sent]
        dist.all_to_all(outs, list(data(RANK, (sum(sent), 2)).split(sent)))
        same(torch.cat(outs), results[1])

        blocks = [data(rank, (rank,)) for rank in EVERYONE]
        dist.all_gather(outs := [torch.empty(rank) for rank in EVERYONE], blocks[RANK])
        same(outs, blocks)
        dist.reduce_scatter(out := torch.empty(RANK), blocks)
        same(out, SIZE * blocks[RANK])

    def test_each_dtype_and_operator(self) -> None:
        whole, real = INTEGERS + UNSIGNED + [torch.bool], FLOATS + FP8
        for op, function, dtypes in [
            (ReduceOp.SUM, torch.add, whole + real + COMPLEX),
            (ReduceOp.PRODUCT, torch.mul, whole + real),
            (ReduceOp.MIN, torch.minimum, whole + real),
            (ReduceOp.MAX, torch.maximum, whole + real),
            (ReduceOp.BAND, torch.bitwise_and, whole),
            (ReduceOp.BOR, torch.bitwise_or, whole),
            (ReduceOp.BXOR, torch.bitwise_xor, whole),
        ]:
            for dtype in dtypes:
                wide = torch.complex128 if dtype.is_complex else torch.int64
                inputs = [data(rank, (24,), dtype).to(wide) for rank in EVERYONE]
                dist.all_reduce(out := data(RANK, (24,), dtype), op)
                same(
                    out.to(wide), functools.reduce(function, inputs).to(dtype).to(wide), (op, dtype)
                )

    def test_random_floats_against_gloo(self) -> None:
        values = torch.randn(100_000, generator=torch.Generator().manual_seed(RANK))
        dist.all_reduce(ours := values.clone())
        dist.all_reduce(theirs := values.clone(), group=GLOO)
        torch.testing.assert_close(ours, theirs)

    def test_averages_and_premultiplied_sums(self) -> None:
        premultiplied = dist._make_nccl_premul_sum
        for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128):
            inputs = everyones((SIZE, 4), dtype)
            weighted = sum(inputs[rank] * (rank + 0.5) for rank in EVERYONE)
            for op, wanted in [
                (ReduceOp.AVG, inputs.mean(0)),
                (premultiplied(RANK + 0.5), weighted),
                (premultiplied(torch.tensor([RANK + 0.5])), weighted),
            ]:
                dist.all_reduce(out := inputs[RANK].clone(), op)
                torch.testing.assert_close(out, wanted)
                dist.reduce(out := inputs[RANK].clone(), ROOT, op)
                torch.testing.assert_close(out, wanted if RANK == ROOT else inputs[RANK])
                dist.reduce_scatter(out := torch.empty(4, dtype=dtype), list(inputs[RANK]), op)
                torch.testing.assert_close(out, wanted[RANK])

    def test_each_refused_operator(self) -> None:
        bitwise = ["BAND", "BOR", "BXOR"]
        for dtype, names in [
            (torch.complex64, ["PRODUCT", "MIN", "MAX", *bitwise]),
            (torch.float32, bitwise),
            (torch.bool, ["AVG"]),
        ]:
            for name in names:
                calls = reductions(data(RANK, (SIZE, 2), dtype), getattr(ReduceOp, name))
                for call, make in calls.items():
                    stem = call.removesuffix("_tensor").removesuffix("_coalesced")
                    with self.assertRaisesRegex(ValueError, f"{stem}.* does not support .*{name}"):
                        make()
        dist.barrier()

    def test_wrong_shapes_are_refused(self) -> None:
        ones = torch.ones(6)
        for text, call in [
            ("needs", lambda: dist.all_gather_into_tensor(torch.ones(5), ones)),
            ("tensors, for", lambda: dist.all_gather([ones] * (SIZE + 1), ones)),
            ("needs 6", lambda: dist.gather(ones, [torch.ones(5)] * SIZE, RANK)),
            ("do not divide", lambda: dist.all_to_all_single(torch.ones(7), torch.ones(7))),
            ("split sizes", lambda: dist.all_to_all_single(ones, ones, [1] * SIZE, [1] * SIZE)),
            ("overlap", lambda: dist.all_reduce(torch.ones(1).expand(4))),
            ("overlap", lambda: dist.all_gather([ones[:1].expand(6)] * SIZE, ones, async_op=True)),
            ("fnuz", lambda: dist.all_reduce(ones.to(torch.float8_e4m3fnuz))),
        ]:
            with self.assertRaisesRegex(collrs.ArgumentError, text):
                call()

    def test_odd_tensors(self) -> None:
        dist.broadcast(out := data(RANK).to(torch.float8_e4m3fnuz), ROOT)
        same(out.float(), data(ROOT))
        dist.all_reduce(out := torch.tensor(1.5))
        same(out, torch.tensor(1.5 * SIZE))
        dist.all_reduce(out := torch.nn.Parameter(data(RANK, (3, 4)).T))
        same(out.data, everyones((3, 4)).sum(0).T)
        with torch.inference_mode():
            future = dist.all_reduce(out := strided(data(RANK)), async_op=True).get_future()
        future.wait()
        same(out, everyones().sum(0))

    def test_sparse_tensors_against_gloo(self) -> None:
        for dimensions in (1, 2):
            dense = data(RANK, (6, 3)) * (torch.arange(6) < 2 * RANK)[:, None]
            dist.all_reduce(ours := dense.to_sparse(dimensions))
            dist.all_reduce(theirs := dense.to_sparse(dimensions), group=GLOO)
            same(ours.to_dense(), theirs.to_dense())

    def test_objects(self) -> None:
        dist.all_gather_object(out := [None] * SIZE, {"rank": RANK})
        self.assertEqual(out, [{"rank": rank} for rank in EVERYONE])
        dist.broadcast_object_list(out := ["x" * RANK, RANK], ROOT)
        self.assertEqual(out, ["x" * ROOT, ROOT])
        dist.gather_object("y" * RANK, out := [None] * SIZE if RANK == 0 else None)
        self.assertEqual(out, ["y" * rank for rank in EVERYONE] if RANK == 0 else None)
        dist.scatter_object_list(out := [None], ["z" * rank for rank in EVERYONE], ROOT)
        self.assertEqual(out, ["z" * RANK])
        if RANK == 0:
            dist.send_object_list([1, "two"], 1)
        elif RANK == 1:
            dist.recv_object_list(out := [None, None], 0)
            self.assertEqual(out, [1, "two"])

    def test_futures(self) -> None:
        works = [dist.all_reduce(data(RANK) * index, async_op=True) for index in range(20)]
        doubled = [work.get_future().then(lambda done: 2 * done.value()[0]) for work in works]
        same(torch.futures.wait_all(doubled), [2 * everyones().sum(0) * n for n in range(20)])
        self.assertTrue(all(work.is_completed() for work in works))
        same(works[1].result(), [everyones().sum(0)])

    def test_tensors_in_the_librarys_memory(self) -> None:
        before, values = shared_mib(), collrs.torch.zeros((4096, 4096), torch.bfloat16)
        same(values[-1], torch.zeros(4096, dtype=torch.bfloat16))
        row = values.copy_(data(RANK, (4096,)))[1]
        del values
        dist.all_reduce(row)
        same(row, everyones((4096,), torch.bfloat16).sum(0))
        self.assertEqual(round((shared_mib() - before) / 32), 1)
        del row
        self.assertEqual(round((shared_mib() - before) / 32), 0)
        self.assertEqual(collrs.torch.zeros((0, 2)).shape, (0, 2))

    def test_the_python_api_takes_tensors(self) -> None:
        comm = collrs.torch.communicator()
        comm.all_reduce(out := strided(data(RANK, (24,), torch.bfloat16)))
        same(out, everyones((24,), torch.bfloat16).sum(0))
        comm.all_reduce(data(RANK, (4,), torch.complex64).conj(), out := torch.ones(4) * 1j)
        same(out, everyones((4,), torch.complex64).sum(0).conj())
        comm.all_reduce(data(RANK, (4,), torch.complex64), out.conj())
        same(out, everyones((4,), torch.complex64).sum(0).conj())
        with self.assertRaisesRegex(collrs.ArgumentError, "does not use collrs"):
            collrs.torch.communicator(GLOO)


class Messages(Quiet):
    def test_tags_and_any_source(self) -> None:
        if RANK:
            works = [dist.isend(data(RANK, (50_000,)) + tag, 0, tag=tag) for tag in (1, 2)]
            self.assertTrue(all(work.wait() for work in works))
        for peer in EVERYONE[1:] if RANK == 0 else ():
            source = dist.recv(out := torch.empty(50_000), tag=2)
            same(out, data(source, (50_000,)) + 2)
            dist.irecv(out := strided(out), peer, tag=1).wait()
            same(out, data(peer, (50_000,)) + 1)

    def test_a_batch_in_a_ring(self) -> None:
        out = torch.empty(300_000, dtype=torch.complex64)
        send = dist.P2POp(dist.isend, data(RANK, out.shape, out.dtype), RIGHT)
        sending, receiving = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, out, LEFT)])
        sending.wait(), receiving.wait()
        same(out, data(LEFT, out.shape, out.dtype))

    def test_coalesced_messages_reach_this_rank_too(self) -> None:
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.isend(data(RANK), RANK), dist.irecv(out := torch.empty(24), RANK)
        same(out, data(RANK))

    def test_synchronous_calls_start_no_thread(self) -> None:
        def threads() -> set[str]:
            return set(os.listdir("/proc/self/task"))

        group, before, values = dist.new_group(), threads(), torch.ones(SIZE)
        dist.all_reduce(values, group=group)
        dist.all_to_all(list(values.clone()), list(values), group)
        dist.barrier(group)
        if RANK < 2:
            dist.recv(values, 0, group) if RANK else dist.send(values, 1, group)
        self.assertEqual(threads() - before, set())
        dist.destroy_process_group(group)


class Groups(Quiet):
    def test_subgroups(self) -> None:
        members = [0, ROOT]
        group = dist.new_group(members)
        if RANK in members:
            dist.all_reduce(out := data(RANK), group=group)
            same(out, data(0) + data(ROOT))
            dist.broadcast(out := data(RANK), ROOT, group)
            same(out, data(ROOT))
            self.assertEqual(dist.get_backend(group), "collrs")
        alone, _ = dist.new_subgroups(1)
        dist.all_reduce(out := data(RANK), group=alone)
        same(out, data(RANK))

    @unittest.skipUnless(IS_CURRENT, "older versions cannot mix a Python backend with another")
    def test_beside_another_backend(self) -> None:
        # With no GPU, torch refuses to make NCCL's half.
        other = "nccl" if torch.cuda.is_available() else "gloo"
        group = dist.new_group(backend=f"cpu:collrs,cuda:{other}")
        dist.all_reduce(out := data(RANK), group=group)
        same(out, everyones().sum(0))
        self.assertEqual(collrs.torch.communicator(group).stats()["allreduce-calls"]["count"], 1)

    @unittest.skipUnless(IS_BACKEND, "torch does not wrap a whole process group")
    def test_under_torchs_own_checks(self) -> None:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        self.addCleanup(dist.set_debug_level, dist.DebugLevel.OFF)
        group = dist.new_group()
        if RANK < 2:
            dist.recv(torch.ones(1), 0, group) if RANK else dist.send(torch.ones(1), 1, group)
        dist.all_reduce(out := data(RANK), group=group, async_op=True).wait()
        dist.all_reduce(out, ReduceOp.MAX, group)
        same(out, everyones().sum(0))
        self.assertEqual(collrs.torch.communicator(group).stats()["allreduce-calls"]["count"], 2)
        with self.assertRaisesRegex(RuntimeError, "mismatch between collectives"):
            dist.all_reduce(torch.ones((2, 3) if RANK else (3, 2)), group=group)

    def test_mismatched_shapes_name_the_rank(self) -> None:
        values = torch.ones(8 if RANK == ROOT else 4)
        with self.assertRaisesRegex(collrs.MismatchError, f"rank {ROOT} .*passed"):
            dist.all_reduce(values, group=dist.new_group())
        work = dist.all_reduce(values, group=dist.new_group(), async_op=True)
        for wait in (work.get_future().wait, work.wait):
            with self.assertRaisesRegex(RuntimeError, f"rank {ROOT} .*passed"):
                wait()

    def test_timeouts(self) -> None:
        brief = timedelta(seconds=0.3)
        dist.barrier()
        groups = [dist.new_group(timeout=timedelta(seconds=2)), dist.new_group(), dist.new_group()]
        calls = [
            lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
            lambda: dist.barrier(groups[1], async_op=True).wait(brief),
            lambda: dist.monitored_barrier(groups[2], brief),
            lambda: dist.new_group(timeout=brief),
        ]
        for call in calls[: 4 if IS_CURRENT else 2] if RANK == 0 else ():
            with self.assertRaisesRegex(collrs.Timeout, "rank 1") as caught:
                call()
            self.assertEqual(caught.exception.absent_ranks, tuple(EVERYONE[1:]))
        dist.barrier()
        groups[1].abort()
        if IS_CURRENT:
            dist.monitored_barrier()
            # Torch names a group by counting the calls, which must match.
            dist.distributed_c10d._world.group_count += RANK != 0

    def test_abort(self) -> None:
        group = dist.new_group()
        if RANK == 0:
            abort = functools.partial(dist.distributed_c10d._abort_process_group, group)
            aborter = once_blocked(abort, "_core." if not IS_BACKEND else "group.allreduce")
            # `dist.all_reduce` would raise its own error if the group were gone when it logs ours.
            options = dist.AllreduceOptions()
            options.asyncOp = False
            with self.assertRaisesRegex(collrs.UsageError, "rank 0 .*aborted"):
                group.allreduce([torch.ones(1)], options)
            aborter.join()
        dist.barrier()
        if RANK:
            with self.assertRaisesRegex(collrs.RemoteError, "rank 0"):
                dist.all_reduce(torch.ones(1), group=group)
