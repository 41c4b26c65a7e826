"""The suites: what each one runs, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

from cells import (
    ALL_OPERATIONS,
    GRID_OPERATIONS,
    GRID_SIZES,
    KIB,
    LINK_SIZES,
    MIB,
    NARROW_OPERATIONS,
    PATTERN_SIZES,
    PATTERNS,
)
from fabric import LIBRARIES, collrs_on, fi_pingpong
from jobs import GIGABIT, LINK_MBIT, JobError, Layout, Record, Runner, Variant
from scores import Cell, compare, medians, narrow_shares, ratios
from tables import number_text, print_table, size_text

COLLRS, OPEN_MPI, MPICH, INTEL_MPI = (
    Variant(name, name) for name in ["collrs", "openmpi", "mpich", "impi"]
)
CLEAR = Variant("clear", "collrs", {"COLLRS_ENCRYPT": "0"})
EVERY_LIBRARY = [COLLRS, OPEN_MPI, MPICH, INTEL_MPI]
FORCED_ALGORITHMS = {
    "broadcast": ["flat", "binomial", "ring", "scatter-allgather"],
    "allreduce": ["ring"],
}


@dataclass(frozen=True)
class Options:
    """The user's filters. `None` leaves a suite's own choice."""

    ops: list[str] | None
    sizes: list[int] | None
    libs: list[str] | None
    ranks: int | None
    rounds: int | None
    budget: int | None
    input: str | None
    variant: list[Variant]
    further_peers: list[str]

    def extras(self, *possible: str) -> list[Variant]:
        return [Variant(name, name) for name in possible if name in self.further_peers]

    def columns(self, usual: list[Variant]) -> list[Variant]:
        chosen = [v for v in usual if v.name in (self.libs or [v.name]) + self.further_peers]
        chosen += self.variant
        if not chosen:
            raise JobError(f"--libs names none of {', '.join(v.name for v in usual)}")
        return chosen


def interleave(
    variants: list[Variant], rounds: int, run: Callable[[Variant], list[Record]]
) -> list[Record]:
    """Runs every variant once a round, each round starting one further on."""
    records = []
    for index in range(rounds):
        first = index % len(variants)
        for variant in variants[first:] + variants[:first]:
            records += [{"column": variant.name, "round": index, **r} for r in run(variant)]
    return records


def cell_words(operations: list[str], sizes: list[int]) -> list[str]:
    return [f"{operation}:{size}" for operation in operations for size in sizes]


def stream_words(options: Options, layout: Layout) -> list[str]:
    if layout is Layout.TWO_CORES:
        return ["stream", f"--time={(options.budget or 40) / 1000}"]
    return ["stream", f"--time={(options.budget or 15) / 1000}", "--line=/dev/shm/line"]


def stream(
    runner: Runner,
    options: Options,
    layout: Layout,
    usual: list[Variant],
    sizes: list[int],
    operations: list[str] = GRID_OPERATIONS,
    flags: tuple[str, ...] = (),
) -> Record:
    """Back-to-back calls, with the input kept and with it rewritten. `flags` go to the timer."""
    ranks = (options.ranks or 8) if layout is Layout.TWO_CORES else 2
    inputs = [options.input] if options.input else ["kept", "rewritten"]
    words = stream_words(options, layout)
    words += ["--rewrite", ",".join(str(way == "rewritten").lower() for way in inputs)]
    words += [*flags, *cell_words(options.ops or operations, options.sizes or sizes)]
    variants = options.columns(usual)
    records = interleave(
        variants, options.rounds or 5, lambda variant: runner.run(variant, layout, ranks, words)
    )
    scores = {
        way: compare(
            f"{ranks} ranks, input {way}: microseconds a call",
            [record for record in records if record["rewritten"] == (way == "rewritten")],
            variants,
        )
        for way in inputs
    }
    return {"ranks": ranks, "scores": scores, "measurements": records}


def grid(runner: Runner, options: Options) -> Record:
    """One call repeated on 2 pinned ranks, from 32 B to 64 MiB, beside all three MPIs."""
    libraries = EVERY_LIBRARY + options.extras("ucc", "oneccl")
    return stream(runner, options, Layout.PINNED, libraries, GRID_SIZES)


def patterns(runner: Runner, options: Options) -> Record:
    """What real programs do. A pattern that times a job's first calls gets a job of its own."""
    if unknown := set(options.ops or []) - set(PATTERN_SIZES):
        raise JobError(f"{', '.join(sorted(unknown))}: not a pattern")
    cells = [
        cell
        for name in options.ops or PATTERN_SIZES
        for cell in cell_words([name], options.sizes or PATTERN_SIZES[name])
    ]
    jobs = [[cell] for cell in cells if cell.startswith("first-")]
    jobs.append([cell for cell in cells if not cell.startswith("first-")])
    variants = options.columns(EVERY_LIBRARY + options.extras("ucc"))
    words, records = stream_words(options, Layout.PINNED), []
    for job in filter(None, jobs):
        run = partial(runner.run, layout=Layout.PINNED, ranks=2, words=words + job)
        records += interleave(variants, options.rounds or 5, run)
    scores = {
        group: compare(f"2 ranks, {group} patterns: microseconds", own, variants)
        for group, names in PATTERNS.items()
        if (own := [record for record in records if record["operation"] in names])
    }
    return {"ranks": 2, "scores": scores, "measurements": records}


def mapped(runner: Runner, options: Options) -> Record:
    """Large allreduces, on buffers from each library's own allocator."""
    sizes, operations = GRID_SIZES[3:], GRID_OPERATIONS[:2]
    return stream(runner, options, Layout.PINNED, EVERY_LIBRARY, sizes, operations, ("--mapped",))


def narrow(runner: Runner, options: Options) -> Record:
    """Allreduce of 16-bit floats, beside that of as many bytes of f32."""
    operations = ["allreduce", *NARROW_OPERATIONS]
    results = stream(runner, options, Layout.PINNED, [COLLRS], [4 * MIB], operations)
    results["shares"] = narrow_shares(results["measurements"], NARROW_OPERATIONS)
    return results


def crowded(runner: Runner, options: Options) -> Record:
    """The grid to 4 MiB with 8 ranks on 2 cores, beside an Open MPI that yields when idle."""
    return stream(runner, options, Layout.TWO_CORES, [COLLRS, OPEN_MPI], GRID_SIZES[:-1])


def tcp(runner: Runner, options: Options) -> Record:
    """The grid over TCP on loopback, beside Open MPI."""
    return stream(runner, options, Layout.PINNED_TCP, [COLLRS, OPEN_MPI], GRID_SIZES)


def rdma(runner: Runner, options: Options) -> Record:
    """The grid on libfabric 2's tcp provider, beside Open MPI on the same."""
    variants = [collrs_on(runner, "2", COLLRS.name), OPEN_MPI]
    return stream(runner, options, Layout.PINNED_FABRIC, variants, GRID_SIZES)


def pingpong(runner: Runner, options: Options) -> Record:
    """A ping-pong on the tcp provider of each libfabric, beside fi_pingpong."""
    sizes, budget = options.sizes or [64, MIB], (options.budget or 300) / 1000
    words = ["stream", f"--time={budget}", *cell_words(["ping-pong"], sizes)]
    rows, records = [], []
    for version in LIBRARIES:
        ours, theirs = collrs_on(runner, version, COLLRS.name), Variant("fi_pingpong", version)

        def run(variant: Variant) -> list[Record]:
            if variant.library in LIBRARIES:
                return [fi_pingpong(variant.library, size, budget) for size in sizes]
            return runner.run(variant, Layout.PINNED_FABRIC, 2, words)

        own = interleave([ours, theirs], options.rounds or 5, run)
        records += [record | {"libfabric": version} for record in own]
        for cell, row in medians(own).items():
            times = [row[ours.name], row[theirs.name]]
            ratio = f"{times[0] / times[1]:.2f}x"
            rows.append([version, size_text(cell.size), *map(number_text, times), ratio])
    header = ["libfabric", "size", "collrs", "fi_pingpong", "collrs / fi_pingpong"]
    print_table("2 pinned ranks: microseconds one way", header, rows)
    return {"ranks": 2, "measurements": records}


def hosts(runner: Runner, options: Options) -> Record:
    """The grid between two hosts, encrypted and in the clear, beside Open MPI's clear TCP."""
    results = stream(runner, options, Layout.PINNED_HOSTS, [COLLRS, CLEAR, OPEN_MPI], GRID_SIZES)
    small = medians(record for record in results["measurements"] if record["size"] <= KIB)
    if costs := ratios(small, CLEAR.name, [COLLRS.name]):
        worst = max(costs, key=costs.__getitem__)
        results["small_calls_encrypted_over_clear"] = costs[worst]
        print(f"Calls to 1 KiB, encrypted over clear: at most {costs[worst]:.2f}x ({worst})")
    return results


def gigabit(runner: Runner, options: Options) -> Record:
    """Large calls between hosts that have one link of 1 Gbit/s each, and then two."""
    ranks, variants = options.ranks or 2, options.columns([COLLRS])
    words = ["single", f"--time={(options.budget or 500) / 1000}"]
    words += cell_words(options.ops or ["allreduce", "broadcast"], options.sizes or [16 * MIB])
    one, two = (
        interleave(
            variants,
            options.rounds or 3,
            partial(runner.run, layout=layout, ranks=ranks, words=words),
        )
        for layout in [Layout.GIGABIT, Layout.TWO_GIGABIT]
    )
    rows = [
        [
            f"{cell}, {name}",
            number_text(time / 1000),
            f"{link_share(cell, ranks, time, GIGABIT):.1%}",
            number_text(medians(two)[cell][name] / 1000),
            f"{time / medians(two)[cell][name]:.2f}x",
        ]
        for cell, row in medians(one).items()
        for name, time in row.items()
    ]
    header = ["cell", "one link", "of its rate", "two links", "gain"]
    print_table(f"{ranks} hosts with links of 1 Gbit/s: milliseconds", header, rows)
    return {"ranks": ranks, "one_link": one, "two_links": two}


def startup(runner: Runner, options: Options) -> Record:
    """The time to join and make one call, and the memory that calls leave resident."""
    variants = options.columns([COLLRS, OPEN_MPI])
    counts = [options.ranks] if options.ranks else [8, 64]

    def join(variant: Variant) -> list[Record]:
        words = ["startup", "allreduce:32"]
        return [{"ranks": n, **runner.run(variant, Layout.TWO_CORES, n, words)[0]} for n in counts]

    joins = interleave(variants, options.rounds or 3, join)
    rows = []
    for ranks in counts:
        for variant in variants:
            own = [r for r in joins if (r["ranks"], r["column"]) == (ranks, variant.name)]
            times = [median(r[key] for r in own) for key in ["from_first_ms", "from_last_ms"]]
            rows.append([variant.name, str(ranks), *map(number_text, times)])
    header = ["library", "ranks", "from the first rank's start", "from the last rank's"]
    print_table("Init and a first allreduce on 2 cores: milliseconds", header, rows)

    memory = []
    for variant in variants:
        for size in options.sizes or [MIB, 16 * MIB]:
            words = ["memory", *cell_words(options.ops or ALL_OPERATIONS, [32, size])]
            (record,) = runner.run(variant, Layout.TWO_CORES, counts[-1], words)
            memory.append({"column": variant.name, "ranks": counts[-1], "size": size, **record})
    keys = ["peak_resident_mib", "proportional_mib"]
    print_table(
        f"The largest of {counts[-1]} ranks, beyond its buffers, after every operation: MiB",
        ["library", "message", "peak resident", "proportional share, at the end"],
        [[r["column"], size_text(r["size"]), *(number_text(r[k]) for k in keys)] for r in memory],
    )
    return {"startup": joins, "memory": memory}


def links(runner: Runner, options: Options) -> Record:
    """One call at a time between hosts with limited links, algorithm beside algorithm."""
    ranks = options.ranks or 8
    records = []
    for operation in options.ops or FORCED_ALGORITHMS:
        forced = [
            Variant(name, "collrs", {"COLLRS_ALGO": f"{operation}:{name}"})
            for name in FORCED_ALGORITHMS.get(operation, [])
        ]
        variants = options.columns([*forced, Variant("adaptive", "collrs"), OPEN_MPI])
        words = ["single", f"--time={(options.budget or 100) / 1000}"]
        words += cell_words([operation], options.sizes or LINK_SIZES)

        run = partial(runner.run, layout=Layout.HOSTS, ranks=ranks, words=words)
        own = interleave(variants, options.rounds or 3, run)
        print_links(operation, ranks, own, variants)
        records += own
    return {"ranks": ranks, "link_mbit": LINK_MBIT, "measurements": records}


def link_share(cell: Cell, ranks: int, microseconds: float, mbit: int = LINK_MBIT) -> float:
    """Bus bandwidth as a fraction of a link's rate."""
    others = (ranks - 1) / ranks
    factors = {
        "allreduce": 2 * others,
        "allreduce-inplace": 2 * others,
        "broadcast": 1,
        "reduce": 1,
    }
    return factors.get(cell.operation, others) * cell.size * 8 / microseconds / mbit


def print_links(operation: str, ranks: int, records: list[Record], variants: list[Variant]) -> None:
    names = [variant.name for variant in variants]
    forced = [name for name in names if name in FORCED_ALGORITHMS.get(operation, [])]
    judged = bool(forced) and "adaptive" in names
    rows = []
    for cell, row in medians(records).items():
        texts = [
            f"{number_text(row[name] / 1000)} ({link_share(cell, ranks, row[name]):4.0%})"
            for name in names
        ]
        if judged:
            texts.append(f"{row['adaptive'] / min(row[name] for name in forced):.2f}")
        rows.append([size_text(cell.size), *texts])
    print_table(
        f"{operation} on {ranks} hosts at {LINK_MBIT} Mbit/s: "
        "milliseconds (bus bandwidth over the link's rate)",
        ["size", *names, *(["adaptive / best forced"] if judged else [])],
        rows,
    )


SUITES: dict[str, Callable[[Runner, Options], Record]] = {
    "patterns": patterns,
    "grid": grid,
    "mapped": mapped,
    "narrow": narrow,
    "crowded": crowded,
    "tcp": tcp,
    "rdma": rdma,
    "pingpong": pingpong,
    "hosts": hosts,
    "gigabit": gigabit,
    "startup": startup,
    "links": links,
}
