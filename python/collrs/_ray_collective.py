"""The backend of `ray.util.collective`. Ray passes each array, or list of arrays, in a list."""

import logging
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
import ray
from ray.experimental import internal_kv as kv
from ray.util.collective import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from . import _core
from ._communicator import Communicator
from ._errors import ArgumentError, Fault, Timeout
from ._types import Op

NAME = "COLLRS"
_OPERATORS: dict[str, Op] = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# Ray's messages have no tags, so this one is free.
_OWN_TAG = 1


class Group(BaseGroup):
    """What `ray.util.collective.get_group_handle` gives."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self.comm = _join(group_name, rank, world_size)

    @classmethod
    def backend(cls) -> str:
        return NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self.comm.close()

    def barrier(self, options: object = None) -> None:
        self.comm.barrier()

    def allreduce(self, arrays: list[Any], options: Any = None) -> None:
        self.comm.all_reduce(_only(arrays), op=_operator(options))

    def reduce(self, arrays: list[Any], options: Any = None) -> None:
        self.comm.reduce(_only(arrays), root=_root(options), op=_operator(options))

    def broadcast(self, arrays: list[Any], options: Any = None) -> None:
        self.comm.broadcast(_only(arrays), _root(options))

    def allgather(self, outputs: list[list[Any]], arrays: list[Any], options: Any = None) -> None:
        array, blocks = _only(arrays), _only(outputs)
        with self.comm.group() as group:
            group.send(array, self.rank, tag=_OWN_TAG)
            group.recv(blocks[self.rank], self.rank, tag=_OWN_TAG)
            for root, block in enumerate(blocks):
                group.broadcast(array if root == self.rank else block, root)

    def reducescatter(
        self, outputs: list[Any], arrays: list[list[Any]], options: Any = None
    ) -> None:
        blocks, torch = _only(arrays), sys.modules.get("torch")
        # NumPy passes CuPy's arrays on to CuPy.
        library = torch if torch and isinstance(blocks[0], torch.Tensor) else numpy
        self.comm.reduce_scatter(library.stack(blocks), _only(outputs), op=_operator(options))

    def send(self, arrays: list[Any], options: Any) -> None:
        self.comm.send(_part(_only(arrays), options), options.dst_rank)

    def recv(self, arrays: list[Any], options: Any) -> None:
        self.comm.recv(_part(_only(arrays), options), options.src_rank)


def _only(operands: list[Any]) -> Any:
    if len(operands) != 1:
        raise ArgumentError(f"collrs takes one array for each rank, not {len(operands)}")
    return operands[0]


def _part(array: Any, options: Any) -> Any:
    if options.n_elements:
        raise ArgumentError("collrs does not take n_elements; pass a slice of the array")
    return array


def _operator(options: Any) -> Op:
    return _OPERATORS[options.reduceOp.name] if options else "sum"


def _root(options: Any) -> int:
    return int(options.root_rank) if options else 0


def _seconds(setting: str, default: float) -> float:
    """A setting that the library has already checked. Its 0 means for ever."""
    text = os.environ.get(setting, "").strip().lower().removesuffix("s")
    return float(text or default) or float("inf")


def _join(name: str, rank: int, size: int) -> Communicator:
    """Ranks meet in Ray's key-value store, which may hold the keys of an attempt that died.

    So rank 0 announces a random token, the others answer under the token that they see, and rank 0
    gives out the id when all have answered under its own. Their answers are their public keys.
    """
    # This also refuses unreadable settings.
    alone = Communicator.local()
    if size == 1:
        return alone
    alone.close()
    # Like Ray's own names, a group's name belongs to a namespace.
    folder = f"collrs/{(ray.get_runtime_context().namespace, name)!r}/"
    announcement, token = f"{folder}token", ""

    def absent() -> list[int]:
        keys = kv._internal_kv_list(f"{folder}{token}/rank/") if token else []
        present = {rank, *(int(key.rsplit(b"/", 1)[1]) for key in keys)}
        # A token alone does not show that rank 0 is alive.
        return [peer for peer in range(1, size) if token and peer not in present] or [0]

    def all_have_answered() -> bool:
        return len(kv._internal_kv_list(f"{folder}{token}/rank/")) == size - 1

    def has_id() -> bool:
        nonlocal token
        seen = (kv._internal_kv_get(announcement) or b"").decode()
        if seen and seen != token:
            token = seen
            kv._internal_kv_put(f"{folder}{token}/rank/{rank}", _core.public_key())
        return bool(token and kv._internal_kv_exists(f"{folder}{token}/id"))

    label = f"ray/{name}"
    if rank != 0:
        try:
            _wait(has_id, absent, name)
            identity = kv._internal_kv_get(f"{folder}{token}/id")
        finally:
            kv._internal_kv_del(f"{folder}{token}/rank/{rank}")
        return Communicator.from_id(identity, rank, size, name=label)
    token = secrets.token_hex(16)
    kv._internal_kv_put(announcement, token)
    try:
        try:
            _wait(all_have_answered, absent, name)
        finally:
            kv._internal_kv_del(announcement)
        keys = [kv._internal_kv_get(f"{folder}{token}/rank/{peer}") for peer in range(1, size)]
        identity = _core.unique_id_for(b"".join(key or b"" for key in keys))
        kv._internal_kv_put(f"{folder}{token}/id", identity)
        return Communicator.from_id(identity, rank, size, name=label)
    finally:
        kv._internal_kv_del(f"{folder}{token}/", del_by_prefix=True)


def _wait(is_done: Callable[[], bool], absent: Callable[[], list[int]], name: str) -> None:
    limit, interval = _seconds("COLLRS_INIT_TIMEOUT", 600), _seconds("COLLRS_WARN_INTERVAL", 60)
    began, warnings = time.monotonic(), 0
    while not is_done():
        waited = time.monotonic() - began
        if waited >= min(limit, interval * (warnings + 1)):
            late = absent()
            text = f"ranks {late} have not joined the group {name!r} in {waited:.0f} s"
            if waited >= limit:
                raise Timeout(text, Fault.TIMEOUT, (), late)
            logging.getLogger("collrs").warning("collrs: %s", text)
            warnings += 1
        time.sleep(min(0.002 + waited / 10, 0.2))


register_collective_backend(NAME, Group)
