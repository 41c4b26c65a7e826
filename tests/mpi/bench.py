"""Times MPI and JAX programs with and without collrs, on two ranks.

Usage: bench.py [grid] [imb] [requests] [programs] [instructions] [jax]. The default is all of them.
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

sys.path.append(str(ROOT / "benches/peers"))
from cells import GRID_OPERATIONS, GRID_SIZES
from scores import distance

ROUNDS = int(os.environ.get("ROUNDS", "3"))
MPIS = EVERY_MPI[:3]
UNCOUNTED = {"COLLRS_STATS": ""}


def interleave(columns, measure, rounds=ROUNDS):
    """For each column, the rounds' values of each cell that `measure` gives."""
    times = defaultdict(lambda: defaultdict(list))
    for turn in range(rounds):
        for column in columns[:: -1 if turn % 2 else 1]:
            for cell, value in measure(*column).items():
                times[column][cell].append(value)
    return times


def medians(columns, measure, rounds=ROUNDS):
    times = interleave(columns, measure, rounds)
    return {it: {cell: median(row) for cell, row in times[it].items()} for it in columns}


def score(title, alone, ours):
    ratios = {cell: alone[cell] / ours[cell] for cell in ours if cell in alone}
    worst = ", ".join(f"{it} {ratios[it]:.2f}x" for it in sorted(ratios, key=ratios.get)[:4])
    if ratios:
        mean = geometric_mean(ratios.values())
        print(f"{title}: {mean:.2f}x over {len(ratios)} cells; worst {worst}")


def grid():
    """A cell is compared only with those whose cores were as near to each other, or as far."""
    run("make", *(f"build/peers/{mpi}.so" for mpi in MPIS))
    cells = [f"{name}:{size}" for name in GRID_OPERATIONS for size in GRID_SIZES]

    def measure(mpi, layer):
        timer = [COLLRS, "timer", "--library", PEERS / f"{mpi}.so", "stream", "--time=0.01"]
        output, _ = job(mpi, 2, *timer, "--line=/dev/shm/line", *cells, layer=layer, **UNCOUNTED)
        rows = [json.loads(line) for line in output.splitlines() if '"microseconds"' in line]
        return {(distance(r), f"{r['operation']}:{r['size']}"): r["microseconds"] for r in rows}

    times = medians([(mpi, layer) for mpi in MPIS for layer in (False, True)], measure)
    for cores in ("near", "far"):
        rows = {cell: [times[mpi, False].get((cores, cell)) for mpi in MPIS] for cell in cells}
        best = {cell: min(row) for cell, row in rows.items() if all(row)}
        for mpi in MPIS:
            ours = {cell: us for (how, cell), us in times[mpi, True].items() if how == cores}
            score(f"The grid on {mpi} with the layer, against the best MPI, {cores}", best, ours)


def intel_benchmark(program, names, sizes, column, rounds):
    """Intel's binaries also run on MPICH, which has the same ABI."""
    lengths = folder() / "sizes"
    lengths.write_text("".join(f"{size}\n" for size in sizes))

    def measure(mpi, layer):
        command = [PEERS / "impi/bin" / program, "-msglen", lengths, *names.split()]
        before = ["env", f"LD_LIBRARY_PATH={PEERS}/{mpi}/lib"]
        output, _ = job(mpi, 2, *command, layer=layer, before=before, **UNCOUNTED)
        times = {}
        for part in output.split("# Benchmarking ")[1:]:
            for row in map(str.split, re.findall(r"(?m)^ +\d+ [\d. ]+$", part)):
                times[f"{part.split()[0]}:{row[0]}"] = max(float(row[column]), 0.01)
        return times

    for mpi in ("mpich", "impi"):
        times = medians([(mpi, False), (mpi, True)], measure, rounds)
        score(f"{program} on {mpi}, against itself", times[mpi, False], times[mpi, True])


def imb():
    """The slowest rank's time."""
    names = "Allreduce Reduce Reduce_scatter Bcast Gather Gatherv Scatter Scatterv Allgather"
    names += " Allgatherv Alltoall Alltoallv Barrier"
    intel_benchmark("IMB-MPI1", names, GRID_SIZES[:-1], -2, ROUNDS)


def requests():
    """The non-blocking calls that are taken, each followed by its wait."""
    names = "Iallreduce Ireduce Ibcast Igather Iscatter Iallgather Ialltoall"
    pure = " ".join(f"{name}_pure" for name in names.split())
    intel_benchmark("IMB-NBC", pure, GRID_SIZES[:-1], -2, ROUNDS)


def whole_runs():
    """The time in collectives is from a further run, and includes waiting for the other rank."""
    runs = [(programs.hpcc, [1000]), (programs.lammps, [4000]), (programs.petsc, [64, 200])]
    for program, size in runs:
        counted = {mode: program(*size, COLLRS_MPI=mode)[1] for mode in ("off", "host")}

        def measure(mode, program=program, size=size):
            began = time.monotonic()
            program(*size, layer=mode == "host", **UNCOUNTED)
            return {"run": time.monotonic() - began}

        times = interleave([("off",), ("host",)], measure)
        for mode, label in [("off", "alone"), ("host", "with the layer")]:
            whole, inside = times[mode,]["run"], counted[mode]["mpi-time"] / 2e9
            spread = f"{median(whole):.2f} s ({min(whole):.2f} to {max(whole):.2f})"
            print(f"{program.__name__} {label}: {spread}, {inside:.3f} s in collectives")


def instructions():
    """What callgrind counts in the layer itself, on rank 0, in each 100 calls."""
    file = folder() / "counts"
    count = "valgrind --tool=callgrind --toggle-collect=counted_calls --dump-after=counted_calls"
    count += f" --callgrind-out-file={file}"
    script = f'[ $OMPI_COMM_WORLD_RANK = 1 ] && exec "$@"; exec {count} "$@"'
    job("openmpi", 2, "sh", "-c", script, "sh", build("cases.c", "openmpi"), "counted", **UNCOUNTED)
    calls = ["Scan", "Allreduce with a user's operator", "a small Iallreduce and its Wait together"]
    for dump, call in enumerate(calls, 1):
        report = run("callgrind_annotate", "--threshold=100", "--auto=no", f"{file}.{dump}")
        rows = re.findall(r"(?m)^ *([\d,]+) .*libcollrs_mpi", report)
        each = sum(int(row.replace(",", "")) for row in rows) / 100
        print(f"Passing on {call}: {each:.0f} instructions")


def jax():
    def measure(collectives):
        output, _ = programs.jax(2, HERE / "psum.py", collectives=collectives, **UNCOUNTED)
        return {size: float(us) for size, us in re.findall(r"psum (\d+) (\S+)", output)}

    times = medians([("gloo",), ("mpi",)], measure, rounds=1)
    for size, ours in times["mpi",].items():
        gloo = times["gloo",][size]
        print(f"JAX psum of {size} B: {ours:.1f} us; Gloo {gloo:.1f} us; {gloo / ours:.1f}x")


if __name__ == "__main__":
    parts = {"grid": grid, "imb": imb, "requests": requests, "programs": whole_runs}
    parts |= {"instructions": instructions, "jax": jax}
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[1:] or parts:
        parts[name]()
