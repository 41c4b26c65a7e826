"""The backend as a whole process group, for the versions of torch that need one."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._communicator import Communicator
from ._operations import Operations


def _with_defaults(operation: Any, options: type) -> Any:
    """Python's callers reach this class directly, and some give no options."""
    count = operation.__code__.co_argcount - 1

    def call(self: Operations, *arguments: Any, opts: Any = None) -> Any:
        if len(arguments) < count:
            arguments = (*arguments, opts or options())
        return operation(self, *arguments)

    return call


_c10d = torch._C._distributed_c10d


class ProcessGroup(Operations, dist.ProcessGroup):
    _may_omit_work = False
    _device_types = (torch.device("cpu"),)
    supports_coalescing = supports_splitting = False

    def __init__(self, comm: Communicator, timeout: timedelta, name: str) -> None:
        dist.ProcessGroup.__init__(self, comm.rank, comm.size)
        self._attach(comm, timeout)
        self._backend_name = name
        self._name = self._description = ""

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return self._backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.end_coalescing()

    allreduce = _with_defaults(Operations.allreduce, _c10d.AllreduceOptions)
    broadcast = _with_defaults(Operations.broadcast, _c10d.BroadcastOptions)
    barrier = _with_defaults(Operations.barrier, _c10d.BarrierOptions)
    allgather = _with_defaults(Operations.allgather, _c10d.AllgatherOptions)
    allgather_coalesced = _with_defaults(Operations.allgather_coalesced, _c10d.AllgatherOptions)

    # The names before 2.13.
    _allgather_base = Operations.all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _with_defaults(
        Operations.all_gather_single_coalesced, _c10d.AllgatherOptions
    )
    _reduce_scatter_base = Operations.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Operations.reduce_scatter_single_coalesced
    alltoall_base = Operations.all_to_all_single
