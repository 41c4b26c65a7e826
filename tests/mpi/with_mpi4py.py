"""mpi4py's collectives on buffers and on objects."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
values = array("d", [world.rank + 1.0] * 3)
world.Allreduce(MPI.IN_PLACE, values)
assert list(values) == [3.0] * 3
gathered = array("i", [0] * 3)
world.Allgatherv(array("i", [world.rank + 7] * (world.rank + 1)), [gathered, [1, 2]])
assert list(gathered) == [7, 8, 8]
assert world.alltoall([(world.rank, 0), (world.rank, 1)]) == [(0, world.rank), (1, world.rank)]
assert world.scan(1) == world.rank + 1
many = array("i", [world.rank + 1] * 1024)
MPI.Request.Waitall([world.Iallreduce(MPI.IN_PLACE, many)])
assert set(many) == {3}
