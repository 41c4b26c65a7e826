"""Our headers and exports against NVIDIA's."""

import re
import tempfile
import unittest
from pathlib import Path

from tests.clients import wheels
from tests.harness.commands import ROOT, WARNINGS, run

PRELUDE = r"""
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <type_traits>
#include <typeinfo>
#define SHOW(x) std::cout << #x " = " << (x) << '\n';
template <class T> void show_bytes(const char *name, const T &value) {
  std::cout << name;
  for (size_t i = 0; i < sizeof value; i++) std::cout << ' ' << +((const char *)&value)[i];
  std::cout << '\n';
}
"""
# Ours has the version that the library reports.
OWN_MACROS = {"NCCL_MINOR", "NCCL_PATCH", "NCCL_VERSION_CODE"}


def without_comments(path: Path) -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(), flags=re.DOTALL)


def fields(body: str) -> list[str]:
    """The members of a struct. A nested struct or union counts as one."""
    return re.findall(r"(\w+)(?:\[\w+\])?;", re.sub(r"\{[^{}]*\}", "", body))


def layout(struct: str, members: list[str]) -> list[str]:
    facts = [f"SHOW(sizeof({struct})) SHOW(alignof({struct}))"]
    for member in members:
        facts.append(f"SHOW(offsetof({struct}, {member})) SHOW(sizeof({struct}::{member}))")
    return facts


def structs(header: str) -> dict[str, list[str]]:
    found = re.findall(r"typedef struct \w* ?\{((?:[^{}]|\{[^{}]*\})*)\} *(\w+);", header)
    return {name: fields(body) for body, name in found}


def output_of(facts: list[str], header: str, flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.cpp"), Path(folder, "facts")
        body = "\n".join(facts)
        source.write_text(f"#include <{header}>\n{PRELUDE}\nint main() {{\n{body}\n}}\n")
        run("c++", "-std=c++17", *WARNINGS, *flags, source, "-o", program)
        return run(program).splitlines()


class Abi(unittest.TestCase):
    header = without_comments(wheels.INCLUDE / "nccl.h")
    ours = (f"-I{ROOT}/include",)

    def test_the_list_has_nvidias_exports(self) -> None:
        symbols = run("nm", "-D", "--defined-only", wheels.LIB / "libnccl.so.2").split()
        theirs = {name for name in symbols if name.startswith("nccl")}
        listed = (ROOT / "tests/exports.txt").read_text().split()
        self.assertEqual({name for name in listed if name.startswith("nccl")}, theirs)
        twins = {name[1:] for name in symbols if name.startswith("pnccl")}
        self.assertEqual(theirs - twins, {"ncclResetDebugInitInternal"})

    def test_nccl_h_has_nvidias_values_layouts_and_signatures(self) -> None:
        facts = ["SHOW(NCCL_VERSION(2, 8, 4)) SHOW(NCCL_VERSION(2, 9, 6))"]
        for macro in set(re.findall(r"#define (NCCL_\w+) ", self.header)) - OWN_MACROS:
            if not macro.endswith(("_INITIALIZER", "_NULL", "_PTR")):
                facts.append(f"SHOW({macro})")
        for body, name in re.findall(r"typedef enum \{(.*?)\} *(\w+);", self.header, re.DOTALL):
            if "dummy" not in name:
                facts += [f"SHOW(+{value})" for value in re.findall(r"(\w+) *=", body)]
                facts.append(f"SHOW(sizeof({name}))")
        for name, members in structs(self.header).items():
            facts += layout(name, members)
        for macro, name in re.findall(r"(\w+_INITIALIZER) \{[\s\\]*sizeof\((\w+)\)", self.header):
            facts.append(f'{{ static const {name} x = {macro}; show_bytes("{macro}", x); }}')
        for function in re.findall(r"\b(p?nccl[A-Z]\w+)\(", self.header):
            if "ResetDebugInit" not in function:
                facts.append(f"SHOW(typeid({function}).name())")

        theirs = output_of(facts, "nccl.h", wheels.HEADERS)
        self.assertGreater(len(theirs), 350)
        for cuda in [], wheels.CUDA_HEADERS:
            self.assertEqual(output_of(facts, "nccl.h", [*self.ours, *cuda]), theirs)

    def test_collrs_h_has_nvidias_layouts(self) -> None:
        host = without_comments(wheels.INCLUDE / "nccl_device/host.h")
        known, facts = structs(self.header + host), []
        for name in "ncclUniqueId", "ncclConfig_t", "ncclCollConfig_t", "ncclCommProperties_t":
            facts += layout(name, known[name])
        theirs = output_of(facts, "nccl_device/host.h", wheels.HEADERS)
        ours = output_of([f.replace("nccl", "collrs") for f in facts], "collrs.h", [*self.ours])
        self.assertEqual([line.replace("collrs", "nccl") for line in ours], theirs)
