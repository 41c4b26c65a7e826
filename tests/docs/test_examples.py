"""Runs the manual's fenced blocks as they stand.

A fragment of code takes the place of a line `// EXAMPLE page#heading` in the frame for its language,
which checks what it did. A page's `sh` blocks run in a folder with a `./program` and the guide's
`./sum`. A `console` block must print what it shows.
"""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.docs.pages import BLOCKS, PAGES, Block
from tests.harness.commands import PROFILE, ROOT, WARNINGS, run

# By page and language: the test that runs those blocks.
RUN_ELSEWHERE = {
    ("python.md", "python"): "tests/python/test_pages.py",
    ("torch.md", "python"): "tests/python/test_pages.py",
    ("benchmarks.md", "sh"): "tests/command/bench.rs",
    ("benchmarks.md", "json"): "tests/command/bench.rs",
    ("sweeps.md", "yaml"): "tests/command/sweep/manual.rs",
    ("sweeps.md", "sh"): "tests/command/sweep/manual.rs",
}
# By page and heading: why that block cannot be run.
BLOCKS_NOT_RUN = {
    ("cuda.md", "cuda"): "it needs nvcc and a GPU; examples/cuda.rs makes the same calls",
    ("failures.md", "failures"): "a message, whose wording tests/faults/mismatch.rs checks",
    ("rdma.md", "using-it"): "it needs libfabric; `make test-rdma` runs jobs over that",
    ("architecture.md", "architecture"): "a picture",
}
# By how it starts: why a line of a shell block is left out.
LINES_NOT_RUN = {
    "pip install ": "`make test-python` installs the package",
    "make demo ": ".ci/run calls it",
    "make test ": "this test is part of it",
    "make install ": "tests/install/test_install.py installs",
    "collrs run --gloo ": "tests/python/test_gloo.py runs programs so",
    "COLLRS_GLOO=1 torchrun ": "tests/python/test_gloo.py runs programs so",
    "mpirun -n 8 collrs run --mpi ": "tests/mpi/test_mpi.py runs programs so",
    "collrs run --jax ": "tests/mpi/test_mpi.py runs a program so",
    "srun ": "it needs Slurm",
}

HERE = Path(__file__).parent
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / PROFILE
HOSTS = ROOT / "benches/hosts"
LAUNCHERS = {"mpirun": "openmpi", "prterun": "openmpi", "mpiexec": "mpich", "torchrun": "torch"}
COMPILERS = {"c": ["cc", "-std=c11"], "cpp": ["c++", "-std=c++11"]}
# For the launchers: as root, on few cores, and with no real ssh.
LAUNCHING = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "PRTE_ALLOW_RUN_AS_ROOT": 1,
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "HYDRA_LAUNCHER_EXEC": HOSTS / "on-host",
}
COLLECTIVES = ["allreduce", "broadcast", "reduce", "allgather", "reducescatter", "alltoall"]
COLLECTIVES += ["gather", "scatter", "barrier"]
# On a busy machine, a job may not be stuck yet when it is first asked. Stuck is the exit status 3.
ONCE_STUCK = """collrs() {
    [ "$1" = status ] || { command collrs "$@"; return; }
    until answer=$(command collrs "$@" 2>&1); [ $? = 3 ]; do sleep 0.2; done
    echo "$answer"
}
"""
OPEN_NCCL = "import ctypes; ctypes.CDLL('libnccl.so.2').collrsGetVersion"

OURS = [
    block
    for block in BLOCKS
    if (block.page, block.language) not in RUN_ELSEWHERE
    and (block.page, block.anchor) not in BLOCKS_NOT_RUN
]
# The guide's program.
(SUM,) = [block for block in OURS if block.text.startswith("// sum.c\n")]


def blocks(language: str) -> list[Block]:
    return [block for block in OURS if block.language == language and block != SUM]


def steady(output: str) -> list[str]:
    """The lines of a report on a job, without the times, ids and PIDs."""
    output = re.sub(r"[\d.]+ (ns|us|ms|s|waits?)\b|\b[0-9a-f]{16}\b|(pid|head) +\d+", "_", output)
    return sorted(" ".join(line.split()) for line in output.splitlines())


class Examples(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.folder = Path(tempfile.mkdtemp(prefix="collrs-docs-"))
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        (cls.folder / "ssh").symlink_to(HOSTS / "on-host")
        cls.program = cls.compile(ROOT / "examples/allreduce.cpp")
        (cls.folder / "sum.c").write_text(SUM.text)
        cls.compile(cls.folder / "sum.c").rename(cls.folder / "sum")

    @classmethod
    def compile(cls, source: Path) -> Path:
        program, language = cls.folder / f"{source.name}.out", source.suffix[1:]
        if language == "rs":
            crate = f"--extern=collrs={BUILT}/libcollrs.rlib", f"-Ldependency={BUILT}/deps"
            run("rustc", "--edition=2024", "-Dwarnings", *crate, source, "-o", program)
        else:
            library = f"-L{BUILT}", "-lcollrs", f"-Wl,-rpath,{BUILT}"
            run(*COMPILERS[language], *WARNINGS, "-Iinclude", source, "-o", program, *library)
        return program

    def launch(self, ranks: int, *command: str | Path) -> str:
        launcher = BUILT / "collrs", "run", "-n", str(ranks), "--"
        return run(*launcher, *command, COLLRS_SOCKET_IFNAME="lo")

    def framed(self, language: str, frame: str) -> Path:
        """Builds a frame, which must have a place for every fragment in the language."""
        left = blocks(language)

        def fragment(place: re.Match[str]) -> str:
            block = next((b for b in left if f"{b.page}#{b.anchor}" == place[1]), None)
            assert block, f"{frame} has a place for an example that {place[1]} lacks"
            left.remove(block)
            return block.text

        source = self.folder / frame
        source.write_text(re.sub(r"// EXAMPLE (\S+)", fragment, (HERE / frame).read_text()))
        self.assertEqual([str(block) for block in left], [], f"{frame} has no place for these")
        return self.compile(source)

    def workplace(self, program: Path) -> Path:
        """A new folder with the user's own files in it."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "train.py").write_text(OPEN_NCCL)
        for name in "sum.c", "sum":
            shutil.copy(self.folder / name, folder)
        shutil.copy(program, folder / "program")
        return folder

    def shell(self, script: str, program: Path, **variables: object) -> str:
        """Runs a script on a private network with the hosts h1 and h2."""
        private = HOSTS / "with-hosts"
        probe = subprocess.run([private, "1", "true"], check=False, capture_output=True, timeout=30)
        if probe.returncode:
            self.lacking("network namespaces need root and iproute2")
        prelude = f'cc() {{ command cc {" ".join(WARNINGS)} "$@"; }}\n'
        # As if it had been installed there.
        prelude += f"mkdir ~/.local; ln -s {ROOT}/include ~/.local; ln -s {BUILT} ~/.local/lib\n"
        for command, package in LAUNCHERS.items():
            prelude += f'{command}() {{ "{ROOT}/build/peers/{package}/bin/{command}" "$@"; }}\n'
        script = f"{prelude}{script}\nwait $!"
        home = self.workplace(program)
        variables = {
            "HOME": home,
            "XDG_CONFIG_HOME": home / ".config",
            "PATH": f"{BUILT}:{self.folder}:{os.environ['PATH']}",
            **LAUNCHING,
            **variables,
        }
        return run(private, "2", "bash", "-ec", script, cwd=home, **variables)

    def lacking(self, reason: str) -> None:
        self.assertNotEqual(os.environ.get("CI"), "true", reason)
        self.skipTest(reason)

    def test_every_block_is_run_or_has_its_reason(self) -> None:
        languages = "c", "cpp", "rust", "sh", "console", "json"
        self.assertEqual([str(block) for block in OURS if block.language not in languages], [])
        for (page, language), test in RUN_ELSEWHERE.items():
            self.assertIn((page, language), [(block.page, block.language) for block in BLOCKS])
            self.assertTrue(page in (ROOT / test).read_text(), f"{test} does not read {page}")
        for place in BLOCKS_NOT_RUN:
            self.assertEqual(
                [(block.page, block.anchor) for block in BLOCKS].count(place), 1, place
            )
        lines = [line for block in blocks("sh") for line in block.text.splitlines()]
        for start in LINES_NOT_RUN:
            self.assertTrue(any(line.startswith(start) for line in lines), start)

    def test_the_example_of_extensions(self) -> None:
        output = self.launch(4, self.compile(ROOT / "examples/extensions.c"))
        expected = [
            "gathered 6 elements, and the last is 3",
            "rank 1 is odd",
            "rank 3 sent 42",
            "the first column's sum is 2",
            "rank 1 has the greatest value, 9",
        ]
        self.assertEqual(output.splitlines(), expected)

    def test_c_fragments(self) -> None:
        self.assertIn("rows-per-batch", self.launch(3, self.framed("c", "frame.c")))

    def test_cpp_fragments(self) -> None:
        self.launch(3, self.framed("cpp", "frame.cpp"))

    def test_rust_fragments(self) -> None:
        self.launch(3, self.framed("rust", "frame.rs"))

    def test_shell_blocks(self) -> None:
        for block in blocks("sh"):
            lines = [x for x in block.text.splitlines() if not x.startswith(tuple(LINES_NOT_RUN))]
            for command, package in LAUNCHERS.items():
                rest = [line for line in lines if not line.startswith(command)]
                if rest != lines and not (ROOT / "build/peers" / package / "installed").exists():
                    lines = rest
                    with self.subTest(str(block), launcher=command):
                        self.lacking(f"{package} is not installed; run `make launchers`")
            if lines:
                with self.subTest(str(block)):
                    if any(line.startswith("jq ") for line in lines) and not shutil.which("jq"):
                        self.lacking("jq is not installed")
                    self.shell("\n".join(lines), self.program)

    def test_console_blocks_print_what_they_show(self) -> None:
        late = self.compile(HERE / "late.c")
        for block in blocks("console"):
            with self.subTest(str(block)):
                lines = block.text.splitlines(keepends=True)
                script = "".join(line[2:] for line in lines if line.startswith("$ "))
                shown = "".join(line for line in lines if not line.startswith("$ "))
                if block.page == "statistics.md":
                    # Left alone, the algorithm depends on this machine's cores.
                    output = self.shell(script, late, COLLRS_HOSTID="vm", COLLRS_ALGO="flat")
                    self.assertEqual(steady(output), steady(shown))
                elif "collrs status" in script:
                    output = self.shell(ONCE_STUCK + script.removesuffix("wait\n"), self.program)
                    self.assertEqual(steady(output), steady(shown))
                else:
                    self.assertEqual(self.shell(script, self.program), shown)

    def test_the_statistics_file_is_read(self) -> None:
        (block,) = blocks("json")
        file = self.folder / "stats.json"
        file.write_text(block.text)
        self.assertIn("600.00 KiB in 600 messages", run(BUILT / "collrs", "stats", file))

    def test_the_table_of_algorithms_is_true(self) -> None:
        rows = re.findall(r"^\| (`.*?) \| (.*?) \|", PAGES["algorithms.md"].prose, re.MULTILINE)
        for operation in COLLECTIVES:
            output = run(BUILT / "collrs", "explain", "--hosts", "2+2", "--operation", operation)
            real = re.findall(r"^[* ] ([a-z-]+) +(?:[\d.]+ us|excluded)", output, re.MULTILINE)
            listed = [
                name.strip("`")
                for name, users in rows
                if (operation in re.findall(r"\w+", users)) != users.startswith("All but")
            ]
            self.assertCountEqual(listed, real, operation)
