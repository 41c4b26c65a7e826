"""Timeouts, and the ends of groups and of ranks, with Gloo as the reference."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import collrs
import torch
import torch.distributed as dist
from torch_forks import BRIEF, CPU, LARGE, Case, column, full, on_ranks, same, until


class Timeouts(Case):
    @on_ranks(gloo=True)
    def test_each_call_has_its_own(self, rank: int) -> None:
        calls = {
            "allreduce": (dist.AllreduceOptions, [full(1)]),
            "broadcast": (dist.BroadcastOptions, [full(1)]),
            "reduce": (dist.ReduceOptions, [full(1)]),
            "barrier": (dist.BarrierOptions,),
        }
        if not self.is_gloo:
            gather = torch._C._distributed_c10d.AllgatherOptions
            calls["allgather"] = gather, [[full(0), full(0)]], [full(1)]
        groups = {name: dist.new_group() for name in calls}
        if rank:
            return self.await_signal("late")
        works = []
        for name, (kind, *arguments) in calls.items():
            options = kind()
            options.timeout = BRIEF
            if name == "broadcast":
                options.rootRank = 1
            works.append(getattr(groups[name], name)(*arguments, options))
        until(lambda: all(work.is_completed() for work in works))
        for work in works:
            self.assertRaises(RuntimeError if self.is_gloo else collrs.Timeout, work.wait)
        self.signal("late")

    @on_ranks(gloo=True)
    def test_a_calls_own_replaces_the_groups_for_that_call_alone(self, rank: int) -> None:
        group, options = dist.new_group(), dist.AllreduceOptions()
        group._get_backend(CPU).set_timeout(BRIEF)
        options.timeout = timedelta(seconds=60)
        time.sleep(1.2 * rank)
        group.allreduce([full(1)], options).wait()
        if rank:
            return self.await_signal("late")
        self.assertRaises(RuntimeError, dist.all_reduce, full(1), group=group)
        self.signal("late")

    @on_ranks()
    def test_a_receive_has_one_only_while_it_is_waited_for(self, rank: int) -> None:
        groups, flags = [dist.new_group() for _ in range(3)], [full(0), full(0)]
        for group in groups:
            group._get_backend(CPU).set_timeout(BRIEF)
        if rank:
            self.await_signal("late")
            for tag in (0, 1):
                dist.isend(full(1), 0, groups[0], tag).wait(timedelta(seconds=30))
            return
        early = [
            dist.irecv(flags[tag], source, groups[0], tag) for tag, source in enumerate([1, None])
        ]
        self.assertRaises(collrs.Timeout, dist.irecv(full(0), 1, groups[1]).wait)
        self.assertRaises(collrs.Timeout, dist.recv, full(0), 1, groups[2])
        self.signal("late")
        for work in early:
            work.wait(timedelta(seconds=30))
        same(flags, [full(1), full(1)])

    @on_ranks(gloo=True)
    def test_a_recv_that_timed_out_takes_no_message(self, rank: int) -> None:
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank:
            self.await_signal("late")
            with contextlib.suppress(RuntimeError):
                dist.send(full(1), 0, group), dist.send(full(2), 0, group)
            return self.signal("sent")
        listener = dist.irecv(full(0), 1, group, tag=9)
        self.assertRaises(RuntimeError, dist.recv, first := full(0), 1, group)
        self.signal("late")
        self.await_signal("sent")
        self.assertRaises(RuntimeError, dist.recv, full(0), 1, group)
        same(first, 0)
        del listener

    @on_ranks()
    def test_a_collective_has_one_beside_a_receive(self, rank: int) -> None:
        if rank:
            return self.await_signal("late")
        dist.irecv(full(0), 1)
        dist.group.WORLD._get_backend(CPU).set_timeout(BRIEF)
        self.assertRaises(collrs.Timeout, dist.all_reduce, full(1))
        self.signal("late")

    @on_ranks(3)
    def test_making_a_group_when_a_rank_stops_at_each_step(self, rank: int) -> None:
        def stop(*arguments: object) -> None:
            self.await_signal(f"failed-{step}-0"), self.await_signal(f"failed-{step}-2")
            raise InterruptedError

        store = sys.modules["collrs.torch._store"]
        for step, owner in (("follow", store._Rendezvous), ("_adopt", store._core)):
            name = step if step == "follow" else "init_rank"
            original = getattr(owner, name)
            if rank == 1:
                setattr(owner, name, stop)
            kind = InterruptedError if rank == 1 else dist.DistError
            with self.assertRaises(kind) as caught:
                dist.new_group(timeout=timedelta(seconds=2))
            if rank != 1 and step == "follow":
                self.assertIsInstance(caught.exception, dist.DistStoreError)
                self.assertEqual(caught.exception.absent_ranks, (1,))
            setattr(owner, name, original)
            self.signal(f"failed-{step}-{rank}")
            dist.barrier()


class Endings(Case):
    @on_ranks(3, gloo=True)
    def test_destroying_with_receives_pending_fails_no_one(self, rank: int) -> None:
        listeners = [dist.irecv(full(0), source, tag=9) for source in ((rank + 1) % 3, None)]
        dist.barrier()
        if rank == 2:
            dist.destroy_process_group()
            return self.signal("destroyed")
        self.await_signal("destroyed")
        time.sleep(0.6)
        dist.recv(full(0, LARGE), 0) if rank else dist.send(full(1, LARGE), 1)
        dist.destroy_process_group()
        del listeners

    @on_ranks(3, gloo=True)
    def test_the_others_go_on_after_a_worker_has_gone(self, rank: int) -> None:
        listener = dist.irecv(full(0), 2, tag=9) if rank == 0 else None
        dist.barrier()
        if rank == 2:
            os._exit(0)
        self.await_exit(2)
        if listener:
            self.assertRaises(RuntimeError, listener.wait)
            self.assertRaises(RuntimeError, dist.send, full(0, LARGE), 2)
        time.sleep(rank)
        dist.send(full(1), 0) if rank else dist.recv(full(0), 1)

    @on_ranks(3)
    def test_sends_that_no_one_takes_hold_up_nothing(self, rank: int) -> None:
        for store in ("again", "last"):
            dist.isend(full(1, LARGE), (rank + 1) % 3)
            dist.barrier()
            began = time.monotonic()
            dist.destroy_process_group()
            self.assertLess(time.monotonic() - began, 4)
            self.start(1800, store)
        dist.isend(full(1, LARGE), (rank + 1) % 3)
        dist.barrier()

    @on_ranks()
    def test_a_rank_that_ends_with_a_send_pending_fails_a_collective(self, rank: int) -> None:
        if rank == 0:
            dist.isend(full(1, LARGE), 1)
        else:
            self.assertRaisesRegex(dist.DistNetworkError, "rank 0 .* is leaving", dist.barrier)

    @on_ranks(starts=False)
    def test_a_worker_that_exits_with_an_error_holds_up_no_one(self, rank: int) -> None:
        def crash() -> None:
            self.start(1800)
            dist.isend(full(1, LARGE), 1)
            # This is how the workers of `torch.multiprocessing.spawn` end after an exception.
            sys.exit(1)

        if rank:
            self.start(1800)
            return self.assertRaises(dist.DistNetworkError, dist.barrier)
        worker = multiprocessing.get_context("fork").Process(target=crash, daemon=True)
        worker.start()
        worker.join(40)
        worker.kill()
        self.assertEqual(worker.exitcode, 1)

    @on_ranks(3)
    def test_ending_while_another_thread_is_in_a_call(self, rank: int) -> None:
        def attempt(call: object, *arguments: object) -> None:
            with contextlib.suppress(RuntimeError):
                call(*arguments)

        def start(*call: object) -> threading.Thread:
            thread = threading.Thread(target=attempt, args=call, daemon=True)
            thread.start()
            time.sleep(0.3)
            return thread

        group = dist.new_group(timeout=timedelta(seconds=1800))
        dist.group.WORLD._get_backend(CPU).set_timeout(timedelta(seconds=1800))
        if rank == 0:
            threads = (
                start(dist.recv, full(0), 1, group),
                start(dist.send, full(5, LARGE), 2, group),
            )
            self.signal("destroying")
            dist.destroy_process_group(group)
            for thread in threads:
                thread.join()
            start(dist.recv, full(0), 1)
            return
        if rank == 2:
            self.await_signal("destroying")
            time.sleep(0.3)
            dist.recv(out := full(0, LARGE), 0, group)
            same(out, 5)
        self.await_exit(0)
        for each in (group, None):
            (dist.send if rank == 1 else dist.recv)(full(1, LARGE), 3 - rank, each)

    @on_ranks()
    def test_the_greatest_tag_is_like_any_other(self, rank: int) -> None:
        if rank:
            work = dist.irecv(full(0), 0, tag=2**31 - 1)
            self.signal("posted")
            time.sleep(0.5)
            self.assertFalse(work.is_completed())
            dist.recv(full(0, LARGE), 0, tag=2**31 - 2)
            return self.assertRaises(dist.DistNetworkError, work.wait)
        self.await_signal("posted")
        dist.isend(full(1, LARGE), 1, tag=2**31 - 2)

    @on_ranks(4)
    def test_what_was_started_is_delivered(self, rank: int) -> None:
        """The senders return, destroy the group and end at once, and exit from another thread."""

        def start() -> None:
            dist.isend(full(rank), 0), dist.isend(column(rank, LARGE), 0)
            dist.all_reduce(full(rank), async_op=True)
            self.signal(f"sent-{rank}")

        if rank == 3:
            return threading.Timer(0.2, start).start()
        if rank:
            start()
            if rank == 2:
                dist.destroy_process_group()
                os._exit(0)
            return
        for peer in (1, 2, 3):
            self.await_signal(f"sent-{peer}")
        time.sleep(0.5)
        for peer in (2, 1, 3):
            for length in (4, LARGE):
                dist.recv(out := full(0, length), peer)
                same(out, peer)
        dist.all_reduce(out := full(0))
        same(out, 6)

    @on_ranks(1, starts=False)
    def test_a_script_that_ends_delivers_its_send(self, rank: int) -> None:
        """Its exit handler runs after ours, and can still use the group."""
        script = f"""if True:
            import atexit, threading, time, torch, torch.distributed as dist
            atexit.register(dist.barrier)
            import collrs.torch
            dist.init_process_group("collrs", "file://{self.folder}/store", rank=1, world_size=2)
            threading.Thread(target=dist.recv, args=(torch.ones(1), 0), daemon=True).start()
            time.sleep(0.2)
            dist.irecv(torch.ones(1), 0)
            dist.isend(torch.ones({LARGE}), 0)
        """
        with subprocess.Popen([sys.executable, "-c", script]) as sender:
            self.start(world_size=2)
            time.sleep(1)
            dist.recv(out := full(0, LARGE), 1)
            dist.barrier()
        same(out, 1)
        self.assertEqual(sender.returncode, 0)

    @on_ranks(3, starts=False)
    def test_two_processes_in_one_place_fail_the_job(self, rank: int) -> None:
        store = dist.FileStore(f"{self.folder}/store", -1)
        with self.assertRaisesRegex(dist.DistError, "the place of rank 1 .* is taken"):
            dist.init_process_group("collrs", store=store, rank=min(rank, 1), world_size=3)

    @on_ranks(1, starts=False)
    def test_an_id_that_is_not_from_rank_0_is_refused(self, rank: int) -> None:
        store = dist.HashStore()
        entries = dist.PrefixStore("collrs", store)
        entries.set("hello/0", "0" * 88)

        def forge() -> None:
            token = entries.get("hello/1").decode()
            entries.set(f"{token}/call", "1" * 88)
            entries.set(f"{token}/id", collrs.unique_id())

        threading.Thread(target=forge).start()
        join = importlib.import_module("collrs.torch._store").join
        with self.assertRaisesRegex(collrs.UsageError, "the place of rank 0 .* is taken"):
            join(store, 1, 2, timedelta(seconds=20), "forged")

    @on_ranks(4, starts=False)
    def test_a_late_rank_finds_its_place_taken(self, rank: int) -> None:
        place = {"store": dist.FileStore(f"{self.folder}/store", -1), "rank": rank % 2}
        if rank < 2:
            dist.init_process_group("collrs", world_size=2, **place)
            self.signal("formed")
            self.await_signal("refused-2"), self.await_signal("refused-3")
            dist.barrier()
            return
        self.await_signal("formed" if rank == 2 else "refused-2")
        with self.assertRaisesRegex(dist.DistError, f"the place of rank {rank % 2} .* is taken"):
            dist.init_process_group("collrs", world_size=2, **place)
        self.signal(f"refused-{rank}")

    @on_ranks(3, starts=False)
    def test_a_store_that_crashed_jobs_have_used(self, rank: int) -> None:
        """As under torchrun. Each earlier job lacked a rank, and the others were killed."""
        store = dist.FileStore(f"{self.folder}/kept", -1)
        place = {"store": store, "rank": rank, "world_size": 3}
        for absent in range(3):
            if rank != absent:
                if (child := os.fork()) == 0:
                    signal.setitimer(signal.ITIMER_REAL, 0.4)
                    dist.init_process_group("collrs", **place)
                    os._exit(0)
                self.assertEqual(os.waitpid(child, 0)[1], signal.SIGALRM)
            self.signal(f"killed-{absent}-{rank}")
            for other in range(3):
                self.await_signal(f"killed-{absent}-{other}")
        for late in range(3):
            time.sleep(0.2 * (rank == late))
            dist.init_process_group("collrs", **place)
            dist.all_reduce(values := full(1))
            same(values, 3)
            dist.destroy_process_group()

    @on_ranks()
    def test_groups_leave_no_threads_or_descriptors(self, rank: int) -> None:
        def footprint() -> list[int]:
            return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

        def cycle() -> None:
            group = dist.new_group()
            dist.irecv(full(0), 1 - rank, group)
            dist.all_reduce(full(1), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)

        before = footprint()
        for _ in range(30):
            cycle()
        until(lambda: all(now <= then + 1 for now, then in zip(footprint(), before, strict=True)))
        dist.barrier()

    @on_ranks()
    def test_ctrl_c_ends_a_wait(self, rank: int) -> None:
        if rank:
            return self.await_signal("interrupted")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for start in (lambda: dist.irecv(full(0), 1), lambda: dist.barrier(async_op=True)):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with self.assertRaises(KeyboardInterrupt):
                start().wait()
        dist.distributed_c10d._abort_process_group()
        self.signal("interrupted")
