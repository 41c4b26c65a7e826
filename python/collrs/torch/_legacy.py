"""The backend as a whole process group, for the versions of torch that need one."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._backend import CPU, Backend, adopt_shrunk_groups, register
from ._member import Member
from ._operations import NAME, Operations
from ._tools import untraced


def _with_defaults(operation: Any, options: type) -> Any:
    """Python's callers reach this class directly, and some give no options."""
    count = operation.__code__.co_argcount - 1

    def call(self: Operations, *arguments: Any, opts: Any = None) -> Any:
        if len(arguments) < count:
            arguments = (*arguments, opts or options())
        return operation(self, *arguments)

    return call


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


_c10d = torch._C._distributed_c10d


@untraced
class ProcessGroup(Operations, dist.ProcessGroup):
    _is_dispatched = False
    _device_types = (CPU,)
    supports_coalescing = False
    supports_splitting = supports_shrinking = supports_reconfigure = True

    def __init__(self, member: Member) -> None:
        dist.ProcessGroup.__init__(self, member.rank, member.size)
        self._attach(member)
        self._name = self._description = ""
        if torch.__version__ >= (2, 14):
            # For C++, which looks for a group's backend.
            register(Backend(member), self)

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        """Never "gloo": DDP would look for Gloo's class behind that name."""
        return NAME

    def getRank(self) -> int:
        return self._member.rank

    def getSize(self) -> int:
        return self._member.size

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._member.store

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        name = group_name or f"{self._name}:split:{ranks}"
        about = group_desc or f"{self._description}:split"
        store = dist.PrefixStore(f"{name}/", self._member.store)
        member = self._membership.split(store, ranks, name, about, timeout or self._member.timeout)
        if member is None:
            return None
        group = ProcessGroup(member)
        group._name, group._description = name, about
        return group

    def shrink(self, excluded: list[int], flags: int = 0, opts: Any = None) -> "ProcessGroup":
        adopt_shrunk_groups()
        return ProcessGroup(self._membership.shrink(excluded, flags, opts))

    def _as_group(self, store: dist.Store) -> "ProcessGroup":
        return self

    def _renumber(self) -> None:
        """Torch asks `getRank` and `getSize` each time."""

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.end_coalescing()

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Any:
        """As torch's, this also takes a bare tensor, and an operator."""
        if not isinstance(opts, _c10d.AllreduceOptions):
            op, opts = opts if op is None else op, _c10d.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        return Operations.allreduce(self, _listed(tensors), opts)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Any:
        """As torch's, this also takes a bare tensor, and a root."""
        if not isinstance(opts, _c10d.BroadcastOptions):
            root, opts = opts or root, _c10d.BroadcastOptions()
            opts.rootRank = root
        return Operations.broadcast(self, _listed(tensors), opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """As torch's, this needs no timeout. Lightning gives none."""
        opts = _c10d.BarrierOptions() if timeout is None else timeout
        Operations.monitored_barrier(self, opts, wait_all_ranks)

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
