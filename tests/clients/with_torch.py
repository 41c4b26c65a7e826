"""A CUDA build of PyTorch. Its own collectives need a GPU, so the allreduce goes by the soname."""

import ctypes

import torch
from job import COUNT, RANK, SIZE, TOTAL, finish, share_id

FLOAT32, SUM = 7, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


assert torch.distributed.is_nccl_available()
# torch asks the library for this id, which only collrs's init accepts.
unique_id = UniqueId.from_buffer_copy(share_id(torch.cuda.nccl.unique_id))

nccl, comm = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
assert nccl.ncclCommInitRank(ctypes.byref(comm), SIZE, unique_id, RANK) == 0
steps = torch.arange(COUNT, dtype=torch.float32)
data = steps * (RANK + 1)
address = ctypes.c_void_p(data.data_ptr())
assert nccl.ncclAllReduce(address, address, ctypes.c_size_t(COUNT), FLOAT32, SUM, comm, None) == 0
assert torch.equal(data, steps * TOTAL)
assert nccl.ncclCommDestroy(comm) == 0
finish()
