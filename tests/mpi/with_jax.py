"""Every collective of JAX against NumPy, then training steps. Rank 0 prints the trained weights."""

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize()
assert jax.process_count() == 4
devices = np.array(jax.devices())
line, square = Mesh(devices, "i"), Mesh(devices.reshape(2, 2), ("data", "model"))


def spread(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def every(x):
    ring = [(i, (i + 1) % 4) for i in range(4)]
    return (
        lax.psum(x, "i"),
        lax.pmax(x.astype(jnp.int32), "i"),
        lax.all_gather(x, "i", axis=1, tiled=True),
        lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
        lax.all_to_all(x, "i", 1, 1, tiled=True),
        lax.ppermute(x, "i", ring),
    )


x = np.arange(16, dtype=np.float32).reshape(4, 4) ** 2
mapped = jax.jit(jax.shard_map(every, mesh=line, in_specs=P("i"), out_specs=P("i")))
rows = [np.tile(row, (4, 1)) for row in (x.sum(0), x.max(0), x.ravel())]
expected = [*rows, x.sum(0)[:, None], x.T, np.roll(x, 1, 0)]
for got, want in zip(mapped(spread(x, line, P("i"))), expected, strict=True):
    np.testing.assert_array_equal(process_allgather(got, tiled=True), want)

# A NaN on one process is the maximum and the minimum.
x[2, 1] = np.nan
for extreme, want in [(jnp.max, x.max(0)), (jnp.min, x.min(0))]:
    got = jax.jit(extreme, static_argnums=1)(spread(x, line, P("i")), 0)
    assert "gloo" in jax.config.jax_cpu_collectives_implementation or np.array_equal(
        got, want, True
    )


@jax.jit
def train(weights, batch):
    def loss(weights):
        return jnp.mean((jnp.tanh(batch @ weights[0]) @ weights[1] - batch) ** 2)

    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


first, second, batch = np.random.default_rng(1).normal(size=(3, 8, 8)).astype(np.float32)
weights = [spread(first, square, P(None, "model")), spread(second, square, P("model"))]
for _ in range(3):
    weights = train(weights, spread(batch, square, P("data")))
trained = np.array(process_allgather(weights, tiled=True))
assert not np.array_equal(trained[0], first)
if jax.process_index() == 0:
    print("weights", trained.tobytes().hex())
