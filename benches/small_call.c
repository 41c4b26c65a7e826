/* Small calls for callgrind to count: see `make bench-instructions`. With the argument `exchange`
 * they are groups of an 8-byte receive and send, with `changing` allreduces of 4 to 32 bytes whose
 * size and buffers change each time, and otherwise allreduces of 32 bytes. */
#define _GNU_SOURCE
#include <collrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WARM_UP = 100, CALLS = 1000 };

static void check(collrsResult_t result) {
    if (result != collrsSuccess) {
        fprintf(stderr, "%s\n", collrsGetLastError(NULL));
        exit(1);
    }
}

static float input[64], output[64];
static unsigned made;

static collrsComm_t comm;
static int peer;

static collrsResult_t all_reduce(void) {
    return collrsAllReduce(input, output, 8, collrsFloat32, collrsSum, comm, NULL);
}

static collrsResult_t changing(void) {
    return collrsAllReduce(input + made % 53, output + made % 47, 1 + made % 8, collrsFloat32,
                           collrsSum, comm, NULL);
}

static collrsResult_t exchange(void) {
    return collrsGroupStart() | collrsRecv(output, 2, collrsFloat32, peer, comm, NULL) |
           collrsSend(input, 2, collrsFloat32, peer, comm, NULL) | collrsGroupEnd();
}

/* Only what this calls is counted. */
__attribute__((noipa)) static collrsResult_t counted_call(collrsResult_t (*call)(void)) {
    return call();
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    collrsResult_t (*call)(void) = !strcmp(name, "exchange")   ? exchange
                                   : !strcmp(name, "changing") ? changing
                                                               : all_reduce;
    int rank;
    check(collrsCommInitFromEnv(&comm));
    check(collrsCommUserRank(comm, &rank));
    peer = 1 - rank;
    for (made = 0; made < WARM_UP + CALLS; made++) {
        if (rank == 0 && made >= WARM_UP) {
            /* The peer comes first, and has not gone to sleep: no waiting or waking is counted. */
            usleep(100);
            check(counted_call(call));
        } else {
            check(call());
        }
    }
    check(collrsCommDestroy(comm));
    return 0;
}
