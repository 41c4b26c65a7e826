"""What torch's profiler, flight recorder and compiler see."""

import json
import time

import torch
import torch._dynamo
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch_forks import Case, column, full, needs_current_torch, on_ranks, same, until


class Profiler(Case):
    def events(self, profile: torch.profiler.profile) -> list:
        events = [event for event in profile.events() if event.name.startswith(f"{self.backend}:")]
        return sorted(events, key=lambda event: event.time_range.start)

    @on_ranks(gloo=True)
    def test_each_call_has_an_asynchronous_event(self, rank: int) -> None:
        def pair() -> list[torch.Tensor]:
            return [full(0), full(0)]

        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(full(1, 3))
            dist.all_reduce(full(1, 5), async_op=True).wait()
            dist.all_reduce_coalesced([full(1, 2), full(1, 6)])
            dist.broadcast(full(1), 0)
            dist.reduce(full(1), 0)
            dist.all_gather(pair(), full(1))
            dist.gather(full(1), None if rank else pair(), 0)
            dist.scatter(full(1), None if rank else pair(), 0)
            dist.all_to_all_single(full(0), full(1))
            dist.barrier()
            for source in (0, None):
                dist.recv(full(0), source) if rank else dist.send(full(1), 1)
        events = self.events(profile)
        self.assertEqual(
            [(event.name.partition(":")[2], event.input_shapes) for event in events],
            [
                *(("all_reduce", shapes) for shapes in ([[3]], [[5]], [[2], [6]])),
                *((name, [[4]]) for name in ("broadcast", "reduce", "all_gather", "gather")),
                ("scatter", [] if rank else [[4], [4]]),
                ("all_to_all", [[4]]),
                ("barrier", []),
                *((name if rank else "send", [[4]]) for name in ("recv", "recvAnySource")),
            ],
        )
        self.assertTrue(all(event.is_async for event in events))

    @on_ranks(gloo=True)
    def test_an_event_lasts_until_its_call_has_ended(self, rank: int) -> None:
        if rank:
            self.await_signal("started")
            time.sleep(0.4)
            dist.all_reduce(full(1))
            return self.await_signal("ended")
        with torch.profiler.profile() as profile:
            work = dist.all_reduce(full(1), async_op=True)
            self.signal("started")
            until(work.is_completed)
            time.sleep(1)
            torch.ones(1).cos()
        self.signal("ended")
        (event,) = self.events(profile)
        (later,) = (event for event in profile.events() if event.name == "aten::cos")
        self.assertGreater(event.time_range.elapsed_us(), 0.3e6)
        self.assertLess(event.time_range.end, later.time_range.start)


@needs_current_torch
class FlightRecorder(Case):
    def states(self) -> list[tuple[str, str, bool]]:
        entries = json.loads(c10d._dump_fr_trace_json(backend=self.backend))["entries"]
        name = [entry["profiling_name"].partition(":")[2].split()[0] for entry in entries]
        return [(name, e["state"], e["retired"]) for name, e in zip(name, entries, strict=True)]

    @on_ranks(gloo=True)
    def test_entries_are_true(self, rank: int) -> None:
        dist.all_reduce(full(1))
        dist.broadcast(column(1), 0)
        dist.all_reduce(full(1), async_op=True).wait()
        dist.recv(full(0)) if rank else dist.send(full(1), 1)
        dist.send(full(1), 0) if rank else dist.irecv(full(0), 1).wait()
        until(lambda: [state[1:] for state in self.states()] == [("completed", True)] * 5)
        if rank:
            self.await_signal("seen")
            dist.barrier()
            return self.await_signal("failed")
        dist.barrier(async_op=True)
        time.sleep(0.1)
        self.assertEqual(self.states()[-1], ("barrier", "scheduled", False))
        self.signal("seen")
        until(lambda: self.states()[-1] == ("barrier", "completed", True))
        work = dist.all_reduce(full(1), async_op=True)
        self.signal("failed")
        self.assertRaises(RuntimeError, work.wait)
        self.assertEqual(self.states()[-1], ("all_reduce", "scheduled", False))
        self.assertEqual(work.get_future_result().wait(), c10d.WorkResult.COMM_ERROR.value)

    @on_ranks()
    def test_messages_that_no_one_waits_for_are_retired(self, rank: int) -> None:
        dist.isend(full(1), 1 - rank), dist.irecv(full(0), 1 - rank)
        until(lambda: [state[1:] for state in self.states()] == [("completed", True)] * 2)
        dist.barrier()


class Compiler(Case):
    @on_ranks(gloo=True)
    def test_it_compiles_only_the_programs_frames(self, rank: int) -> None:
        files = set()

        def note(start: object) -> object:
            def convert(self: object, frame: object, *arguments: object, **options: object):
                files.add(frame.f_code.co_filename)
                return start(self, frame, *arguments, **options)

            return convert

        converter = torch._dynamo.convert_frame.ConvertFrameAssert
        converter.__call__ = note(converter.__call__)

        @torch.compile(backend="eager")
        def step(values: torch.Tensor) -> torch.Tensor:
            values = values + 1
            dist.all_reduce(values, async_op=True).wait()
            blocks = [values * 0, values * 0]
            dist.all_gather(blocks, values, async_op=True).get_future().wait()
            dist.recv(values, 0) if rank else dist.send(values, 1)
            dist.barrier()
            return blocks[0] + blocks[1]

        same(step(full(rank)), 6)
        self.assertIn(__file__, files)
        self.assertEqual([name for name in files if "/collrs/" in name and name != __file__], [])
