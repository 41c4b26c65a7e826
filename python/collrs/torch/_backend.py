"""The object that torch gets: a backend, or for older versions a whole process group."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator
from .._errors import ArgumentError
from .._tensors import zeros
from ._operations import NAME, Operations
from ._store import join
from ._work import Work


class Backend(Operations, c10d.Backend):
    def __init__(self, comm: Communicator, timeout: timedelta, name: str) -> None:
        c10d.Backend.__init__(self, comm.rank, comm.size)
        self._options = c10d.Backend.Options(name, timeout)
        self._backend_name = name
        self._attach(comm, timeout)

    def getBackendName(self) -> str:
        return self._backend_name

    def supports_tensor_alloc(self, device: object) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: object) -> torch.Tensor:
        """Where DDP and FSDP keep their buffers, if they are told to ask."""
        return zeros(size, dtype)

    @property
    def options(self) -> Any:
        self._options._timeout = self._timeout
        return self._options


def _suits_backend(options: Any) -> bool:
    """Whether torch can take a backend in Python, and either passes on all that its `Work` says, or
    has another backend for this group, which a process group of ours would displace."""
    if torch.__version__ < (2, 14):
        return False
    passes_on: bool = dist.Work.is_completed(Work(None, []))
    return passes_on or options.process_group._get_backend_name() != "custom"


def create(options: Any, backend_options: object, name: str = NAME) -> Operations:
    """What `init_process_group` and `new_group` call, on the group's members.

    `options` is torch's `_DistributedBackendOptions`, and `name` is the backend that the program
    asked for.
    """
    label = f"torch/{options.group_id}"
    comm = join(options.store, options.group_rank, options.group_size, options.timeout, label)
    if _suits_backend(options):
        return Backend(comm, options.timeout, name)
    from ._legacy import ProcessGroup

    group = ProcessGroup(comm, options.timeout, name)
    if torch.__version__ >= (2, 14):
        # For C++, which looks for a group's backend.
        kind = dist.ProcessGroup.BackendType.CUSTOM
        group._register_backend(torch.device("cpu"), kind, Backend(comm, options.timeout, name))
        group._set_default_backend(kind)
    return group


def communicator(group: "dist.ProcessGroup | None" = None) -> Communicator:
    """The communicator behind a group, by default the world: for its statistics, say."""
    found: Any = group or dist.distributed_c10d._get_default_group()
    if not isinstance(found, Operations) and torch.device("cpu") in found._device_types:
        found = found._get_backend(torch.device("cpu"))
        found = getattr(found, "wrapped_pg", found)
    if not isinstance(found, Operations):
        raise ArgumentError("the group does not use collrs for CPU tensors")
    return found._comm
