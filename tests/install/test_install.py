"""An install that has been moved, as programs outside the checkout use it."""

import os
import shutil
import sys
import tarfile
import tempfile
import unittest
from pathlib import Path

from tests.harness.commands import PROFILE, ROOT, WARNINGS, exports, make, run

BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / PROFILE
OPEN_NCCL = """
import ctypes, sys
for name in "libnccl.so.2", "libnccl.so", "/any/where/libnccl.so.2.32.7":
    version = ctypes.c_int()
    assert ctypes.CDLL(name).ncclGetVersion(ctypes.byref(version)) == 0
    sys.stdout.write(f"{version.value}\\n")
"""


def listing(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


class Install(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.folder = Path(tempfile.mkdtemp(prefix="collrs-install-"))
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        make("install", f"DESTDIR={cls.folder}/stage", "PREFIX=/opt/collrs")
        cls.prefix = (cls.folder / "stage/opt/collrs").rename(cls.folder / "moved")
        cls.lib, cls.command = cls.prefix / "lib", cls.prefix / "bin/collrs"
        cls.examples = shutil.copytree(ROOT / "examples/ffi", cls.folder / "examples")

    def flags(self, *arguments: str, lib: Path | None = None) -> list[str]:
        return run(
            "pkg-config", *arguments, PKG_CONFIG_PATH=(lib or self.lib) / "pkgconfig"
        ).split()

    def check_sum(self, *program: str | Path, **variables: object) -> None:
        output = run(self.command, "run", "-n", "3", "--", *program, **variables)
        self.assertEqual(sorted(output.splitlines()), [f"rank {rank}: 6" for rank in range(3)])

    def test_the_library_has_its_soname_and_exports(self) -> None:
        self.assertIn("soname: [libcollrs.so.0]", run("readelf", "-d", self.lib / "libcollrs.so"))
        self.assertEqual(exports(self.lib / "libcollrs.so.0"), exports(BUILT / "libcollrs.so"))
        self.assertEqual([*self.lib.glob("*nccl*"), *self.prefix.glob("include/*nccl*")], [])

    def test_the_command_finds_the_libraries_for_mpi_and_jax(self) -> None:
        show = "echo $LD_PRELOAD $MPITRAMPOLINE_LIB"
        found = run(self.command, "run", "--mpi", "--jax", "sh", "-c", show).split()
        self.assertEqual(found, [f"{self.lib}/libcollrs_{name}.so" for name in ("mpi", "jax")])

    def test_pkg_config_builds_c_and_fortran(self) -> None:
        for compiler, source in ("cc", "sum.c"), ("gfortran", "sum.f90"):
            with self.subTest(source):
                program = self.folder / compiler
                flags = self.flags("--cflags", "--libs", "collrs")
                run(compiler, *WARNINGS, source, "-o", program, *flags, cwd=self.examples)
                self.check_sum(program, LD_LIBRARY_PATH=self.lib)

    def test_ctypes_finds_the_soname(self) -> None:
        self.check_sum(sys.executable, self.examples / "sum.py", LD_LIBRARY_PATH=self.lib)

    def test_cmake_builds_shared_and_static(self) -> None:
        build, strict = self.folder / "cmake", " ".join(WARNINGS)
        where = f"-DCMAKE_PREFIX_PATH={self.prefix}"
        run("cmake", "-S", self.examples, "-B", build, where, CFLAGS=strict, CXXFLAGS=strict)
        run("cmake", "--build", build)
        self.check_sum(build / "sum_cxx")
        self.check_sum(build / "sum_static")
        self.assertNotIn("libcollrs", run("readelf", "-d", build / "sum_static"))

    def test_nccl_sources_build_and_run(self) -> None:
        source, program = ROOT / "tests/clients/linked.cpp", self.folder / "nccl"
        flags = self.flags("--cflags", "--libs", "collrs-nccl")
        run("c++", *WARNINGS, source, "-o", program, *flags)
        job = [self.command, "run", "-n", "3", "--", program, self.folder / "id"]
        self.assertEqual(run(*job, LD_LIBRARY_PATH=self.lib).count("correct"), 3)

    def test_the_command_finds_its_own_library(self) -> None:
        tree = self.folder / "target"
        tree.mkdir()
        for name in "collrs", "libcollrs.so":
            shutil.copy(BUILT / name, tree)
        make("install", f"PREFIX={self.folder}/deep", "LIBDIR=lib/some-linux-gnu")
        deep = self.folder / "deep/lib/some-linux-gnu"
        self.assertEqual(
            Path(self.flags("--libs-only-L", "collrs", lib=deep)[0][2:]).resolve(), deep
        )
        script = OPEN_NCCL + "print(open('/proc/self/maps').read())"
        for command, lib in [
            (self.command, self.lib),
            (tree / "collrs", tree),
            (self.folder / "deep/bin/collrs", deep),
        ]:
            for ranks in [], ["-n", "1"]:
                with self.subTest(command=command, ranks=ranks):
                    output = run(
                        command, "run", *ranks, "--nccl", "--", sys.executable, "-c", script
                    )
                    self.assertEqual(output.splitlines()[:3], ["23007"] * 3)
                    mapped = {word for word in output.split() if "libcollrs" in word}
                    self.assertEqual([Path(path).parent for path in mapped], [lib])

    def test_the_launcher_keeps_other_preloads(self) -> None:
        show = [self.command, "run", "--nccl", "--", "printenv", "LD_PRELOAD", "LD_LIBRARY_PATH"]
        nccl = self.lib / "collrs/nccl"
        self.assertEqual(
            run(*show, LD_PRELOAD="libm.so.6", LD_LIBRARY_PATH="/elsewhere").splitlines(),
            [f"{nccl}/libnccl.so:{nccl}/libnccl.so.2:libm.so.6", f"{nccl}:/elsewhere"],
        )
        output = run(self.command, "run", "--nccl", "--", "/no/such/program", status=127)
        self.assertIn("cannot start /no/such/program", output)

    def test_the_tarball_holds_the_same_files(self) -> None:
        with tarfile.open(ROOT / make("-s", "dist").split()[-1]) as tarball:
            names = sorted(name.partition("/")[2] for name in tarball.getnames() if "/" in name)
        self.assertEqual(names, listing(self.prefix))

    # It compiles everything again, so only `make test-wheels` runs it.
    if os.environ.get("ALL_PACKAGES"):

        def test_cargo_installs_the_command_from_git(self) -> None:
            root, target = self.folder / "cargo", ROOT / "build/cargo-install"
            # Cargo would reuse the build of another commit. The dependencies can stay.
            for stale in target.glob("debug/.fingerprint/collrs-*"):
                shutil.rmtree(stale)
            run(
                *[
                    "cargo",
                    "install",
                    "--git",
                    ROOT.as_uri(),
                    "--debug",
                    "--locked",
                    "--root",
                    root,
                ],
                *["--target-dir", target],
                seconds=900,
                cwd=self.folder,
                CARGO_PROFILE_DEV_OPT_LEVEL=0,
                CARGO_PROFILE_DEV_DEBUG="false",
                CARGO_NET_GIT_FETCH_WITH_CLI="true",
            )
            command = root / "bin/collrs"
            ranks = run(command, "run", "-n", "2", "--", "printenv", "COLLRS_RANK")
            self.assertEqual(sorted(ranks.split()), ["0", "1"])
            substitute = [command, "run", "--nccl", "--", sys.executable, "-c", OPEN_NCCL]
            for option in "--nccl", "--mpi", "--jax":
                error = run(command, "run", option, "true", status=1)
                self.assertRegex(
                    error, f"{option} needs .*`pip install .*`make install PREFIX={root}`"
                )
            error = run(command, "run", "--gloo", sys.executable, "-S", "-c", "", status=1)
            self.assertIn(f"`{sys.executable} -m pip install ", error)
            shutil.copytree(self.lib, root / "lib", symlinks=True)
            self.assertEqual(run(*substitute).split(), ["23007"] * 3)
