"""Pickled objects, over the calls on bytes."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _core
from ._errors import ObjectError

if TYPE_CHECKING:
    from ._communicator import Communicator

# In place of a pickle, which never starts so, this comes before the reason that there is none.
_FAILED = b"!"


@contextlib.contextmanager
def _exchanging(comm: "Communicator") -> Iterator[None]:
    handle = comm._open()
    limit = _core.swap_length_limit(handle, sys.maxsize)
    try:
        yield
    finally:
        if not comm.closed:
            _core.swap_length_limit(handle, limit)


def _dump(value: object) -> tuple[bytes, Exception | None]:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL), None
    except Exception as error:  # noqa: BLE001 - an object's own code may raise anything
        return _FAILED + f"{type(error).__name__}: {error}".encode(errors="replace"), error


def _check(blobs: dict[int, memoryview], cause: Exception | None) -> None:
    failed = [rank for rank, blob in blobs.items() if blob[:1] == _FAILED]
    if failed:
        reason = str(blobs[failed[0]][1:], errors="replace")
        message = f"rank {failed[0]} cannot pickle its object: {reason}"
        raise ObjectError(message, None, failed) from cause


def broadcast(comm: "Communicator", value: object, root: int) -> Any:
    with _exchanging(comm):
        if comm.rank == root:
            data, error = _dump(value)
            comm._offer_bytes(data, root)
            _check({root: memoryview(data)}, error)
            return value
        blob = comm.broadcast_bytes(None, root)
    _check({root: blob}, None)
    return pickle.loads(blob)


def all_gather(comm: "Communicator", value: object) -> list[Any]:
    with _exchanging(comm):
        data, error = _dump(value)
        blobs = comm.all_gather_bytes(data)
    _check(dict(enumerate(blobs)), error)
    return [pickle.loads(blob) for blob in blobs]
