"""Late, wrong, interrupted and dead ranks. There are three."""

import contextlib
import os
import pickle
import signal
import threading
import time
import unittest
from collections.abc import Callable, Iterator

import collrs
import numpy as np
from blocked import once_blocked

world = collrs.world()
RANK = world.rank


class Faults(unittest.TestCase):
    def setUp(self) -> None:
        self.comm = self.enterContext(world.split(0))
        self.addCleanup(world.barrier)

    @contextlib.contextmanager
    def raises(self, kind: type, text: str, **fields: object) -> Iterator[None]:
        with self.assertRaisesRegex(kind, text) as caught:
            yield
        copy = pickle.loads(pickle.dumps(caught.exception))
        self.assertEqual((type(copy), str(copy)), (kind, str(caught.exception)))
        self.assertEqual({name: getattr(copy, name) for name in fields}, fields)


class Mistakes(Faults):
    def test_sizes_that_differ(self) -> None:
        with self.assertRaisesRegex(collrs.MismatchError, "rank 2") as caught:
            self.comm.all_reduce(np.ones(8 if RANK == 2 else 4))
        self.assertIn(2, caught.exception.failed_ranks)

    def test_a_barrier_that_meets_a_broadcast(self) -> None:
        for odd_one in (0, 1):
            collrs.set_world(world.split(0))
            with self.raises(collrs.MismatchError, "barrier", fault=collrs.Fault.MISMATCH):
                collrs.barrier() if RANK == odd_one else collrs.broadcast_from_rank_zero("hello")

    def test_a_timeout_names_the_absent(self) -> None:
        self.comm.set_timeout(0.3)
        if RANK == 1:
            with self.raises(collrs.Timeout, "rank 0", absent_ranks=(0, 2), failed_ranks=()):
                self.comm.barrier()

    def test_an_init_names_the_absent(self) -> None:
        invitation = world.broadcast_object(collrs.unique_id() if RANK == 0 else None)
        os.environ["COLLRS_INIT_TIMEOUT"] = "0.3"
        self.addCleanup(os.environ.pop, "COLLRS_INIT_TIMEOUT")
        if RANK == 0:
            with self.raises(collrs.Timeout, "COLLRS_INIT_TIMEOUT", absent_ranks=(1, 2)):
                collrs.Communicator.from_id(invitation, 0, 3)

    def test_an_object_that_cannot_be_pickled(self) -> None:
        value = threading.Lock() if RANK == 1 else "fine"
        with self.raises(collrs.ObjectError, "rank 1 cannot pickle.*lock", failed_ranks=(1,)):
            self.comm.all_gather_object(value)
        self.assertEqual(self.comm.broadcast_object(value), "fine")

    def test_objects_pass_the_length_limit_and_leave_it(self) -> None:
        self.comm.set_length_limit(100)
        self.assertEqual(self.comm.broadcast_object("x" * 1000 * (1 - RANK)), "x" * 1000)
        with self.raises(collrs.ArgumentError, "limit", fault=None):
            self.comm.broadcast_bytes(bytes(101))

    def test_an_abort_from_another_thread(self) -> None:
        if RANK == 0:
            once_blocked(self.comm.abort)
            with self.raises(collrs.UsageError, "aborted", fault=collrs.Fault.ABORTED):
                self.comm.barrier()

    def test_a_forked_child_cannot_use_or_harm_it(self) -> None:
        request = self.comm.start.barrier()
        if (child := os.fork()) == 0:
            try:
                self.comm.barrier()
            except collrs.UsageError as error:
                self.comm.close()
                os._exit(0 if "fork" in str(error) else 1)
            os._exit(1)
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        request.wait()
        self.comm.barrier()


class Signals(Faults):
    def signal_soon(self, handler: Callable[..., object] = signal.default_int_handler) -> None:
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
        once_blocked(lambda: os.kill(os.getpid(), signal.SIGINT))

    def interrupt(self, call: Callable[[], object]) -> None:
        """Rank 0 is interrupted in `call`, which the others never make."""
        if RANK == 0:
            self.signal_soon()
            began = time.monotonic()
            with self.assertRaises(KeyboardInterrupt):
                call()
            self.assertLess(time.monotonic() - began, 3)
        world.barrier()

    def test_a_collective_fails_everywhere_and_can_be_recovered(self) -> None:
        self.interrupt(lambda: self.comm.all_reduce(np.ones(4)))
        # Rank 0 has sent its part, so until a rank hears of the failure, its call can succeed.
        deadline = time.monotonic() + 30
        while self.comm.diagnose().fault is None and time.monotonic() < deadline:
            time.sleep(0.001)
        kind = collrs.RemoteError if RANK else collrs.UsageError
        with self.raises(kind, "rank 0 .*was interrupted", failed_ranks=(0,)):
            self.comm.all_reduce(np.ones(4))
        recovery = self.comm.recover()
        self.assertEqual(recovery.comm.all_gather_object(RANK), [0, 1, 2])

    def test_a_receive(self) -> None:
        self.interrupt(lambda: self.comm.recv(bytearray(1)))

    def test_a_call_behind_a_request(self) -> None:
        self.interrupt(lambda: (self.comm.start.barrier(), self.comm.barrier()))

    def test_a_close_behind_a_request(self) -> None:
        self.interrupt(lambda: (self.comm.start.barrier(), self.comm.close()))
        self.assertEqual(self.comm.closed, RANK == 0)

    def test_an_init(self) -> None:
        self.interrupt(lambda: collrs.Communicator.from_id(collrs.unique_id(), 0, 2))

    def test_a_split(self) -> None:
        self.interrupt(lambda: self.comm.split(0))

    def test_a_shrink(self) -> None:
        self.interrupt(lambda: self.comm.shrink([2]))

    def test_a_wait_leaves_its_request_running(self) -> None:
        request = self.comm.start.barrier() if RANK == 0 else None
        self.interrupt(lambda: request.wait())
        (request or self.comm.start.barrier()).wait()

    def test_a_handler_that_returns_lets_the_call_go_on(self) -> None:
        if RANK == 0:
            self.signal_soon(lambda *_: world.barrier())
        else:
            world.barrier()
        self.assertEqual(self.comm.all_gather_object(RANK), [0, 1, 2])

    def test_a_handler_may_abort(self) -> None:
        if RANK == 0:
            self.signal_soon(lambda *_: self.comm.abort())
            with self.raises(collrs.UsageError, "interrupted"):
                self.comm.barrier()
            self.assertTrue(self.comm.closed)

    def test_a_handler_cannot_communicate_on_the_same_communicator(self) -> None:
        if RANK == 0:
            self.signal_soon(lambda *_: self.comm.barrier())
            with self.raises(collrs.UsageError, "signal handler"):
                self.comm.barrier()


class Death(unittest.TestCase):
    def test_survivors_hear_and_go_on(self) -> None:
        # The launcher would end a job that lost one of its own processes.
        invitation = world.broadcast_object(collrs.unique_id() if RANK == 0 else None)
        if RANK == 1:
            if (child := os.fork()) == 0:
                with contextlib.suppress(collrs.Error):
                    comm = collrs.Communicator.from_id(invitation, 1, 3)
                    comm.recv(bytearray(1), 0), comm.recv(bytearray(1), 2)
                os.kill(os.getpid(), signal.SIGKILL)
            self.assertEqual(os.waitpid(child, 0)[1], signal.SIGKILL)
            return
        comm = collrs.Communicator.from_id(invitation, RANK, 3)
        comm.send(b"x", 1)
        request = comm.start.all_reduce(np.ones(4))
        for call in (request.wait, comm.barrier, comm.check):
            with self.assertRaisesRegex(collrs.RemoteError, "rank 1") as caught:
                call()
            copy = pickle.loads(pickle.dumps(caught.exception))
            self.assertEqual((copy.fault, copy.failed_ranks), (collrs.Fault.DIED, (1,)))
        self.assertEqual(comm.diagnose().failed_ranks, (1,))
        self.assertEqual(comm.shrink([1], revoke=True).all_gather_object(RANK), [0, 2])
        survivors, members, completed = comm.recover()
        self.assertEqual((members, completed), ((0, 2), 0))
        self.assertEqual(survivors.all_gather_object(RANK), [0, 2])
