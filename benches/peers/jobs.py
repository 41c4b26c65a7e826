"""Starts `collrs timer` as a job of one library, on a private network, and reads what it prints."""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WITH_HOSTS = ROOT / "benches/hosts/with-hosts"
ON_HOST = ROOT / "benches/hosts/on-host"

FURTHER_PEERS = ["ucc", "oneccl"]
LINK_MBIT = 500
GIGABIT = 1000
JOB_LIMIT_SECONDS = 300

Record = dict[str, Any]


class JobError(Exception):
    """A job could not start, failed or hung."""


class Layout(Enum):
    """Where the ranks run, and what joins them."""

    PINNED = auto()  # a core each; shared memory
    PINNED_TCP = auto()  # a core each; TCP on loopback
    PINNED_FABRIC = auto()  # a core each; libfabric's tcp provider on loopback
    TWO_CORES = auto()  # all on two cores; shared memory
    HOSTS = auto()  # a host each; TCP on limited links
    PINNED_HOSTS = auto()  # a host and a core each; TCP on links that only the cores limit
    GIGABIT = auto()  # a host each, with one link of 1 Gbit/s
    TWO_GIGABIT = auto()  # a host each, with two such links


# What `with-hosts` is told of each layout that has hosts.
NETWORKS = {
    Layout.HOSTS: {"RATE": f"{LINK_MBIT}mbit"},
    Layout.PINNED_HOSTS: {},
    Layout.GIGABIT: {"RATE": f"{GIGABIT}mbit"},
    Layout.TWO_GIGABIT: {"RATE": f"{GIGABIT}mbit", "LINKS": "2"},
}


@dataclass(frozen=True)
class Variant:
    """A column of a table: a library, with settings."""

    name: str
    library: str
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Runner:
    """Runs jobs, and notes the libraries' versions."""

    command: Path
    peers: Path
    library_dir: Path
    collrs_environment: dict[str, str]
    versions: dict[str, str] = field(default_factory=dict)

    def run(self, variant: Variant, layout: Layout, ranks: int, words: list[str]) -> list[Record]:
        """The records that the timer prints, given `words` as its arguments."""
        timer = [str(self.command), "timer", "--library", self._library(variant.library)]
        launcher, environment = self._launcher(variant.library, layout, ranks)
        # A setting left in the user's shell would change the figures unseen.
        inherited = {name: os.environ.get(name, "/") for name in ["PATH", "HOME"]}
        environment = inherited | environment | variant.environment
        if layout is Layout.TWO_CORES:
            cpus = sorted(os.sched_getaffinity(0))[:2]
            launcher = ["taskset", "-c", ",".join(map(str, cpus)), *launcher]
        # Open MPI takes libfabric only on an interface that is not loopback, though it stays local.
        hosts = ranks if layout in NETWORKS else int(layout is Layout.PINNED_FABRIC)
        command = [str(WITH_HOSTS), str(hosts), *launcher, *timer, *words]
        try:
            done = subprocess.run(
                command,
                env=environment | NETWORKS.get(layout, {}),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=JOB_LIMIT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise JobError(f"{variant.name} hung: {shlex.join(command)}") from None
        records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode != 0 or not records:
            output = done.stdout[-1000:] + done.stderr
            raise JobError(f"{variant.name} failed: {shlex.join(command)}\n{output}")
        self.versions[variant.library] = " ".join(records.pop()["version"].split())
        return records

    def _library(self, library: str) -> str:
        """What the timer loads. A peer is installed, and its adapter built, on first use."""
        if library == "collrs":
            return "libcollrs.so"
        adapter = str(self.peers / f"{'openmpi' if library == 'ucc' else library}.so")
        make = ["make", "--silent", "-C", str(ROOT), f"PEERS={self.peers}", adapter]
        if library not in self.versions and subprocess.run(make, check=False).returncode:
            raise JobError(f"cannot build {adapter}")
        return adapter

    def _launcher(
        self, library: str, layout: Layout, ranks: int
    ) -> tuple[list[str], dict[str, str]]:
        if library == "collrs":
            return self._collrs(layout, ranks)
        if library in ("openmpi", "ucc"):
            command = [str(self.peers / "openmpi/bin/mpirun"), *open_mpi_options(layout, ranks)]
            if library == "openmpi":
                return command, {}
            ucc = shlex.split("--mca coll_ucc_enable 1 --mca coll_ucc_priority 100")
            return command + ucc, {"UCX_TLS": "sm,self"}
        prefix = self.peers / ("mpich" if library == "mpich" else "impi")
        command = [str(prefix / "bin/mpiexec.hydra"), "-n", str(ranks)]
        if library == "mpich":
            return [*command, "-bind-to", "core"], {"UCX_TLS": "sm,self"}
        environment = {
            "I_MPI_FABRICS": "shm",
            "I_MPI_ROOT": str(prefix),
            "I_MPI_PIN_DOMAIN": "core",
            "I_MPI_PIN_ORDER": "compact",
            "PATH": f"{prefix / 'bin'}:{os.environ['PATH']}",
        }
        if library == "oneccl":
            # There is no core to spare for its worker thread, so the caller makes the progress.
            environment |= {"CCL_WORKER_OFFLOAD": "0", "CCL_ATL_TRANSPORT": "mpi"}
            environment["CCL_KVS_IFACE"] = "lo"
        return command, environment

    def _collrs(self, layout: Layout, ranks: int) -> tuple[list[str], dict[str, str]]:
        command = [str(self.command), "run", "-n", str(ranks)]
        environment = {"LD_LIBRARY_PATH": str(self.library_dir)}
        if layout in (Layout.PINNED, Layout.PINNED_TCP, Layout.PINNED_FABRIC, Layout.PINNED_HOSTS):
            command.append("--bind")
        if layout is Layout.PINNED_TCP:
            environment["COLLRS_TRANSPORT"] = "tcp"
        if layout is Layout.PINNED_FABRIC:
            environment |= {"COLLRS_TRANSPORT": "rdma", "FI_PROVIDER": "tcp"}
        if layout in NETWORKS:
            command += ["sh", "-c", 'exec "$0" --exec h$((COLLRS_RANK + 1)) "$@"', str(ON_HOST)]
            environment["COLLRS_COMM_ID"] = "h1:20000"
        return command, environment | self.collrs_environment


def open_mpi_options(layout: Layout, ranks: int) -> list[str]:
    crowded = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    tcp = "--mca btl self,tcp --mca btl_tcp_if_include"
    hosts = ",".join(f"h{host + 1}" for host in range(ranks))
    apart = (
        f"--host {hosts} --leave-session-attached --mca plm_rsh_agent {shlex.quote(str(ON_HOST))}"
    )
    # Each host would bind its one rank to its first core, and all have the same cores.
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    own = f"$(echo {cpus} | cut -d, -f$((OMPI_COMM_WORLD_RANK + 1)))"
    pin = shlex.join(["sh", "-c", f'exec taskset -c {own} "$0" "$@"'])
    options = {
        Layout.PINNED: "--mca btl self,sm --bind-to core",
        Layout.PINNED_TCP: f"{tcp} lo --bind-to core",
        Layout.PINNED_FABRIC: "--mca mtl ofi --mca mtl_ofi_provider_include tcp -x FI_PROVIDER=tcp "
        "--mca btl self --bind-to core",
        Layout.TWO_CORES: f"--mca btl self,sm {crowded}",
        Layout.HOSTS: f"{tcp} eth0 {crowded} {apart}",
        Layout.PINNED_HOSTS: f"{tcp} eth0 --bind-to none {apart} {pin}",
    }
    pml = "cm" if layout is Layout.PINNED_FABRIC else "ob1"
    return shlex.split(f"--allow-run-as-root -n {ranks} --mca pml {pml} {options[layout]}")
