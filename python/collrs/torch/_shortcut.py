"""Sends the usual all_reduce from torch's dispatcher straight to python/native/tensors.c.

Reading three options through torch's bindings takes longer than a small call itself, so the
extension reads the fields. Where they are is found by setting each in an object, and only on the
versions of torch whose objects are known to begin as pybind11's do. Others take the general way.
"""

import ctypes
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from .. import _core, _types
from .. import _errors as plain
from ._member import Member

_OPERATORS: dict[str, _types.Op] = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
}
# The bytes of AllreduceOptions that are searched.
_LENGTH = 48


def _changed_bytes(field: str, first: object, second: object) -> list[int]:
    options = dist.AllreduceOptions()
    address = ctypes.c_void_p.from_address(id(options) + object.__basicsize__).value or 0
    images = []
    for value in (first, second):
        setattr(options, field, value)
        images.append(ctypes.string_at(address, _LENGTH))
    return [at for at in range(_LENGTH) if images[0][at] != images[1][at]]


@functools.cache
def _prepare() -> bool:
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if exchange is None or torch.__version__ >= (2, 17):
        return False
    fields = (
        _changed_bytes("reduceOp", dist.ReduceOp.SUM, dist.ReduceOp.MAX),
        _changed_bytes("timeout", timedelta(milliseconds=-1), timedelta(0)),
        _changed_bytes("asyncOp", False, True),
    )
    if list(map(len, fields)) != [1, 8, 1]:
        return False
    operators = bytearray(b"\xff" * 256)
    for theirs, ours in _OPERATORS.items():
        operators[int(getattr(dist.ReduceOp, theirs))] = int(_types.operator(ours, _types.UINT8))
    offsets = fields[0][0], fields[1][0], fields[2][0]
    kind = dist.AllreduceOptions
    return _core.prepare_shortcut(exchange, kind, offsets, bytes(operators), vars(profiler))


def shortcut(member: Member, general: Callable[..., Any], finished: object) -> Callable[..., Any]:
    """A backend's `allreduce`, which leaves to `general` what it cannot do."""
    if not _prepare():
        return general
    queue = member.collectives

    def end(error: BaseException | None = None) -> None:
        queue.end_turn()
        if isinstance(error, plain.Error):
            raise member.label.translate(error) from None
        if error:
            raise error

    # As in tensors.c. It goes ahead only if these four are empty.
    others = queue.queued, queue.promised, member.messages.unfinished, member.batches
    turn = queue.turn.acquire, queue.turn.release, end
    group = member, *others, member.sequence.buffer_info()[0], *turn, general, finished
    return functools.partial(_core.all_reduce_tensor, group)
