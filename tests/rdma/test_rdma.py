"""Runs the Rust and C tests over libfabric: on its tcp provider, on the strict one, and on verbs."""

import functools
import json
import shlex
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "harness"))

from commands import PROFILE, ROOT, run

FABRIC = ROOT / "build/fabric"
(DEBIAN,) = (FABRIC / "debian/usr/lib").glob("*-linux-gnu")
COLLRS = ROOT / "target" / PROFILE / "collrs"
C_TESTS = ROOT / "build" / PROFILE / "c_tests/plain/run"

CONFORMANCE = "--ignored rdma:: --skip the_headers --test-threads 8"
# A process takes a third of a second to start libfabric 1.17, so only version 2 runs the longer lists.
FAULTS = """--include-ignored --test-threads 4 a_rank_is_killed_in_a_transfer waiting_is_cheap
    survivors_of_a_kill stopped_and_killed_peers handlers_and_environment a_message_differs"""
MORE_FAULTS = """rdma:: death:: a_forked_child a_stopped_rank_is_named a_timeout_turns
    counts_differ a_write_to_a_dead_peer a_late_rank_is_named_by --skip locked_memory"""
STRICT_FAULTS = "every_rank_exits locked_memory another_transport_or_provider"
C_CASES = "p2p_large p2p_everyone sharing_between_threads fault_abort_from"
MORE_C_CASES = "matrix_sizes_threads p2p sharing_aborts sharing_unreceived recovery_grow"


@functools.cache
def test_binaries() -> dict[str, str]:
    """Cargo's, by the names of their targets."""
    command = "cargo test --no-run --message-format=json --lib --test faults --test matrix"
    lines = run(*command.split(), seconds=1800).splitlines()
    built = [json.loads(line) for line in lines if line.startswith("{")]
    tests = [it for it in built if it.get("executable") and it["profile"]["test"]]
    return {it["target"]["name"]: it["executable"] for it in tests}


def test_command(target: str, words: str) -> list[str]:
    return [test_binaries()[target], *words.split()]


class Provider(unittest.TestCase):
    def check(self, commands: list[list[str]], **variables: object) -> None:
        for command in commands:
            with self.subTest(Path(command[0]).name):
                output = self.alone(*command, **variables)
                self.assertRegex(output, r"\b[1-9]\d* passed")

    def alone(self, *command: str | Path, **variables: object) -> str:
        """Runs a command on a network that has only loopback."""
        wrapper = ROOT / "benches/hosts/with-hosts"
        return run(wrapper, "0", *command, seconds=600, COLLRS_TRANSPORT="rdma", **variables)

    def on_tcp(self, library: Path, matrix: str, faults: str, cases: str) -> None:
        commands = [
            test_command("collrs", CONFORMANCE),
            test_command("matrix", f"--ignored {matrix}"),
            test_command("faults", f"{FAULTS} {faults}"),
            # It allows a death 0.3 s to show, so it runs alone.
            test_command("faults", "abort_needs_no_peer"),
            [str(C_TESTS), *C_CASES.split(), *cases.split()],
        ]
        variables = {"FI_PROVIDER": "tcp", "LD_LIBRARY_PATH": library}
        self.check(commands, **variables)
        self.assertIn("RDMA through libfabric works", self.alone(COLLRS, "doctor", **variables))

    def on_strict(self, model: str) -> None:
        commands = [
            test_command("collrs", CONFORMANCE),
            test_command("matrix", "--ignored default_choice_over_rdma"),
            test_command("faults", f"{FAULTS} {STRICT_FAULTS}"),
        ]
        variables = {"FI_PROVIDER": "strict", "FI_PROVIDER_PATH": FABRIC, "STRICT_AS": model}
        variables["LD_LIBRARY_PATH"] = DEBIAN
        self.check(commands, **variables)
        bench = shlex.split("bench -n 3 --mapped -o allreduce,sendrecv -b 4M -e 4M")
        log = self.alone(COLLRS, *bench, COLLRS_DEBUG="info", **variables)
        self.assertEqual([log.count(f"strict on card{card}") for card in range(3)], [0, 2, 1])

    def test_declarations(self) -> None:
        command = test_command("collrs", "--ignored the_headers")
        self.check([command], CPATH=FABRIC / "debian/usr/include")

    def test_tcp_of_1_17(self) -> None:
        self.on_tcp(DEBIAN, "default_choice_over_rdma", "hosts_meet_on", "")

    def test_tcp_of_2(self) -> None:
        self.on_tcp(FABRIC / "conda/lib", "over_rdma", MORE_FAULTS, MORE_C_CASES)

    def test_cuda_buffers(self) -> None:
        runner = str(ROOT / "build" / PROFILE / "cuda/run")
        path = f"{ROOT / 'build/cuda/fake'}:{FABRIC / 'conda/lib'}"
        variables = {"TEST_DRIVER": "fake", "FI_HMEM": "system", "LD_LIBRARY_PATH": path}
        self.check([[runner, "tcp_"]], FI_PROVIDER="tcp", **variables)

    def test_rules_of_efa(self) -> None:
        self.on_strict("efa")

    def test_rules_of_cxi(self) -> None:
        self.on_strict("cxi")

    def test_verbs(self) -> None:
        faults = "--ignored small_matrix survivors_of locked_memory pin_no_more --test-threads 1"
        commands = [
            test_command("collrs", "--ignored conformance::rdma mapped_buffer jobs_token"),
            test_command("faults", faults),
            [str(COLLRS), "doctor", "--timeout", "120"],
        ]
        script = ["export COLLRS_TRANSPORT=rdma FI_PROVIDER=verbs", *map(shlex.join, commands)]
        guest = [ROOT / "tests/rdma/with-guest", FABRIC / "guest", "\n".join(script)]
        output = run(*guest, seconds=900, LD_LIBRARY_PATH=DEBIAN)
        self.assertNotIn(" 0 passed", output)
        self.assertIn("RDMA cards: rxe0", output)
