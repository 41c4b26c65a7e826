"""Times collrs beside Open MPI, MPICH and Intel MPI. It needs a release build.

`make bench-peers` installs those under build/peers, from conda-forge (with micromamba) and PyPI.
Each runs under its own launcher, through an adapter that gives it collrs's C names. Each job has a
private network, which needs root or unprivileged user namespaces. `--with ucc` adds Open MPI with
UCC's collectives to `patterns` and `grid`, and `--with oneccl` adds oneCCL to `grid`.
src/bin/collrs/timer/patterns.rs describes each pattern.
"""

import argparse
import dataclasses
import json
import os
import platform
import shlex
import sys
import time
from pathlib import Path

from cells import ALL_OPERATIONS, PATTERN_SIZES
from jobs import FURTHER_PEERS, ROOT, JobError, Runner, Variant
from suites import SUITES, Options
from tables import parse_size

RESULTS_VERSION = 1


def names(text: str) -> list[str]:
    return text.split(",")


def sizes(text: str) -> list[int]:
    return [parse_size(name) for name in names(text)]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def variant(text: str) -> Variant:
    name, *settings = shlex.split(text)
    return Variant(name, "collrs", dict(map(setting, settings)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benches/peers",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:9} {it.__doc__}" for name, it in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    operations = [*ALL_OPERATIONS, *PATTERN_SIZES]
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--ops", type=names, help=f"any of {', '.join(operations)}")
    add("--sizes", type=sizes, help="sizes of the larger buffer, as in 32,16K,4M")
    add("--libs", type=names, help="columns to run, as in collrs,mpich")
    add(
        "--with",
        type=names,
        default=[],
        dest="further_peers",
        metavar="PEERS",
        help=f"also these, scored apart: {','.join(FURTHER_PEERS)}",
    )
    add("--ranks", type=positive, help="the rank count of crowded, startup, links and gigabit")
    add("--rounds", type=positive, help="how often to interleave the libraries")
    add("--budget", type=positive, metavar="MS", help="the time for one cell in one round")
    add("--input", choices=["kept", "rewritten"], help="only one of the two ways to stream")
    add("--env", type=setting, action="append", default=[], metavar="K=V", help="for collrs")
    add(
        "--variant",
        type=variant,
        action="append",
        default=[],
        metavar="'NAME K=V...'",
        help="a further column: collrs with these variables, LD_LIBRARY_PATH included",
    )
    add(
        "--library-dir",
        type=Path,
        default=ROOT / "target/release",
        help="the folder with libcollrs.so",
    )
    add("--command", type=Path, default=ROOT / "target/release/collrs", help="which has the timer")
    add("--peers", type=Path, default=ROOT / "build/peers", help="the folder for the peers")
    add("--out", type=Path, help="the folder for SUITE.json (default: results, under --peers)")
    arguments = parser.parse_args()
    for given, known in [
        (arguments.suites, list(SUITES)),
        (arguments.ops, operations),
        (arguments.further_peers, FURTHER_PEERS),
    ]:
        for name in set(given or []) - set(known):
            parser.error(f"{name!r} is not one of {', '.join(known)}")
    return arguments


def machine() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
    }


def main() -> None:
    arguments = parse_arguments()
    options = Options(**{f.name: getattr(arguments, f.name) for f in dataclasses.fields(Options)})
    out: Path = arguments.out or arguments.peers / "results"
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or SUITES:
        peers, library = arguments.peers.resolve(), arguments.library_dir.resolve()
        runner = Runner(arguments.command.resolve(), peers, library, dict(arguments.env))
        began = time.monotonic()
        results = SUITES[name](runner, options)
        document = {
            "version": RESULTS_VERSION,
            "suite": name,
            "arguments": sys.argv[1:],
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "machine": machine(),
            "libraries": runner.versions,
            **results,
        }
        path = out / f"{name}.json"
        path.write_text(json.dumps(document, indent=1) + "\n")
        print(f"{name}: {time.monotonic() - began:.0f} s; saved {path}\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(f"benches/peers: {error}")
