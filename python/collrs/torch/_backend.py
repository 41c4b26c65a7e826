"""The object that torch gets: a backend, or for older versions a whole process group."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator
from .._tensors import zeros
from ._errors import ArgumentError, Error, Label
from ._member import Member
from ._operations import NAME, Operations
from ._ordered import Ordered
from ._shortcut import shortcut
from ._store import join_group
from ._tools import untraced
from ._work import Combined

CPU = torch.device("cpu")
CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


@untraced
class Backend(Operations, c10d.Backend):
    supports_splitting = supports_shrinking = supports_reconfigure = True

    def __init__(self, member: Member) -> None:
        c10d.Backend.__init__(self, member.rank, member.size)
        self._options = c10d.Backend.Options(member.backend, member.timeout)
        self._attach(member)
        # A cycle would keep the backend until a collection.
        proxy: Any = weakref.proxy(self)
        general = functools.partial(Operations.allreduce, proxy)
        self.__dict__["allreduce"] = shortcut(member, general, self._finished)

    def getBackendName(self) -> str:
        return self._member.backend

    def supports_tensor_alloc(self, device: object) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: object) -> torch.Tensor:
        """Where DDP and FSDP keep their buffers, if they are told to ask."""
        return zeros(size, dtype)

    @property
    def options(self) -> Any:
        options, label = self._options, self._member.label
        options._timeout = self._member.timeout
        options.group_name, options.global_ranks_in_group = label.name, label.ranks
        return options

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "Backend | None":
        about = getattr(opts, "group_desc", "")
        member = self._membership.split(store, ranks, opts.group_name, about, opts._timeout)
        return Backend(member) if member else None

    def shrink(self, excluded: list[int], flags: int = 0, opts: Any = None) -> "Backend":
        adopt_shrunk_groups()
        return Backend(self._membership.shrink(excluded, flags, opts))

    def _as_group(self, store: dist.Store) -> dist.ProcessGroup:
        group = dist.ProcessGroup(store, *self._member.place)
        register(self, group)
        return group

    def _renumber(self) -> None:
        """A backend in C++ assigns its fields `rank_` and `size_`, which all of torch reads. Python
        is given no setter, so this finds them in a new object, and writes them."""
        marks = struct.pack("ii", 0x12345, 0x54321)
        probe = c10d.Backend(*struct.unpack("ii", marks))
        offset = ctypes.string_at(_address(probe), 64).find(marks)
        if offset < 0:
            raise Error(f"a group cannot change its members under torch {torch.__version__}")
        ctypes.memmove(_address(self) + offset, struct.pack("ii", *self._member.place), len(marks))


def _address(backend: c10d.Backend) -> int:
    group, device = dist.ProcessGroup(0, 1), backend.bound_device_id
    group.bound_device_id = device
    register(backend, group)
    address: int = group._backend_id(CUSTOM)
    return address


def register(backend: c10d.Backend, group: dist.ProcessGroup) -> None:
    group._register_backend(CPU, CUSTOM, backend)
    group._set_default_backend(CUSTOM)


@functools.cache
def adopt_shrunk_groups() -> None:
    """`shrink_group` would register a CPU backend as Gloo's class, and DDP then casts it to that."""
    original: Callable[..., Any] = dist.distributed_c10d._create_shrunk_process_group

    def create(shrunk: Any, ranks: list[int], parent: dict[str, Any], is_world: bool) -> Any:
        if not isinstance(shrunk, Operations):
            return original(shrunk, ranks, parent, is_world)
        name, member = parent["new_group_name"], shrunk._member
        about = "default:shrunken" if is_world else f"{parent['original_group_name']}:shrunk"
        member.label = Label(name, about, member.label.ranks)
        member.store = dist.PrefixStore(f"{name}/", parent["store"])
        group = shrunk._as_group(member.store)
        group._set_group_name(name)
        group._set_group_desc(about)
        return group

    dist.distributed_c10d._create_shrunk_process_group = create


def _suits_backend(options: Any) -> bool:
    """Whether torch can take a backend in Python, and either passes on all that its `Work` says, or
    has another backend for this group, which a process group of ours would displace."""
    if torch.__version__ < (2, 14):
        return False
    passes_on: bool = dist.Work.is_completed(Combined((), []))
    return passes_on or options.process_group._get_backend_name() != "custom"


def create(options: Any, backend_options: object, name: str = NAME) -> Operations:
    """What `init_process_group` and `new_group` call, on the group's members.

    `options` is torch's `_DistributedBackendOptions`, and `name` is the backend that the program
    asked for.
    """
    rank, store, timeout = options.group_rank, options.store, options.timeout
    ranks = options.global_ranks_in_group or range(options.group_size)
    label = Label(options.group_id, getattr(options, "group_desc", None), ranks)
    meets_later = getattr(options, "enable_reconfigure", False)
    comm = None if meets_later else join_group(store, rank, timeout, label)
    member = Member(comm, rank, label, name, timeout, store)
    if _suits_backend(options):
        return Backend(member)
    from ._legacy import ProcessGroup

    return ProcessGroup(member)


def _operations(group: "dist.ProcessGroup | None") -> Operations:
    found: Any = group or dist.distributed_c10d._get_default_group()
    if not isinstance(found, Operations) and CPU in found._device_types:
        found = found._get_backend(CPU)
        found = getattr(found, "wrapped_pg", found)
    if not isinstance(found, Operations):
        raise ArgumentError("the group does not use collrs for CPU tensors")
    return found


def communicator(group: "dist.ProcessGroup | None" = None) -> Communicator:
    """The communicator behind a group, by default the world: for its statistics, say."""
    member = _operations(group)._member
    if member.ordered is None or member.ordered._comm is not member.comm:
        member.ordered = Ordered(member)
    return member.ordered


def recover(group: "dist.ProcessGroup | None" = None) -> tuple[int, ...]:
    """Makes a group that has failed, by default the world, go on with the ranks that are left.

    All of those call it. It gives their global ranks as they were, and the group numbers them from
    0 in that order. Calls that had not ended fail.
    """
    operations = _operations(group)
    survivors = operations._membership.recover()
    operations._renumber()
    return survivors
