"""The two versions of libfabric, and its own ping-pong."""

import os
import shlex
import subprocess
import sysconfig

from jobs import JOB_LIMIT_SECONDS, ROOT, WITH_HOSTS, JobError, Record, Runner, Variant

FABRIC = ROOT / "build/fabric"
LIBRARIES = {
    "1.17": FABRIC / "debian/usr/lib" / sysconfig.get_config_var("MULTIARCH"),
    "2": FABRIC / "conda/lib",
}


def collrs_on(runner: Runner, version: str, name: str) -> Variant:
    """collrs with that version of libfabric, which is installed on first use."""
    targets = [f"build/fabric/{source}/installed" for source in ["debian", "conda"]]
    if subprocess.run(["make", "--silent", "-C", ROOT, *targets], check=False).returncode:
        raise JobError("cannot install libfabric")
    path = f"{runner.library_dir}:{LIBRARIES[version]}"
    return Variant(name, "collrs", {"LD_LIBRARY_PATH": path})


def fi_pingpong(version: str, size: int, seconds: float) -> Record:
    """Its mean time one way, over enough trips to take about `seconds` and hide the connection."""
    trips = max(100, int(seconds / (10e-6 + size / 2e9)))
    program = [str(FABRIC / "debian/usr/bin/fi_pingpong"), *shlex.split("-p tcp -e rdm -d lo")]
    command = shlex.join([*program, "-S", str(size), "-I", str(trips)])
    first, second = sorted(os.sched_getaffinity(0))[:2]
    script = f"""taskset -c {first} {command} >/dev/null &
        until ss -Htln sport 47592 | grep -q . || ! kill -0 $!; do sleep 0.02; done
        taskset -c {second} {command} 127.0.0.1"""
    done = subprocess.run(
        [WITH_HOSTS, "0", "sh", "-c", script],
        env={"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(LIBRARIES[version])},
        capture_output=True,
        text=True,
        timeout=JOB_LIMIT_SECONDS,
        check=False,
    )
    if done.returncode != 0:
        raise JobError(f"fi_pingpong failed:\n{done.stdout}{done.stderr}")
    return {"operation": "ping-pong", "size": size, "microseconds": float(done.stdout.split()[-2])}
