"""The Python API, on real ranks."""

import sys
import unittest

from tests.harness.commands import ROOT
from tests.python.jobs import BIN, RANKS, check, launch, on_network


class Api(unittest.TestCase):
    def test_arrays(self) -> None:
        for ranks in (1, 2, 3):
            with self.subTest(ranks=ranks):
                check(ranks, "arrays")

    def test_a_mesh_over_tcp(self) -> None:
        check(4, "arrays", "Families", "Messages", COLLRS_TRANSPORT="tcp")

    def test_communicators_that_form_in_the_background(self) -> None:
        check(2, "arrays", "Families", COLLRS_COMM_BLOCKING=0)

    def test_device_arrays_on_the_test_driver(self) -> None:
        check(2, "devices", LD_LIBRARY_PATH=ROOT / "build/cuda/fake", FAKE_CUDA_SCHEDULE="late")

    def test_read_only_arrays(self) -> None:
        command = [BIN / "collrs", "run", "-n", "3", sys.executable, "-m", "unittest", "read_only"]
        output = on_network(0, *command, cwd=RANKS, HOME="/run/tmp", JAX_PLATFORMS="cpu")
        self.assertEqual(output.count("Ran 4 tests"), 3, output)

    def test_faults(self) -> None:
        check(3, "faults")

    def test_an_exit_with_requests_and_callbacks_in_flight(self) -> None:
        script = """if True:
            import collrs, time
            comm = collrs.world()
            late = comm.start.recv(bytearray(1 << 20), 1 - comm.rank)
            late.add_done_callback(lambda request: time.sleep(0.05))
            comm.barrier()
        """
        self.assertEqual(launch(2, "-c", script, seconds=30), "")

    def test_an_object_of_over_2_gib(self) -> None:
        script = """if True:
            import collrs
            size = 2**31 + 5
            blob = collrs.broadcast_from_rank_zero(bytes(size) if collrs.world().rank == 0 else 0)
            assert len(blob) == size and blob[-1] == 0
        """
        launch(2, "-c", script)
