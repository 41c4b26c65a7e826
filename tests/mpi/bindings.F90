! Collectives from Fortran. BINDING is 1 for mpif.h, 2 for the module mpi and 3 for mpi_f08.
program bindings
#if BINDING == 2
  use mpi
#elif BINDING == 3
  use mpi_f08
#endif
  implicit none
#if BINDING == 1
  include 'mpif.h'
#endif
  integer :: rank, error, ranks(2), own(1)
  double precision :: total(2), best(2)
  logical :: found(1)
  integer, asynchronous :: many(1024)
#if BINDING == 3
  type(MPI_Request) :: request
#else
  integer :: request
#endif

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  total = rank + 1
  best = [dble(5 - rank), dble(rank)]
  found = rank == 1
  own = rank
  call MPI_Allreduce(MPI_IN_PLACE, total, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Allreduce(MPI_IN_PLACE, best, 1, MPI_2DOUBLE_PRECISION, MPI_MINLOC, MPI_COMM_WORLD, error)
  call MPI_Allreduce(MPI_IN_PLACE, found, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  call MPI_Allgather(own, 1, MPI_INTEGER, ranks, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (any(total /= 3) .or. any(best /= [4, 1]) .or. .not. found(1) .or. any(ranks /= [0, 1])) error stop
  many = rank + 1
  call MPI_Iallreduce(MPI_IN_PLACE, many, 1024, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  if (any(many /= 3)) error stop
  call MPI_Finalize(error)
end program
