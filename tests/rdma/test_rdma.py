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

CONFORMANCE = "--ignored rdma:: --skip the_headers"
FAULTS = """--include-ignored rdma:: abort_needs_no_peer death:: mismatch:: a_stopped_rank_is_named
    a_timeout_turns waiting_is_cheap a_forked_child signals_change_no_result a_write_to_a_dead_peer
    --skip locked_memory"""
FEW_FAULTS = """--include-ignored rdma:: abort_needs_no_peer killed_in_a_transfer waiting_is_cheap
    peers_complete_what every_rank_exits --skip hosts_meet"""
C_CASES = """matrix_sizes_threads matrix_large_one_thread p2p sharing split_by fault_mismatch
    fault_abort recovery_grow recovery_shrink_needs blobs varying"""


@functools.cache
def test_binaries() -> dict[str, str]:
    """Cargo's, by the names of their targets."""
    command = "cargo test --no-run --message-format=json --lib --test faults --test matrix"
    lines = run(*command.split(), seconds=1800).splitlines()
    built = [json.loads(line) for line in lines if line.startswith("{")]
    return {it["target"]["name"]: it["executable"] for it in built if it.get("executable")}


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

    def on_tcp(self, library: Path, matrix: str, faults: str) -> None:
        commands = [
            test_command("collrs", CONFORMANCE),
            test_command("matrix", f"--ignored {matrix}"),
            test_command("faults", f"{faults} --test-threads 4"),
            [str(C_TESTS), *C_CASES.split()],
        ]
        variables = {"FI_PROVIDER": "tcp", "LD_LIBRARY_PATH": library}
        self.check(commands, **variables)
        self.assertIn("RDMA through libfabric works", self.alone(COLLRS, "doctor", **variables))

    def on_strict(self, model: str) -> None:
        commands = [
            test_command("collrs", CONFORMANCE),
            test_command("matrix", "--ignored default_choice_over_rdma"),
            test_command("faults", f"{FEW_FAULTS} --test-threads 4"),
        ]
        variables = {"FI_PROVIDER": "strict", "FI_PROVIDER_PATH": FABRIC, "STRICT_AS": model}
        variables["LD_LIBRARY_PATH"] = FABRIC / "conda/lib"
        self.check(commands, **variables)
        bench = "bench -n 3 --mapped -o allreduce,sendrecv -b 4M -e 4M".split()
        log = self.alone(COLLRS, *bench, COLLRS_DEBUG="info", **variables)
        self.assertEqual([log.count(f"strict on card{card}") for card in range(3)], [0, 2, 1])

    def test_declarations(self) -> None:
        command = test_command("collrs", "--ignored the_headers")
        self.check([command], CPATH=FABRIC / "debian/usr/include")

    def test_tcp_of_1_17(self) -> None:
        self.on_tcp(DEBIAN, "default_choice_over_rdma", FAULTS)

    def test_tcp_of_2(self) -> None:
        self.on_tcp(FABRIC / "conda/lib", "over_rdma", FAULTS)

    def test_rules_of_efa(self) -> None:
        self.on_strict("efa")

    def test_rules_of_cxi(self) -> None:
        self.on_strict("cxi")

    def test_verbs(self) -> None:
        faults = "--ignored survivors_of_a_kill locked_memory pin_no_more"
        commands = [
            test_command("collrs", CONFORMANCE),
            test_command("faults", faults),
            [str(COLLRS), *"bench -n 3 -o all -t i32,f32 -b 12 -e 1M -f 256".split()],
            [str(COLLRS), "doctor", "--timeout", "120"],
        ]
        script = ["export COLLRS_TRANSPORT=rdma FI_PROVIDER=verbs", *map(shlex.join, commands)]
        guest = [ROOT / "tests/rdma/with-guest", FABRIC / "guest", "\n".join(script)]
        output = run(*guest, seconds=900, LD_LIBRARY_PATH=DEBIAN)
        self.assertNotIn(" 0 passed", output)
        self.assertIn("RDMA cards: rxe0", output)
