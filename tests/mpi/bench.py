"""Times MPI and JAX programs with and without collrs, on two ranks.

Usage: bench.py [grid] [imb] [programs] [instructions] [jax]. The default is all of them.
"""

import json
import os
import re
import sys
import time
from collections import defaultdict
from statistics import geometric_mean, median

import programs
from programs import COLLRS, EVERY_MPI, HERE, PEERS, ROOT, build, folder, job, run

ROUNDS = int(os.environ.get("ROUNDS", "3"))
MPIS = EVERY_MPI[:3]
UNCOUNTED = {"COLLRS_STATS": ""}


def interleave(columns, measure):
    """The median over the rounds of each cell that `measure` gives for each column."""
    times = defaultdict(lambda: defaultdict(list))
    for turn in range(ROUNDS):
        for column in columns[:: -1 if turn % 2 else 1]:
            for cell, value in measure(*column).items():
                times[column][cell].append(value)
    return {it: {cell: median(row) for cell, row in times[it].items()} for it in columns}


def score(title, alone, ours):
    ratios = {cell: alone[cell] / ours[cell] for cell in ours}
    worst = ", ".join(f"{it} {ratios[it]:.2f}x" for it in sorted(ratios, key=ratios.get)[:4])
    print(
        f"{title}: {geometric_mean(ratios.values()):.2f}x over {len(ratios)} cells; worst {worst}"
    )


def grid():
    sys.path.append(str(ROOT / "benches/peers"))
    from cells import GRID_OPERATIONS, GRID_SIZES

    run("make", *(f"build/peers/{mpi}.so" for mpi in MPIS))
    cells = [f"{name}:{size}" for name in GRID_OPERATIONS for size in GRID_SIZES]

    def measure(mpi, layer):
        timer = [COLLRS, "timer", "--library", PEERS / f"{mpi}.so", "stream", "--time=0.015"]
        output, _ = job(mpi, 2, *timer, "--rewrite", "false", *cells, layer=layer, **UNCOUNTED)
        rows = [json.loads(line) for line in output.splitlines() if '"microseconds"' in line]
        return {f"{row['operation']}:{row['size']}": row["microseconds"] for row in rows}

    times = interleave([(mpi, layer) for mpi in MPIS for layer in (False, True)], measure)
    best = {cell: min(times[mpi, False][cell] for mpi in MPIS) for cell in cells}
    for mpi in MPIS:
        score(f"The grid on {mpi} with the layer, against the best MPI", best, times[mpi, True])


def imb():
    """Intel's binary also runs on MPICH, which has the same ABI."""
    names = "Allreduce Reduce Reduce_scatter Bcast Gather Gatherv Scatter Scatterv Allgather"
    names += " Allgatherv Alltoall Alltoallv Barrier"
    sizes = folder() / "sizes"
    sizes.write_text("".join(f"{size}\n" for size in (32, 1 << 10, 1 << 14, 1 << 18, 1 << 22)))

    def measure(mpi, layer):
        command = [PEERS / "impi/bin/IMB-MPI1", "-msglen", sizes, *names.split()]
        before = ["env", f"LD_LIBRARY_PATH={PEERS}/{mpi}/lib"]
        output, _ = job(mpi, 2, *command, layer=layer, before=before, **UNCOUNTED)
        times = {}
        for part in output.split("# Benchmarking ")[1:]:
            for row in map(str.split, re.findall(r"(?m)^ +\d+ [\d. ]+$", part)):
                times[f"{part.split()[0]}:{row[0]}"] = max(float(row[-2]), 0.01)
        return times

    for mpi in ("mpich", "impi"):
        times = interleave([(mpi, False), (mpi, True)], measure)
        score(f"IMB-MPI1 on {mpi}, against itself", times[mpi, False], times[mpi, True])


def whole_runs():
    for program, size in [(programs.hpcc, 500), (programs.lammps, 2000), (programs.petsc, 200)]:

        def measure(mode, program=program, size=size):
            began = time.monotonic()
            program(size, layer=mode == "host", **UNCOUNTED)
            return {"run": time.monotonic() - began}

        times = interleave([("off",), ("host",)], measure)
        for mode, label in [("off", "alone"), ("host", "with the layer")]:
            inside = program(size, COLLRS_MPI=mode)[1]["mpi-time"] / 2e9
            whole = times[mode,]["run"]
            print(f"{program.__name__} {label}: {whole:.2f} s, {inside:.3f} s in collectives")


def instructions():
    """What callgrind counts in 1,000 allreduces on one rank, with and without the layer."""
    totals = []
    for layer in (False, True):
        file = folder() / "counts"
        count = ["valgrind", "--tool=callgrind", "--toggle-collect=counted_calls"]
        count += [f"--callgrind-out-file={file}", build("cases.c", "openmpi"), "counted"]
        job("openmpi", 1, *count, layer=layer, **UNCOUNTED)
        totals.append(int(re.search(r"(?m)^totals: (\d+)", file.read_text())[1]))
    print(f"A call that is passed on: {(totals[1] - totals[0]) / 1000:.0f} instructions more")


def jax():
    def measure(collectives):
        output, _ = programs.jax(2, HERE / "psum.py", collectives=collectives, **UNCOUNTED)
        return {size: float(us) for size, us in re.findall(r"psum (\d+) (\S+)", output)}

    times = interleave([("gloo",), ("mpi",)], measure)
    for size, ours in times["mpi",].items():
        gloo = times["gloo",][size]
        print(f"JAX psum of {size} B: {ours:.1f} us; Gloo {gloo:.1f} us; {gloo / ours:.1f}x")


if __name__ == "__main__":
    parts = {"grid": grid, "imb": imb, "programs": whole_runs}
    parts |= {"instructions": instructions, "jax": jax}
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[1:] or parts:
        parts[name]()
