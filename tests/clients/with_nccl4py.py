"""nccl4py's bindings, on NumPy's memory."""

import numpy as np
from job import COUNT, RANK, SIZE, TOTAL, finish, share_id
from nccl.bindings import nccl

ids = bytearray(share_id(lambda: bytes(nccl.get_unique_id())))
comm = nccl.comm_init_rank_scalable(SIZE, RANK, 1, ids, 0)

properties, world = nccl.comm_query_properties(comm), nccl.team_world(comm)
assert (properties.rank, properties.n_ranks, properties.n_lsa_teams) == (RANK, SIZE, SIZE)
assert not properties.device_api_support and not properties.host_rma_support
assert (world.rank, world.n_ranks) == (RANK, SIZE)
assert nccl.comm_mem_stats(comm, nccl.CommMemStat.GpuMemTotal) > 0

steps = np.arange(COUNT, dtype=np.float32)
data = steps * (RANK + 1)
address = data.ctypes.data
nccl.all_reduce(address, address, COUNT, nccl.DataType.Float32, nccl.RedOp.Sum, comm, 0)
assert (data == steps * TOTAL).all()

sent, received = np.arange(SIZE, dtype=np.int32) + 10 * RANK, np.zeros(SIZE, np.int32)
nccl.allto_all(sent.ctypes.data, received.ctypes.data, 1, nccl.DataType.Int32, comm, 0)
assert received.tolist() == [10 * peer + RANK for peer in range(SIZE)]

nccl.comm_destroy(comm)
finish()
