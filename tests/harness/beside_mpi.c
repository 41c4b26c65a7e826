/* Joins the launcher's job with collrs before, during and after MPI's own use of the launcher. */
#include <collrs.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* This process's rank, once an allreduce has shown that the ranks are 0, 1 and 2. */
static int join(void) {
    collrsComm_t comm;
    int rank, bit = 0;
    int failed = collrsCommInitFromEnv(&comm) || collrsCommUserRank(comm, &rank);
    if (!failed) {
        bit = 1 << rank;
        failed = collrsAllReduce(&bit, &bit, 1, collrsInt32, collrsSum, comm, NULL) ||
                 collrsCommDestroy(comm);
    }
    if (failed || bit != 7) {
        fprintf(stderr, "the sum is %d: %s\n", bit, collrsGetLastError(NULL));
        exit(1);
    }
    return rank;
}

/* With an argument, the first init comes before MPI's. */
int main(int argc, char **argv) {
    (void)argv;
    int before = argc > 1 ? join() : -1, rank;
    MPI_Init(NULL, NULL);
    int during = join();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    printf("rank %d\n", rank);
    return (argc > 1 && before != rank) || during != rank || join() != rank;
}
