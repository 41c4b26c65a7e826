/* Joins the launcher's job with collrs before and during MPI's own use of the launcher. */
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

int main(void) {
    int before = join(), rank;
    /* If it spared the first init from asking the launcher, the second must ask. */
    unsetenv("COLLRS_COMM_ID");
    MPI_Init(NULL, NULL);
    int during = join();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    printf("rank %d\n", rank);
    return before != rank || during != rank;
}
