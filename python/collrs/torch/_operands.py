"""Checks torch's operators and lists of tensors, and turns them into what the library takes."""

import functools
import math
from array import array as Table
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _errors as plain
from .. import _types
from .._tensors import TYPES
from ._errors import ArgumentError, DataTypeError

T = TypeVar("T")

_KINDS = dist.ReduceOp.RedOpType
SUM = _KINDS.SUM
_NAMES: dict[int, _types.Op] = {
    int(_KINDS.AVG): "avg",
    int(_KINDS.PRODUCT): "prod",
    int(_KINDS.MIN): "min",
    int(_KINDS.MAX): "max",
    int(_KINDS.BAND): "band",
    int(_KINDS.BOR): "bor",
    int(_KINDS.BXOR): "bxor",
}
_FUNCTIONS = {
    int(_KINDS.PRODUCT): torch.mul,
    int(_KINDS.MIN): torch.fmin,
    int(_KINDS.MAX): torch.fmax,
    int(_KINDS.BAND): torch.bitwise_and,
    int(_KINDS.BOR): torch.bitwise_or,
    int(_KINDS.BXOR): torch.bitwise_xor,
}


def reduction(call: str, op: dist.ReduceOp, dtype: torch.dtype) -> tuple[int, int | bytes]:
    """The library's type and operator."""
    code = TYPES.get(dtype)
    if code is None:
        raise DataTypeError(f"{call}: unsupported element type: {dtype}")
    if op == SUM:
        return code, 0
    kind = op.op
    name = _NAMES.get(int(kind))
    if kind == _KINDS.PREMUL_SUM:
        is_allowed, factor = dtype is not torch.bool, op.__getstate__()[1]
        name = _types.PremulSum(factor.item() if isinstance(factor, Tensor) else factor)
    elif name == "avg":
        is_allowed = dtype is not torch.bool
    elif name in ("prod", "min", "max"):
        is_allowed = not dtype.is_complex
    else:
        is_allowed = not dtype.is_complex and not dtype.is_floating_point
    if name is None or not is_allowed:
        tensors = "complex" if dtype.is_complex else dtype
        raise ArgumentError(f"{call} does not support ReduceOp.{kind.name} on {tensors} tensors")
    try:
        return code, _types.operator(name, code)
    except plain.DataTypeError as error:
        raise DataTypeError(f"{call}: {error}") from None


def combined(tensors: Sequence[Tensor], op: dist.ReduceOp) -> Tensor:
    """The reduction of one rank's tensors."""
    function = _FUNCTIONS.get(int(op.op), torch.add)
    return functools.reduce(function, [tensor.detach() for tensor in tensors])


def only(call: str, items: Sequence[T]) -> T:
    if len(items) != 1:
        raise ArgumentError(f"{call} takes one tensor or list for each rank, not {len(items)}")
    return items[0]


def check_types(call: str, first: Tensor, others: Sequence[Tensor]) -> None:
    for tensor in others:
        if tensor.dtype is not first.dtype:
            raise DataTypeError(f"{call}: the tensors differ: {first.dtype} and {tensor.dtype}")


def check_alike(call: str, tensors: Sequence[Tensor]) -> Tensor:
    """Gives the first of tensors that have one shape and dtype."""
    if not tensors:
        raise ArgumentError(f"{call} needs a tensor")
    check_types(call, tensors[0], tensors)
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise ArgumentError(f"{call}: the tensors differ in shape")
    return tensors[0]


def check_length(call: str, role: str, tensor: Tensor, length: int) -> None:
    if tensor.numel() != length:
        raise ArgumentError(f"{call}: the {role} has {tensor.numel()} elements, and needs {length}")


def check_root(call: str, root: int, size: int) -> int:
    if not 0 <= root < size:
        raise ArgumentError(f"{call}: root {root} is out of range for {size} ranks")
    return root


def lengths(call: str, tensors: Sequence[Tensor], size: int) -> list[int]:
    """The elements of each tensor of a list that has one for each rank."""
    if len(tensors) != size:
        raise ArgumentError(f"{call}: the list has {len(tensors)} tensors, for {size} ranks")
    check_types(call, tensors[0], tensors)
    return [tensor.numel() for tensor in tensors]


def table(counts: Sequence[int], width: int = 1) -> "Table[int]":
    return Table("L", [count * width for count in counts])


def splits(tensor: Tensor, rows: Sequence[int], size: int) -> "Table[int]":
    """The bytes for each rank of `all_to_all_single`, which divides the first dimension."""
    total = tensor.shape[0] if tensor.dim() else 1
    if not rows and total % size:
        raise ArgumentError(f"all_to_all_single: {total} rows do not divide among {size} ranks")
    if rows and (len(rows) != size or sum(rows) != total or min(rows) < 0):
        raise ArgumentError(
            f"all_to_all_single: the split sizes {rows} do not divide {total} rows "
            f"among {size} ranks"
        )
    row = math.prod(tensor.shape[1:]) * tensor.element_size()
    return table(rows or [total // size] * size, row)
