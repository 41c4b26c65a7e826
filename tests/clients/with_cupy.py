"""CuPy's NCCL wrapper, on NumPy's memory."""

import numpy as np
from cupy.cuda import nccl
from job import COUNT, RANK, SIZE, TOTAL, finish, share_id

comm = nccl.NcclCommunicator(SIZE, share_id(nccl.get_unique_id), RANK)
assert (comm.rank_id(), comm.size(), comm.device_id()) == (RANK, SIZE, 0)

steps = np.arange(COUNT, dtype=np.float32)
data = steps * (RANK + 1)
comm.allReduce(data.ctypes.data, data.ctypes.data, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
assert (data == steps * TOTAL).all()

own, ranks = np.array([RANK], np.int64), np.zeros(SIZE, np.int64)
comm.allGather(own.ctypes.data, ranks.ctypes.data, 1, nccl.NCCL_INT64, 0)
assert ranks.tolist() == list(range(SIZE))

nccl.groupStart()
comm.send(own.ctypes.data, 1, nccl.NCCL_INT64, (RANK + 1) % SIZE, 0)
comm.recv(ranks.ctypes.data, 1, nccl.NCCL_INT64, (RANK - 1) % SIZE, 0)
nccl.groupEnd()
assert ranks[0] == (RANK - 1) % SIZE

comm.check_async_error()
comm.destroy()
finish()
