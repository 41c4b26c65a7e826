"""Jobs under a real Slurm. Each rank is `collrs bench`, which checks its results."""

import os
import re
import subprocess
import unittest

from tests.harness.commands import ROOT, run

COLLRS = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
COLLRS = COLLRS / os.environ.get("PROFILE", "release") / "collrs"
BENCH = f"{COLLRS} bench -o allreduce -b 1K -e 1K --time 0"
# No two nodes share a home, and none can be made.
APART = "env HOME=/dev/null/$SLURMD_NODENAME"


class Slurm(unittest.TestCase):
    def setUp(self) -> None:
        private = [ROOT / "benches/hosts/with-hosts", "1", "true"]
        if os.geteuid() or subprocess.run(private, check=False, timeout=30).returncode:
            self.assertNotEqual(os.environ.get("CI"), "true", "Slurm's tests need root")
            self.skipTest("it needs root and iproute2")

    def script(self, *lines: str) -> str:
        command = [ROOT / "tests/slurm/with-slurm", "sh", "-exc", "\n".join(lines)]
        return run(*command, COLLRS_INIT_TIMEOUT=30, seconds=150)

    def expect(self, *jobs: tuple[str, list[int]]) -> None:
        """Runs each command, which must form jobs of these sizes."""
        output = self.script(*(command for command, _ in jobs))
        sizes = [int(size) for size in re.findall(r"ranks: (\d+);", output)]
        self.assertEqual(sizes, [size for _, wanted in jobs for size in wanted], output)
        self.assertNotIn("WARN", output)

    def test_placements(self) -> None:
        self.expect(
            (f"srun -N1 -n2 {BENCH} && test ! -e $HOME/.config", [2]),
            (f"srun -N2 -n4 -w h1,h2 -m block {BENCH} && test -s $HOME/.config/collrs/key", [4]),
            (f"srun -N3 -n5 -m cyclic {BENCH}", [5]),
            (f"srun -n1 -w h2 {BENCH} : -N2 -n3 -w alias,h1 {BENCH}", [4]),
            # Last, because slurmctld 22.05 does not survive it.
            (f"srun -n4 -w h2,alias,h1,h2 -m arbitrary {BENCH}", [4]),
        )

    def test_scripts(self) -> None:
        script = f"{BENCH}; srun {BENCH}; srun -N1 -n2 {BENCH}"
        self.expect(
            (f"salloc -N2 -n4 sh -ec '{script}'", [1, 4, 2]),
            (f"sbatch -N2 -n4 -o batch --wrap '{script}; touch end'", [1, 4, 2]),
            ("until [ -e end ]; do sleep 0.1; done; cat batch", []),
        )

    def test_keys_go_through_the_mpi_plugins(self) -> None:
        self.expect(
            (f"srun -N3 -n5 --mpi=pmi2 sh -c '{APART} {BENCH}'", [5]),
            (f"srun -N3 -n5 --mpi=pmix sh -ec '{APART} {BENCH}; {APART} {BENCH}'", [5, 5]),
            # pmi2 serves one program in each task. The second uses the key file.
            (f"srun -N2 -n3 --mpi=pmi2 sh -ec '{APART} {BENCH}; {BENCH}'", [3, 3]),
            (f"COLLRS_SECRET=s srun -N2 -n3 sh -c '{APART} {BENCH}'", [3]),
        )

    def test_homes_that_differ_fail_with_the_cure(self) -> None:
        rank = f"HOME=/run/home/$SLURMD_NODENAME {BENCH}"
        output = self.script(f"! srun -N2 -n2 --kill-on-bad-exit sh -c '{rank}'")
        self.assertRegex(output, "its key differs; set the same COLLRS_SECRET .*/collrs/key")
        self.assertNotIn("gave up", output)
