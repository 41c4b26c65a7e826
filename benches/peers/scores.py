"""From the rounds' measurements to medians, ratios and a score."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from statistics import geometric_mean, median
from typing import NamedTuple

from jobs import FURTHER_PEERS, Record, Variant
from tables import number_text, print_table, size_text

# A cache line's round trip is well under this between cores that share a last-level cache, and
# well over it between those that do not. A hypervisor may change which, at any moment.
FAR_NS = 260


class Cell(NamedTuple):
    operation: str
    size: int

    def __str__(self) -> str:
        return f"{self.operation} {size_text(self.size)}"


Times = dict[Cell, dict[str, float]]


def distance(record: Record) -> str:
    """Whether the cores were near, far, or moved during a measurement; empty if unknown."""
    trips = record["round_trips_ns"]
    if not all(trips):
        return ""
    return "near" if max(trips) < FAR_NS else "far" if min(trips) >= FAR_NS else "moved"


def medians(records: Iterable[Record]) -> Times:
    """Each column's median over the rounds, in each cell."""
    times: dict[Cell, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        cell = Cell(record["operation"], record["size"])
        times[cell][record["column"]].append(record["microseconds"])
    return {cell: {name: median(row[name]) for name in row} for cell, row in times.items()}


def ratios(times: Times, ours: str, peers: list[str]) -> dict[Cell, float]:
    """The best peer's time over ours, in the cells where all of them have one."""
    return {
        cell: min(row[peer] for peer in peers) / row[ours]
        for cell, row in times.items()
        if peers and {ours, *peers} <= row.keys()
    }


def score(by_cell: dict[Cell, float]) -> Record:
    worst = min(by_cell, key=by_cell.__getitem__)
    return {
        "geometric_mean": geometric_mean(by_cell.values()),
        "cells": len(by_cell),
        "worst": by_cell[worst],
        "worst_cell": str(worst),
    }


def compare(title: str, records: list[Record], variants: list[Variant]) -> list[Record]:
    """Prints the cells and the scores, and returns the scores."""
    ours = [variant.name for variant in variants if variant.library == "collrs"]
    peers = [variant.name for variant in variants if variant.library != "collrs"]
    mpis = [name for name in peers if name not in FURTHER_PEERS]
    rivals = {"the best MPI": mpis} | {name: [name] for name in peers if name not in mpis}
    times = medians(records)
    by_column = {name: ratios(times, name, mpis) for name in ours if mpis}
    marks: dict[tuple[Cell, str], str] = defaultdict(str)
    for record in records:
        marks[Cell(record["operation"], record["size"]), record["column"]] += distance(record)[:1]
    rows = [
        [
            str(cell),
            *(f"{number_text(row[name])} {marks[cell, name]}".strip() for name in ours + peers),
            *(f"{by_cell[cell]:.2f}x" for by_cell in by_column.values()),
        ]
        for cell, row in times.items()
    ]
    if any(marks.values()):
        title += "; in each round the cores were (n)ear, (f)ar or (m)oved"
    header = ["cell", *ours, *peers, *(f"best MPI / {name}" for name in by_column)]
    print_table(title, header, rows)

    scores = []
    for (against, names), name, cores in product(rivals.items(), ours, ["any", "near", "far"]):
        times = medians(record for record in records if cores in ("any", distance(record)))
        if by_cell := ratios(times, name, names):
            result = score(by_cell)
            scores.append({"column": name, "against": against, "cores": cores, **result})
            print(
                f"{name}, {'all' if cores == 'any' else cores} rounds: "
                f"{result['geometric_mean']:.2f}x {against} over {len(by_cell)} cells; "
                f"worst {result['worst']:.2f}x ({result['worst_cell']})"
            )
    return scores


def narrow_shares(records: list[Record], operations: list[str]) -> Record:
    """Prints and returns each operation's speed as a share of f32's, in the same run of a job."""

    def run_of(record: Record) -> tuple[object, ...]:
        fields = ["column", "round", "size", "rewritten"]
        return (*(record[field] for field in fields), distance(record))

    plain = {run_of(r): r["microseconds"] for r in records if r["operation"] == "allreduce"}
    shares: dict[str, list[float]] = defaultdict(list)
    for record in records:
        if record["operation"] in operations and run_of(record) in plain:
            name = f"{record['operation']}, {distance(record)}"
            shares[name].append(plain[run_of(record)] / record["microseconds"])
    for name, values in sorted(shares.items()):
        print(f"{name}: {median(values):.0%} of f32's bytes a second, over {len(values)} pairs")
    return {name: median(values) for name, values in shares.items()}
