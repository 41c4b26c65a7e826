! gfortran sum.f90 $(pkg-config --libs collrs) && collrs run -n 4 -- ./a.out
program total
  use iso_c_binding
  implicit none
  integer(c_int), parameter :: float64 = 8, op_sum = 0

  interface
    integer(c_int) function init(comm) bind(c, name="collrsCommInitFromEnv")
      import
      type(c_ptr), intent(out) :: comm
    end function
    integer(c_int) function user_rank(comm, rank) bind(c, name="collrsCommUserRank")
      import
      type(c_ptr), value :: comm
      integer(c_int), intent(out) :: rank
    end function
    integer(c_int) function all_reduce(send, recv, count, datatype, op, comm, stream) &
        bind(c, name="collrsAllReduce")
      import
      real(c_double), intent(in) :: send(*)
      real(c_double), intent(out) :: recv(*)
      integer(c_size_t), value :: count
      integer(c_int), value :: datatype, op
      type(c_ptr), value :: comm, stream
    end function
    integer(c_int) function destroy(comm) bind(c, name="collrsCommDestroy")
      import
      type(c_ptr), value :: comm
    end function
  end interface

  type(c_ptr) :: comm
  integer(c_int) :: rank
  real(c_double) :: own(1), summed(1)

  if (init(comm) /= 0) error stop "init failed"
  if (user_rank(comm, rank) /= 0) error stop "the rank is unknown"
  own = rank + 1
  if (all_reduce(own, summed, 1_c_size_t, float64, op_sum, comm, c_null_ptr) /= 0) &
    error stop "allreduce failed"
  if (destroy(comm) /= 0) error stop "destroy failed"
  print '("rank ", i0, ": ", i0)', rank, nint(summed(1))
end program
