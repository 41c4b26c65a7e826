"""Counts the instructions that each kernel runs for an element, and checks that it is a vector loop.

The emulator logs the address of every instruction of `folds_between_marks`, and the disassembly says
what is there. Each fold runs at two lengths, so the difference is its main loop alone.

Usage: instructions.py TEST_PROGRAM EMULATOR [ITS ARGUMENTS]
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter

# Work on one element at a time: scalar floats, moves of a lane, and narrow or integer-only operations.
SCALAR = re.compile(
    r"f\w+ [hsd]\d|(umov|smov|fmov|dup) [wxbhsd]\d|mov [wxbhsd]\d+, v|mov v\S+, [wx]|ld[ur]*s?[bh] "
    r"|st[ur]*[bh] |[us]div |(mul|madd) [wx]"
)
# NEON can neither multiply nor divide 64-bit integers.
HAS_NO_VECTOR_FORM = re.compile(r"(prod|premulsum|avg) [iu]64")
# What the sums must contain.
ADD = r"fadd v\d+\.4s"
NEEDED = {
    ("NEON", "f32"): [ADD],
    ("NEON", "bf16"): [ADD],
    ("NEON", "f16"): [ADD, "fcvtl2 ", "fcvtn2 "],
    ("NEON+BF16", "bf16"): [ADD, "bfcvtn2 "],
}


def disassemble(program):
    """The text at each address, and the address of the mark."""
    command = ["aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", program]
    listing = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout
    lines = re.findall(r"^ *([0-9a-f]+):\t(.*)", listing, re.MULTILINE)
    mark = re.search(r"^([0-9a-f]+) <trace_mark>:", listing, re.MULTILINE)
    return {int(at, 16): text.replace("\t", " ") for at, text in lines}, int(mark[1], 16)


def trace(program, emulator):
    """The folds' descriptions, the addresses run after each mark, and where the mark was loaded."""
    version = subprocess.check_output([emulator[0], "-h"], text=True)
    stepwise = "-one-insn-per-tb" if "-one-insn-per-tb" in version else "-singlestep"
    with tempfile.TemporaryDirectory() as folder:
        log = os.path.join(folder, "log")
        command = [*emulator, stepwise, "-d", "exec,nochain", "-D", log, program]
        command += ["--ignored", "--nocapture", "--test-threads=1", "folds_between_marks"]
        output = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=300)
        stretches, mark = [Counter()], None
        with open(log) as lines:
            for line in lines:
                address = int(line.split("/")[1], 16)
                if mark is None and line.endswith(" trace_mark\n"):
                    mark = address
                if address == mark:
                    stretches.append(Counter())
                stretches[-1][address] += 1
    return re.findall(r"fold (\S+) (\w+) (\w+) (\d+) (\d+)", output.stdout), stretches[1:], mark


def main(program, *emulator):
    text, mark = disassemble(program)
    folds, stretches, loaded_mark = trace(program, emulator)
    assert len(folds) > 100 and len(stretches) == 3 * len(folds), (len(folds), len(stretches))
    faults, costs = [], {}
    for (level, op, dtype, ranks, count), short, long in zip(
        folds, stretches[::3], stretches[1::3]
    ):
        loop = Counter()
        for address, times in (long - short).items():
            loop[text.get(address - loaded_mark + mark, "(in the C library)")] += times / int(count)
        name = f"{level} {op} {dtype} of {ranks}"
        costs[level, op, dtype, ranks] = (long.total() - short.total()) / int(count)
        if level == "portable":
            continue
        scalar = {it: times for it, times in loop.items() if SCALAR.match(it)}
        # A few belong to each tile or turn, and not to an element.
        if sum(scalar.values()) > 0.2 and not HAS_NO_VECTOR_FORM.search(name):
            faults.append(f"{name} runs {sum(scalar.values()):.2f} scalar instructions an element")
            faults.extend(f"    {it}" for it in list(scalar)[:4])
        for needed in NEEDED.get((level, dtype), []) if op == "sum" else []:
            if not any(re.match(needed, it) for it in loop):
                faults.append(f"{name} lacks {needed}")

    levels = ["portable", "NEON", "NEON+BF16"]
    print(f"{'Instructions for each element':32}", *(f"{level:>10}" for level in levels))
    for dtype in ["f32", "bf16", "f16"]:
        for ranks in "24":
            row = [costs[level, "sum", dtype, ranks] for level in levels]
            print(f"{f'{dtype} sum of {ranks}':32}", *(f"{cost:10.2f}" for cost in row))
            if max(row[1:]) > row[0]:
                faults.append(f"the {dtype} sum of {ranks} is longer than the portable one")
    print(*faults or [f"All {len(folds)} folds are as expected."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
