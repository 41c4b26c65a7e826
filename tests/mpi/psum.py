"""Prints the microseconds of a psum of each size, in a compiled loop: the median of five."""

import statistics
import time

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), "i")

# A loop must last much longer than the ranks take to start it together.
is_gloo = jax.config.jax_cpu_collectives_implementation == "gloo"
for size, calls in [(4, 1000 if is_gloo else 100_000), (1 << 20, 50), (1 << 24, 10)]:

    def loop(x, calls=calls):
        return lax.fori_loop(0, calls, lambda _, x: lax.psum(x, "i"), x)

    timed = jax.jit(
        jax.shard_map(loop, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    )
    zeros = np.zeros(size // 4 * mesh.size, np.float32)
    x = jax.make_array_from_callback(zeros.shape, NamedSharding(mesh, P("i")), zeros.__getitem__)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        timed(x).block_until_ready()
        times.append((time.perf_counter() - began) / calls * 1e6)
    if jax.process_index() == 0:
        print("psum", size, statistics.median(times[1:]))
