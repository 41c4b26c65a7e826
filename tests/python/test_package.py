"""Installs the package as users do, and runs it outside the checkout.

`make test-wheels` sets ALL_PACKAGES. There is then a wheel for every Python and for Arm, and the
builds from source compile the library themselves.
"""

import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
import unittest
import zipfile
from pathlib import Path

from tests.clients import wheels as nvidia
from tests.harness.commands import PROFILE, ROOT, WARNINGS, run
from tests.python.jobs import BIN, RANKS, on_network

ALL_PACKAGES = bool(os.environ.get("ALL_PACKAGES"))
ARCH = platform.machine()
VERSION = re.search(r'(?m)^version = "(.*)"', (ROOT / "Cargo.toml").read_text())[1]
WHEELS, PYTHONS, PEERS = (ROOT / "build" / name for name in ("wheels", "pythons", "peers"))
INSTALL = ["install", "--quiet", "--no-compile"]
FROM_WHEELS = ["--no-index", "--only-binary=:all:", "--find-links", WHEELS, "collrs"]
SUM = """if True:
    import array, collrs, sys
    world = collrs.world()
    values = array.array("i", [world.rank + 1])
    world.all_reduce(values)
    with collrs.allocate(8) as memory:
        memory[:] = bytes([world.rank + 1] * 8)
        world.start.broadcast(memory, root=0).wait()
        assert bytes(memory) == bytes([1] * 8)
    assert collrs.broadcast_from_rank_zero({"rank": world.rank}) == {"rank": 0}
    assert not {"numpy", "torch", "ray"} & set(sys.modules)
    sys.stdout.write(f"sum {values[0]}\\n")
"""
BENCH = ["--begin", "1K", "--end", "1K", "--time", "0.05"]
NCCL = """if True:
    import collrs, ctypes
    rank, comm = ctypes.c_int(), ctypes.c_void_p(collrs.world()._handle)
    assert ctypes.CDLL("libnccl.so.2").ncclCommUserRank(comm, ctypes.byref(rank)) == 0
    assert rank.value == collrs.world().rank
"""


def setUpModule() -> None:
    global SCRATCH
    SCRATCH = unittest.enterModuleContext(tempfile.TemporaryDirectory())


def folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def sysroot(arch: str) -> Path:
    """Has glibc 2.28."""
    return ROOT / f"build/manylinux/{arch}/{arch}-conda-linux-gnu/sysroot"


def source_build() -> dict[str, object]:
    """The variables of a build from source."""
    if not ALL_PACKAGES:
        target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
        return {"CARGO": "true", "CARGO_TARGET_DIR": target, "COLLRS_BUILD_PROFILE": PROFILE}
    target = ROOT / "build/cargo-install"
    # Cargo would reuse the build of other sources. The dependencies can stay.
    for stale in target.glob("debug/.fingerprint/collrs-*"):
        shutil.rmtree(stale)
    quick = {"CARGO_PROFILE_DEV_OPT_LEVEL": 0, "CARGO_PROFILE_DEV_DEBUG": "false"}
    return {"CARGO_TARGET_DIR": target, "COLLRS_BUILD_PROFILE": "debug", **quick}


class Environment:
    """A new virtual environment that has the package and nothing else."""

    def __init__(self, python: str | Path, *what: str | Path, **variables: object) -> None:
        self.folder = folder()
        self.bin = self.folder / "bin"
        run(python, "-m", "venv", "--without-pip", self.folder)
        pip = [PYTHONS / "3.10/bin/python", "-m", "pip", "--python", self.bin / "python"]
        run(*pip, *INSTALL, *what, cwd=self.folder, seconds=1800, **variables)
        (self.prefix,) = self.folder.glob("lib/*/site-packages/collrs")

    def run(self, command: str, *arguments: str | Path, **options: object) -> str:
        """Runs one of its commands, with no compiler or other tool on the path."""
        variables = {"PATH": self.bin, "HOME": self.folder, **options}
        return run(self.bin / command, *arguments, cwd=self.folder, **variables)


class StandIns:
    """Programs that know nothing of collrs, on two ranks, under the command of `self.user`."""

    def check(self, *command: str | Path, **variables: object) -> str:
        """Finds the program's allreduces in the statistics of both ranks."""
        home, site = folder(), self.user.prefix.parent
        # The frameworks come from the tests' own environment, after the package.
        variables["PYTHONPATH"] = f"{site}:{sysconfig.get_path('platlib')}:{PEERS}/mpi4py"
        stats = f"{home}/stats/"
        output = on_network(0, *command, cwd=home, HOME=home, COLLRS_STATS=stats, **variables)
        reports = [json.loads(path.read_text()) for path in home.glob("stats/*")]
        ranks = {it["origin"]["rank"] for it in reports if "allreduce-calls" in it["statistics"]}
        self.assertEqual(ranks, {0, 1}, output)
        return output

    def launcher(self, *options: str) -> list[str | Path]:
        return [self.user.bin / "collrs", "run", *options, "--"]

    def test_nccl(self) -> None:
        program = self.user.folder / "program"
        link = [nvidia.LIB / "libnccl.so.2", f"-Wl,-rpath,{nvidia.LIB}"]
        run("c++", *nvidia.HEADERS, ROOT / "tests/clients/linked.cpp", "-o", program, *link)
        output = self.check(*self.launcher("--nccl", "-n", "2"), program, "id")
        self.assertEqual(output.count("correct"), 2, output)

    def test_gloo(self) -> None:
        python = [self.user.bin / "python", RANKS / "unchanged.py", "torch"]
        self.check(*self.launcher("--gloo", "-n", "2"), *python)

    def test_jax(self) -> None:
        python = [self.user.bin / "python", RANKS / "unchanged.py", "jax"]
        self.check(*self.launcher("--jax", "-n", "2"), *python, JAX_PLATFORMS="cpu")

    def test_mpi(self) -> None:
        mpiexec = [PEERS / "mpich/bin/mpiexec.hydra", "-n", "2"]
        found = ["env", f"LD_LIBRARY_PATH={PEERS}/mpich/lib", "UCX_TLS=sm,self"]
        python = [self.user.bin / "python", RANKS / "unchanged.py", "mpi4py"]
        self.check(*mpiexec, *self.launcher("--mpi"), *found, *python)


class FromGit(StandIns, unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        # A repository of the working tree, which is gone before anything runs.
        source = folder()
        for name in run("git", "ls-files", "-co", "--exclude-standard").splitlines():
            if (ROOT / name).is_file():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, source / name)
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *step, cwd=source)
        cls.user = Environment(sys.executable, f"git+file://{source}", **source_build())
        shutil.rmtree(source)


class FromWheel(StandIns, unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.user = Environment(sys.executable, *FROM_WHEELS)

    def test_the_version_is_the_librarys(self) -> None:
        version = self.user.run("python", "-c", "import collrs; print(collrs.__version__)").strip()
        self.assertEqual(version, VERSION)

    def test_the_command_and_the_module(self) -> None:
        self.assertEqual(self.user.run("python", "-c", SUM), "sum 1\n")
        failing = ["run", "-n", "1", "python", "-c", "exit(7)"]
        self.user.run("python", "-m", "collrs", *failing, status=7)

    def test_ranks_do_not_inherit_the_signals_that_python_ignores(self) -> None:
        command = ["run", "-n", "1", shutil.which("grep"), "SigIgn", "/proc/self/status"]
        direct = run(self.user.prefix / "bin/collrs", *command)
        self.assertEqual(self.user.run("collrs", *command), direct)

    def test_the_stand_in_for_nccl_is_the_same_library(self) -> None:
        self.user.run("collrs", "run", "-n", "2", "--nccl", "--", "python", "-c", NCCL)

    def test_programs_build_against_it(self) -> None:
        prefix, program = self.user.prefix, self.user.folder / "sum"
        found = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
        flags = run("pkg-config", "--cflags", "--libs", "collrs", **found).split()
        run("cc", *WARNINGS, ROOT / "examples/ffi/sum.c", "-o", program, *flags)
        self.user.run("collrs", "run", "-n", "2", program, LD_LIBRARY_PATH=prefix / "lib")
        self.assertTrue((prefix / "include/collrs/nccl/nccl.h").exists())

    def test_it_is_typed(self) -> None:
        for name in ("py.typed", "_core.pyi"):
            self.assertTrue((self.user.prefix / name).exists(), name)


class Portability(unittest.TestCase):
    def check_sum(self, user: Environment) -> None:
        python = ["python", "-Wignore:The global interpreter lock", "-c", SUM]
        self.assertEqual(user.run("collrs", "run", "-n", "3", *python), 3 * "sum 6\n")

    def unpacked(self, arch: str) -> Path:
        wheel = WHEELS / f"collrs-{VERSION}-cp311-abi3-manylinux_2_28_{arch}.whl"
        site = folder()
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        (site / "collrs/bin/collrs").chmod(0o755)
        return site / "collrs"

    def test_every_python(self) -> None:
        between = ["3.11", "3.12", "3.13", "3.14", "3.13t", "3.14t"] if ALL_PACKAGES else []
        for version in ["3.10", *between, "3.15"]:
            with self.subTest(version):
                self.check_sum(Environment(PYTHONS / version / "bin/python", *FROM_WHEELS))

    def test_the_source_distribution_builds(self) -> None:
        sdist = WHEELS / f"collrs-{VERSION}.tar.gz"
        with tarfile.open(sdist) as archive:
            packed = {name.partition("/")[2] for name in archive.getnames()}
        self.assertEqual({*run("git", "ls-files", "Cargo.*", "src", "mpi").split()} - packed, set())
        self.check_sum(Environment(sys.executable, sdist, **source_build()))

    def test_it_runs_on_glibc_2_28(self) -> None:
        prefix, root = self.unpacked(ARCH), sysroot(ARCH)
        # The compiler's own libgcc_s needs no later glibc.
        found = f"{root}/lib64:{root.parents[1]}/lib"
        command = [root / "lib64/ld-2.28.so", "--library-path", found, prefix / "bin/collrs"]
        libraries = sorted(prefix.glob("lib/**/*.so*"))
        for file in [prefix / "bin/collrs", prefix / "_core.abi3.so", *libraries]:
            self.assertNotIn(str(ROOT), run("readelf", "-d", file), file)
        # This binds every symbol, even one with no version, which auditwheel does not look at.
        bound = ["env", "LD_BIND_NOW=1", f"LD_PRELOAD={':'.join(map(str, libraries))}"]
        self.assertRegex(run(*bound, *command, "--version"), r"\Acollrs [\d.]+\n\Z")
        output = run(*command, "run", "-n", "2", *command, "bench", *BENCH)
        self.assertIn("allreduce", output)

    if ALL_PACKAGES:

        def test_arm_under_emulation(self) -> None:
            prefix, qemu = self.unpacked("aarch64"), ["qemu-aarch64", "-L", sysroot("aarch64")]
            qemu += [
                "-E",
                f"LD_LIBRARY_PATH={PYTHONS}/arm/lib",
                "-E",
                f"PYTHONPATH={prefix.parent}",
            ]
            launcher = [BIN / "collrs", "run", "-n", "2", "--", *qemu]
            self.assertIn("allreduce", run(*launcher, prefix / "bin/collrs", "bench", *BENCH))
            python = [PYTHONS / "arm/bin/python", "-c", SUM]
            self.assertEqual(run(*launcher, *python), 2 * "sum 3\n")
