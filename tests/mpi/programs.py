"""Builds MPI programs, and runs them with and without collrs, on a network with loopback alone."""

import functools
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "harness"))
from commands import PROFILE, ROOT, WARNINGS, run

HERE = ROOT / "tests/mpi"
PEERS = ROOT / "build/peers"
OUT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / PROFILE
COLLRS = OUT / "collrs"
PYTHON = ROOT / "build/clients/venv/bin/python"
SCRATCH = tempfile.TemporaryDirectory(prefix="collrs-mpi-")
CORES = len(os.sched_getaffinity(0))

# "standard" is MPICH with the standard's ABI.
EVERY_MPI = ["openmpi", "mpich", "impi", "standard"]


def prefix(mpi):
    return Path("/usr") if mpi == "debian" else PEERS / ("mpich" if mpi == "standard" else mpi)


def folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


@functools.cache
def build(source, mpi, *flags):
    """Compiles a program against an MPI, without that MPI's compiler wrapper."""
    program, lib = folder() / "program", prefix(mpi) / "lib"
    compiler = ["gfortran"] if source.endswith(".F90") else ["cc", "-O1", "-pthread", *WARNINGS]
    if source.endswith(".c") and mpi == "standard":
        (program.parent / "mpi.h").write_text("#include <mpi_abi.h>\n")
    includes = [f"-I{program.parent}", f"-I{prefix(mpi)}/include"]
    link = [f"-L{lib}", f"-Wl,--disable-new-dtags,-rpath,{lib}"]
    library = "-lmpi_abi" if mpi == "standard" else "-lmpi"
    run(*compiler, HERE / source, "-o", program, *flags, *includes, *link, library)
    return program


def launcher(mpi, ranks):
    """The command that starts `ranks` ranks, and its variables."""
    if mpi in ("mpich", "standard"):
        command = [prefix(mpi) / "bin/mpiexec.hydra", "-n", str(ranks), "-bind-to", "core"]
        return command, {"UCX_TLS": "sm,self"}
    if mpi == "impi":
        variables = {"I_MPI_FABRICS": "shm", "I_MPI_ROOT": prefix(mpi), "I_MPI_PIN_DOMAIN": "core"}
        variables["PATH"] = f"{prefix(mpi)}/bin:{os.environ['PATH']}"
        return [prefix(mpi) / "bin/mpiexec.hydra", "-n", str(ranks)], variables
    shared = "vader" if mpi == "debian" else "sm"
    placing = "--bind-to core" if ranks <= CORES else "--oversubscribe"
    options = f"--allow-run-as-root {placing} -n {ranks} --mca pml ob1 --mca btl self,{shared}"
    return [prefix(mpi) / "bin/mpirun", *options.split()], {}


def isolated(*command, **variables):
    """Gives the command's output, and the sums of its ranks' statistics."""
    home = folder()
    variables = {"HOME": home, "COLLRS_STATS": f"{home}/stats/", "OMP_NUM_THREADS": 1} | variables
    output = run(ROOT / "benches/hosts/with-hosts", "0", *command, **variables)
    counts = Counter()
    for path in home.glob("stats/*"):
        for name, statistic in json.loads(path.read_text())["statistics"].items():
            counts[name] += statistic["value" if name.startswith("mpi-") else "count"]
    return output, counts


def job(mpi, ranks, *program, layer=True, before=(), **variables):
    """Each rank runs `before`, then `collrs run --mpi` if there is to be a `layer`."""
    command, own = launcher(mpi, ranks)
    ours = [COLLRS, "run", "--mpi", "--"] if layer else []
    return isolated(*command, *before, *ours, *program, **(own | variables))


def total(counts, start, end=""):
    return sum(n for name, n in counts.items() if name.startswith(start) and name.endswith(end))


def hpcc(order, **options):
    """Runs HPCC on two ranks, with a matrix of that order, and gives its report."""
    work = folder()
    values = ["", "", "", 8, 1, order, 1, 32, 0, 1, 1, 2, 16.0, 1, 2, 1, 4, 1, 2, 1, 1, 1, 1, 1, 1]
    values += [2, 64, 0, 0, 1, 8, "", 0, 0, 0, 0]
    (work / "hpccinf.txt").write_text("".join(f"{value} #\n" for value in values))
    _, counts = job("debian", 2, "hpcc", cwd=work, **options)
    return (work / "hpccoutf.txt").read_text(), counts


def lammps(steps, **options):
    arguments = ["-in", HERE / "melt.lammps", "-log", "none", "-var", "steps", str(steps)]
    return job("debian", 2, "lmp", *arguments, **options)


def petsc(side, solves=1, **options):
    return job("petsc", 2, build("krylov.c", "petsc", "-lpetsc"), str(side), str(solves), **options)


def jax(ranks, *program, collectives="mpi", **variables):
    chosen = ["env", "JAX_CPU_COLLECTIVES_IMPLEMENTATION=gloo"] if collectives == "gloo" else []
    command = [COLLRS, "run", "--jax", "-n", str(ranks), "--", *chosen, PYTHON, *program]
    return isolated(*command, JAX_PLATFORMS="cpu", seconds=240, **variables)
