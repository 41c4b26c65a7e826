/* What the test driver exports beyond CUDA's names. */
#ifndef CONTROL_H
#define CONTROL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The marker: no real driver has this symbol. */
extern const int fakeCudaMarker;

/* A counter of this process, or 0 if nothing has been counted under that name:
 *   an entry point's name      its calls
 *   library.calls              all calls that came from libcollrs
 *   library.foreign_calls      those made on a thread of the library's own, other than an init's
 *   bytes.htod, .dtoh, .dtod   bytes copied so far
 *   kernels, kernels.cluster   kernels run, and those with clusters; kernels.grid is the last grid
 *   live.device, live.pinned   bytes now allocated; live.mapped and live.registered likewise
 *   live.streams, live.events, live.modules, live.handles, live.retains
 *   complaints                 calls whose effect on a real driver is undefined */
long long fakeCudaCounter(const char *name);

/* After `skip` more calls of the entry point, the next `count` return `code` and do nothing. */
void fakeCudaFail(const char *entry_point, int code, int skip, int count);

/* Allocates device memory at pages that nothing maps. A real driver may choose any such pages, and
 * so those of a host buffer that has just been freed. Returns a CUresult. */
int fakeCudaAllocateAt(void *address, size_t size);

#ifdef __cplusplus
}
#endif
#endif
