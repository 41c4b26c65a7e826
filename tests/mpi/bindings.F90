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
  integer :: rank, error, ranks(2), own(1), way, done, which(1)
  double precision :: total(2), best(2)
  logical :: found(1), flag = .false.
  integer, asynchronous :: many(1024)
#if BINDING == 3
  type(MPI_Request) :: requests(1)
  type(MPI_Status) :: status
#else
  integer :: requests(1), status(MPI_STATUS_SIZE)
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
  ! A call that did not reach the layer would never complete the request.
  do way = 1, 9
    many = rank + 1
    call MPI_Iallreduce(MPI_IN_PLACE, many, 1024, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, requests(1), error)
    do while (requests(1) /= MPI_REQUEST_NULL)
      if (way == 1) call MPI_Wait(requests(1), MPI_STATUS_IGNORE, error)
      if (way == 2) call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE, error)
      if (way == 3) call MPI_Waitany(1, requests, done, MPI_STATUS_IGNORE, error)
      if (way == 4) call MPI_Waitsome(1, requests, done, which, MPI_STATUSES_IGNORE, error)
      if (way == 5) call MPI_Test(requests(1), flag, MPI_STATUS_IGNORE, error)
      if (way == 6) call MPI_Testall(1, requests, flag, MPI_STATUSES_IGNORE, error)
      if (way == 7) call MPI_Testany(1, requests, done, flag, MPI_STATUS_IGNORE, error)
      if (way == 8) call MPI_Testsome(1, requests, done, which, MPI_STATUSES_IGNORE, error)
      if (way == 9) call MPI_Request_get_status(requests(1), flag, status, error)
      if (way == 9 .and. flag) call MPI_Wait(requests(1), status, error)
    end do
    if (any(many /= 3)) error stop
  end do
  call MPI_Finalize(error)
end program
