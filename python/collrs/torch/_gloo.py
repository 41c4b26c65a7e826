"""Stands in for Gloo under COLLRS_GLOO=1.

Every group is made by one function of torch's, which `_collrs_autoload` wraps with `make_group`.
That asks torch for "collrs" on the CPU, and then records the group under the name that the program
gave. Registering collrs as "gloo" would not do: torch 2.13 and earlier ignore that, and in later
versions it would take CUDA tensors away from Gloo.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import register
from ._backend import CPU, _operations, create
from ._errors import ArgumentError
from ._operations import NAME

GLOO = "gloo"


def make_group(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Does what `original`, torch's `_new_process_group_helper`, does."""
    request = inspect.signature(original).bind(*arguments, **options).arguments
    backend, members = request["backend"], request["global_ranks_in_group"]
    config = c10d.BackendConfig(backend)
    others = dict(config.get_device_backend_map())
    if others.pop("cpu", None) != GLOO or (members and dist.get_rank() not in members):
        return original(**request)
    if others.get("cuda") == GLOO and not _every_rank_has_a_gpu(request):
        del others["cuda"]

    # Before 2.14 the backend is a whole process group, to which torch can add no other backend.
    is_whole_group = torch.__version__ < (2, 14)
    # A group has one backend of each type, and out-of-tree ones are all of ours.
    types, kinds = dist.Backend.backend_type_map, dist.ProcessGroup.BackendType
    is_type_taken = any(types.get(name, kinds.CUSTOM) == kinds.CUSTOM for name in others.values())
    needed = (2, 16) if is_type_taken else (2, 14)
    if torch.__version__ < needed and others not in ({}, {"cuda": GLOO}):
        sys.stderr.write(
            f"collrs: COLLRS_GLOO has no effect on the group of {str(config)!r}: "
            f"sharing a group with that backend needs torch {needed[0]}.{needed[1]} or later\n"
        )
        return original(**request)
    pairs = [f"{device}:{name}" for device, name in {"cpu": NAME, **others}.items()]
    request["backend"] = ",".join(pairs) if others and not is_whole_group else NAME
    # For this one group, the backend goes by Gloo's name in torch's tools.
    dist.Backend.register_backend(NAME, functools.partial(create, name=GLOO), True, ["cpu"])
    if is_type_taken:
        types[NAME] = kinds.UNDEFINED
    try:
        group, store = original(**request)
    finally:
        register()
    if is_whole_group and others:
        _pass_cuda_tensors_to_gloo(group, dist.PrefixStore("cuda/", store), request)
    if others.get("cuda") == GLOO:
        _operations(group)._gloo = group._get_backend(torch.device("cuda"))
        _take_barriers()
    c10d._world.pg_map[group] = backend, store
    c10d._world.pg_backend_config[group] = str(config)
    return group, store


@functools.cache
def _take_barriers() -> None:
    """Torch gives a barrier to the backend of one device. In a group that we share with Gloo, it must
    cover the calls of both, which ours does."""
    original = dist.ProcessGroup.barrier

    @functools.wraps(original)
    def barrier(self: Any, *arguments: Any, **options: Any) -> Any:
        opts = arguments[0] if arguments else options.get("opts")
        if isinstance(opts, dist.BarrierOptions):
            with contextlib.suppress(ArgumentError):
                if _operations(self)._gloo is not None:
                    opts.device, opts.device_ids = CPU, []
        return original(self, *arguments, **options)

    dist.ProcessGroup.barrier = barrier


def _every_rank_has_a_gpu(request: dict[str, Any]) -> bool:
    """Gloo connects all ranks to each other, so it is made only where it can be of use, and all
    ranks must agree on that. A rank with no GPU knows the answer without waiting."""
    # Unlike `is_available`, this leaves CUDA usable in a forked child.
    has_gpu: bool = torch.cuda.device_count() > 0
    if request.get("enable_reconfigure"):
        # The ranks of such a group meet later.
        return has_gpu
    store = dist.PrefixStore(f"{request['group_name']}/collrs/gpu", request["store"])
    store.set(str(request["group_rank"]), "1" if has_gpu else "0")
    if not has_gpu:
        return False
    keys = [str(rank) for rank in range(request["group_size"])]
    store.wait(keys, request["timeout"])
    return b"0" not in store.multi_get(keys)


_CALLS_ON_TENSORS = """
    allgather allgather_coalesced allgather_into_tensor_coalesced all_gather_single
    all_gather_single_coalesced _allgather_base allreduce allreduce_coalesced alltoall alltoall_base
    all_to_all_single broadcast gather recv recv_anysource reduce reduce_scatter reduce_scatter_single
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced _reduce_scatter_base scatter send
"""


def _pass_cuda_tensors_to_gloo(group: Any, store: dist.Store, request: dict[str, Any]) -> None:
    """Gives a whole process group of ours a second one, of Gloo, for calls on CUDA tensors."""
    place = store, request["group_rank"], request["group_size"]
    gloo, kind = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(*place, timeout=request["timeout"])
    gloo._set_default_backend(kind)
    devices = torch.device("cpu"), torch.device("cuda")
    for device in devices:
        gloo._register_backend(device, kind, backend)

    def by_device(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            return (theirs if _has_cuda_tensor(arguments) else ours)(*arguments, **options)

        return call

    for name in _CALLS_ON_TENSORS.split():
        if hasattr(gloo, name):
            setattr(group, name, by_device(getattr(group, name), getattr(gloo, name)))
    own_backend = group._get_backend
    group._get_backend = lambda device: backend if device.type == "cuda" else own_backend(device)
    group._device_types = devices


def _has_cuda_tensor(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_cuda_tensor, value))
    return bool(isinstance(value, torch.Tensor) and value.is_cuda)
