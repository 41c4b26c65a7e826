"""MPI and JAX programs on collrs. Every test counts the calls that were taken."""

import gzip
import math
import re
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))
import programs
from programs import EVERY_MPI, HERE, PEERS, build, folder, job, run, total


def case(mpi, name, ranks=2, **options):
    return job(mpi, ranks, build("cases.c", mpi), name, **options)


def library(name, source):
    path = folder() / name
    path.with_suffix(".c").write_text(source)
    run("cc", "-shared", "-fPIC", "-w", "-o", path, path.with_suffix(".c"))
    return path


def older_modules(include):
    """Copies Fortran modules, with the format's version of this gfortran, which refuses any other.
    GCC 15 raised the version for a type that MPI does not use."""
    copies = folder()
    (copies / "own.f90").write_text("module own\nend module\n")
    run("gfortran", "-c", "own.f90", cwd=copies)
    version = gzip.decompress((copies / "own.mod").read_bytes()).partition(b"\n")[0]
    for module in include.glob("*mpi*.mod"):
        body = gzip.decompress(module.read_bytes()).partition(b"\n")[2]
        (copies / module.name).write_bytes(gzip.compress(version + b"\n" + body, 1))
    return copies


class Layer(unittest.TestCase):
    def check_every_mpi(self, check):
        for mpi in EVERY_MPI:
            with self.subTest(mpi):
                check(mpi)

    def check_random(self, mpi, ranks, seed, steps):
        # Intel MPI alone differs from Open MPI alone in an allgather of derived types.
        reference = "openmpi" if mpi == "impi" else mpi
        files, arguments = folder(), [str(seed), str(steps)]
        # From three ranks up, Open MPI's tuned allgatherv hangs if their types differ.
        alone = {"layer": False} | ({"OMPI_MCA_coll": "^tuned,han"} if ranks > 2 else {})
        job(reference, ranks, build("random.c", reference), *arguments, files / "alone", **alone)
        output, counts = job(mpi, ranks, build("random.c", mpi), *arguments, files / "layer")
        if mpi == "openmpi":
            # Calls that are not counted are passed on by a shorter way, which must agree.
            odd = ["sh", "-c", '[ $OMPI_COMM_WORLD_RANK = 1 ] || COLLRS_STATS=; exec "$@"', "sh"]
            job(mpi, ranks, build("random.c", mpi), *arguments, files / "layer", before=odd)
        for rank in range(ranks):
            alone, ours = ((files / f"{it}.{rank}").read_text() for it in ("alone", "layer"))
            for want, got in zip(alone.splitlines(), ours.splitlines(), strict=True):
                if rounded := re.match(r"\d+ \S+ f(32|64)( |$)", want):
                    limit = 1e-5 if rounded[1] == "32" else 1e-13
                    for a, b in zip(want.split()[3:], got.split()[3:], strict=True):
                        self.assertTrue(math.isclose(float(a), float(b), abs_tol=limit * 10), want)
                else:
                    self.assertEqual(want, got, f"rank {rank}")
        taken = total(counts, "mpi-taken-")
        reasons = ("new-communicator", "one-rank", "small")
        excused = sum(total(counts, "mpi-passed", reason) for reason in reasons)
        self.assertGreater(total(counts, "mpi-taken-I"), 0)
        self.assertIn(f"calls {steps}", output)
        self.assertEqual(taken + excused, steps * ranks, counts)
        self.assertGreater(taken, 0.7 * steps * ranks)

    def test_random_programs_match_the_mpi_alone(self):
        self.check_every_mpi(lambda mpi: self.check_random(mpi, 2, EVERY_MPI.index(mpi), 600))
        for ranks in (3, 5):
            self.check_random("openmpi", ranks, ranks, 200)

    def test_pending_messages_keep_moving(self):
        def check(mpi):
            self.assertEqual(case(mpi, "progress")[1]["mpi-taken-Allreduce"], 4)

        self.check_every_mpi(check)

    def test_messages_move_in_calls_that_never_wait(self):
        self.check_every_mpi(
            lambda mpi: self.assertIn("mpi-taken-Allreduce", case(mpi, "polling")[1])
        )

    def test_a_long_wait_sleeps(self):
        shares = re.findall(r"share (\S+)", case("mpich", "asleep")[0])
        self.assertEqual([float(share) < 0.05 for share in shares], [True] * 3, shares)

    def test_a_sleeping_rank_wakes_for_a_stream_of_messages(self):
        """At one for each nap, they would take 8 ms each."""

        def check(mpi):
            times = re.findall(r"each (\S+)", case(mpi, "needed")[0])
            self.assertEqual([float(time) < 4e-3 for time in times], [True, True], times)

        self.check_every_mpi(check)

    def test_requests(self):
        def check(mpi):
            _, counts = case(mpi, "started")
            self.assertEqual((counts["mpi-taken-Ibcast"], counts["mpi-taken-Iallreduce"]), (2, 598))

        self.check_every_mpi(check)

    def test_a_callback_may_use_a_communicator_that_is_being_freed(self):
        def check(mpi):
            self.assertEqual(case(mpi, "callbacks")[1]["mpi-passed-on-Allreduce-being-freed"], 8)

        self.check_every_mpi(check)

    def test_sessions(self):
        for mpi in ("openmpi", "mpich"):
            with self.subTest(mpi):
                self.assertEqual(case(mpi, "in_a_session")[1]["mpi-taken-Allreduce"], 4)
                self.assertEqual(case(mpi, "only_a_session")[0].count("sessions alone"), 1)

    def test_unusual_arguments(self):
        def check(mpi):
            self.assertEqual(total(case(mpi, "unusual")[1], "mpi-taken-"), 36)

        self.check_every_mpi(check)

    def test_large_forms_on_an_mpi_that_lacks_them(self):
        self.assertEqual(total(case("openmpi", "large")[1], "mpi-taken-"), 12)
        self.assertEqual(total(case("openmpi", "large", COLLRS_MPI="off")[1], "mpi-passed"), 12)

    def test_a_mismatch_in_a_communicators_first_call_is_named(self):
        with self.assertRaisesRegex(
            AssertionError, "(?s)ended with.*MPI_(Allreduce|Barrier): .*rank"
        ):
            case("openmpi", "first")

    def test_floats_follow_the_tree(self):
        self.assertEqual(case("openmpi", "bits", 3)[1]["mpi-taken-Allreduce"], 15)

    def test_short_lived_communicators_share_one_of_ours(self):
        def check(mpi):
            _, counts = case(mpi, "communicators")
            self.assertEqual(counts["mpi-taken-Allreduce"], 12000)

        self.check_every_mpi(check)

    def test_after_many_others_a_communicator_must_be_busy(self):
        _, counts = case("openmpi", "many")
        self.assertEqual(counts["mpi-taken-Allreduce"], 2 * (1024 + 1))
        self.assertEqual(counts["mpi-passed-on-Allreduce-new-communicator"], 2 * (5 + 2047))

    def test_threads(self):
        def check(mpi):
            self.assertEqual(case(mpi, "threads")[1]["mpi-taken-Allreduce"], 180)

        self.check_every_mpi(check)

    def test_calls_that_are_passed_on_are_counted_with_their_reasons(self):
        reasons = ["operator", "type", "one-rank", "intercommunicator"]
        names = [f"Allreduce-{reason}" for reason in reasons]
        names += ["Scan-routine", "Ibarrier-routine", "Bcast-invalid-argument"]

        def check(mpi):
            _, counts = case(mpi, "passed")
            self.assertEqual([counts[f"mpi-passed-on-{name}"] for name in names], [2] * len(names))
            self.assertEqual(counts["allreduce-calls"], 2)
            # Calls that are not counted take a shorter way.
            case(mpi, "passed", COLLRS_STATS="")

        self.check_every_mpi(check)

    def test_a_mismatch_reaches_the_error_handler(self):
        def check(mpi):
            output, counts = case(mpi, "handler")
            self.assertEqual(len(re.findall("handled: .*MPI_Allreduce: .*rank", output)), 2, output)
            self.assertEqual(counts["mpi-taken-Allreduce"], 0)
            output, _ = case(mpi, "handler", STARTED=1)
            self.assertEqual(len(re.findall("handled: .*Iallreduce: .*rank", output)), 2, output)
            with self.assertRaisesRegex(AssertionError, "(?s)ended with.*MPI_Allreduce: .*rank"):
                case(mpi, "fatal")

        self.check_every_mpi(check)

    def test_a_failed_request_alone_gets_its_error(self):
        def check(mpi):
            self.assertEqual(case(mpi, "failed")[1]["mpi-taken-Iallreduce"], 16)

        self.check_every_mpi(check)

    def test_abort_gives_its_status(self):
        case("openmpi", "aborted", status=42)

    def test_a_late_rank_is_named(self):
        for name in ("late", "late_at_first"):
            output, counts = case("openmpi", name, COLLRS_WARN_INTERVAL=0.5)
            self.assertRegex(output, "WARN.*rank 1")
            self.assertEqual(counts["mpi-taken-Allreduce"], 2)

    def test_a_probe_after_a_barrier_and_a_scatter_with_halos(self):
        self.check_every_mpi(
            lambda mpi: self.assertIn("mpi-taken-Scatterv", case(mpi, "habits")[1])
        )

    def test_a_wait_for_all_keeps_a_file_request_moving(self):
        self.check_every_mpi(
            lambda mpi: self.assertIn("mpi-taken-Iallreduce", case(mpi, "files")[1])
        )

    def test_hosts_stay_with_the_mpi_unless_asked(self):
        apart = ["sh", "-c", 'COLLRS_HOSTID=h$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
        for mode, name in [
            ("host", "mpi-passed-on-Allreduce-spans-hosts"),
            ("all", "mpi-taken-Allreduce"),
            ("off", "mpi-passed-on-Allreduce-off"),
        ]:
            options = {"COLLRS_MPI": mode, "COLLRS_SOCKET_IFNAME": "lo"}
            self.assertEqual(case("openmpi", "plain", before=apart, **options)[1][name], 2, mode)
        with self.assertRaisesRegex(AssertionError, "expected host, all or off"):
            case("openmpi", "plain", COLLRS_MPI="maybe")

    def test_a_gpu_driver_keeps_calls_with_the_mpi(self):
        before = ["env", f"LD_PRELOAD={library('libamdhip64.so', '')}"]
        _, counts = case("openmpi", "plain", before=before)
        self.assertEqual(counts["mpi-passed-on-Allreduce-gpu"], 2)

    def test_a_profiler_still_sees_the_calls(self):
        source = """int MPI_Allreduce(long a, long b, long c, long d, long e, long f) {
            puts("profiled"); return PMPI_Allreduce(a, b, c, d, e, f); }"""
        profiler = library("profiler.so", source)
        for order in ("{0}:{1}", "{1}:{0}"):
            preloads = order.format(profiler, programs.OUT / "libcollrs_mpi.so")
            before = ["env", f"LD_PRELOAD={preloads}"]
            output, counts = case("mpich", "plain", layer=False, before=before)
            self.assertEqual((output.count("profiled"), counts["mpi-taken-Allreduce"]), (2, 2))

    def test_an_unknown_mpi_is_left_alone(self):
        source = """int PMPI_Init() { return 0; } int MPI_Init() { return 0; }
            int PMPI_Barrier(int comm) { return comm + 1; } int MPI_Barrier() { return 0; }
            int PMPI_Get_library_version(char *text) { strcpy(text, "Other 1.0"); return 0; }"""
        mpi, main = library("libmpi.so", source), folder() / "main.c"
        main.write_text("int main() { MPI_Init(); MPI_Barrier(1); return MPI_Barrier(6); }")
        run("cc", "-w", "-o", main.with_suffix(""), main, mpi)
        output = run(programs.COLLRS, "run", "--mpi", main.with_suffix(""), status=7)
        self.assertEqual(output.count("does not know: Other 1.0"), 1, output)


class Programs(unittest.TestCase):
    def test_fortran(self):
        libraries = {
            "openmpi": ["-lmpi_usempif08", "-lmpi_usempi_ignore_tkr", "-lmpi_mpifh"],
            "mpich": ["-lmpifort", f"-I{older_modules(PEERS / 'mpich/include')}"],
            "impi": ["-lmpifort", f"-I{PEERS}/impi/include/mpi/gfortran/11.1.0"],
        }
        for mpi, flags in libraries.items():
            # Intel's mpi_f08 is only for its own compilers.
            for binding in (1, 2) if mpi == "impi" else (1, 2, 3):
                with self.subTest(mpi=mpi, binding=binding):
                    lax = ["-fallow-argument-mismatch", f"-DBINDING={binding}"]
                    _, counts = job(mpi, 2, build("bindings.F90", mpi, *lax, *flags))
                    self.assertEqual(total(counts, "mpi-taken-"), 28, counts)

    def test_mpi4py(self):
        for mpi in EVERY_MPI[:3]:
            with self.subTest(mpi):
                paths = [f"PYTHONPATH={PEERS}/mpi4py", f"LD_LIBRARY_PATH={PEERS}/{mpi}/lib"]
                program = [sys.executable, HERE / "with_mpi4py.py"]
                _, counts = job(mpi, 2, *program, before=["env", *paths])
                for name in ("Allreduce", "Allgatherv", "Alltoall", "Alltoallv", "Iallreduce"):
                    self.assertEqual(counts[f"mpi-taken-{name}"], 2, counts)

    def test_hpcc_passes_its_own_checks(self):
        report, counts = programs.hpcc(200)
        self.assertIn("Success=1", report)
        self.assertNotIn("FAILED", report)
        self.assertGreater(min(counts["alltoall-calls"], counts["allreduce-calls"]), 10)

    def test_lammps_prints_the_same_lines(self):
        (alone, _), (ours, counts) = (programs.lammps(200, layer=it) for it in (False, True))
        lines = [re.findall(r"(?m)^ *\d+ +\d.*", output) for output in (alone, ours)]
        self.assertEqual(*lines)
        self.assertGreater(len(lines[0]), 10)
        self.assertGreater(counts["allreduce-calls"], 1000)

    def test_petsc_finds_the_same_solution(self):
        (alone, _), (ours, counts) = (programs.petsc(40, layer=it) for it in (False, True))
        self.assertEqual(*(re.search("solved.*", output)[0] for output in (alone, ours)))
        self.assertGreater(counts["allreduce-calls"], 100)

    def test_jax_trains_as_on_gloo(self):
        gloo, unused = programs.jax(4, HERE / "with_jax.py", collectives="gloo")
        ours, counts = programs.jax(4, HERE / "with_jax.py")
        self.assertEqual(*(re.search("weights .*", output)[0] for output in (gloo, ours)))
        self.assertEqual(unused["allreduce-calls"], 0)
        for name in ("allreduce", "allgather", "reducescatter", "sendrecv"):
            self.assertGreater(counts[f"{name}-calls"], 0, name)

    def test_jax_refuses_a_mesh_that_repeats_some_groups(self):
        """Processes 0 and 1 skip the second mesh's split, and their third mesh's fits the others'."""
        program = """import jax, numpy as np; jax.distributed.initialize()
for order in [0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]:
    mesh = jax.sharding.Mesh(np.array(jax.devices())[order].reshape(2, 2), ("i", "j"))
    spec, ones = jax.P(("i", "j")), np.ones(4)
    x = jax.make_array_from_callback((4,), jax.NamedSharding(mesh, spec), ones.__getitem__)
    add = jax.shard_map(lambda x: jax.lax.psum(x, "j"), mesh=mesh, in_specs=spec, out_specs=spec)
    print("sum", jax.jit(add)(x).addressable_data(0), flush=True)"""
        output, _ = programs.jax(4, "-c", program, status=1)
        self.assertIn("must not repeat only some groups", output)
        self.assertEqual(set(re.findall(r"sum (\[.*?\])", output)), {"[2.]"})

    def test_jax_refuses_several_devices_in_a_process(self):
        program = """import jax; jax.distributed.initialize()
print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.ones(2)))"""
        output, _ = programs.jax(2, "-c", program, JAX_NUM_CPU_DEVICES=2, status=1)
        self.assertIn("each process must have one CPU device", output)
