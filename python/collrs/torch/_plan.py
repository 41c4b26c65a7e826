"""A call that has been checked: the library's calls, and the copies before and after them.

Nothing is read or written until the call's turn has come, so it sees what earlier calls wrote.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._calls import Call
from .._communicator import Communicator
from .._tensors import assign, check_writable
from ._errors import ArgumentError, DataTypeError

Tensors = Sequence[Tensor]
# An address, and a number of bytes.
Region = tuple[int, int]
NOWHERE: Region = 0, 0


class Plan:
    __slots__ = "after", "before", "calls", "inputs", "kept", "name", "outputs", "results"

    def __init__(self, name: str, results: Tensors) -> None:
        """`name` is the profiler's for the call, and `results` are what its future gives."""
        self.name, self.results = name, results
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.before: list[Callable[[], object]] = []
        self.calls: list[Call] = []
        self.after: list[Callable[[], object]] = []
        self.kept: list[Tensor] = []

    def run(self, comm: Communicator) -> None:
        for step in self.before:
            step()
        for call in self.calls:
            _core.run(comm._handle or comm._open(), call)
        for step in self.after:
            step()

    def read(self, tensors: Tensors) -> Region:
        """Where the library finds the elements of `tensors`, back to back."""
        self.inputs += tensors
        return _region(tensors) or self.stage(tensors, True, False)

    def write(self, tensors: Tensors) -> Region:
        self.outputs += tensors
        return _region(tensors) or self.stage(tensors, False, True)

    def update(self, tensors: Tensors) -> Region:
        self.inputs += tensors
        self.outputs += tensors
        return _region(tensors) or self.stage(tensors, True, True)

    def pair(self, inputs: Tensors, outputs: Tensors, rank: int | None) -> tuple[Region, Region]:
        """`read` and `write`. The library lets them overlap only if the smaller is block `rank` of
        the larger, so any other input that overlaps the output is copied first."""
        send, recv = self.read(inputs), self.write(outputs)
        if send[0] < recv[0] + recv[1] and recv[0] < send[0] + send[1]:
            small, large = (send, recv) if send[1] < recv[1] else (recv, send)
            if rank is None or small[0] != large[0] + rank * small[1]:
                send = self.stage(inputs, True, False)
        return send, recv

    def stage(self, tensors: Tensors, is_read: bool, is_written: bool) -> Region:
        """Makes a buffer that stands in for `tensors`."""
        sizes = [tensor.nbytes for tensor in tensors]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self.kept.append(buffer)
        start, offset = buffer.data_ptr(), 0
        for tensor, size in zip(tensors, sizes, strict=True):
            copy: Callable[..., object]
            ends: tuple[Any, Any]
            if is_plain(tensor):
                copy, ends = _mover(size), (start + offset, tensor.data_ptr())
            else:
                if is_written:
                    check_writable(tensor)
                copy, ends = _copier(buffer[offset : offset + size], tensor)
            if is_read:
                self.before.append(partial(copy, *ends))
            if is_written:
                self.after.append(partial(copy, *ends[::-1]))
            offset += size
        return start, offset

    def follows(self, earlier: "Plan") -> bool:
        """Whether one of the two writes memory that the other uses."""
        return _overlap(self.inputs + self.outputs, earlier.outputs) or _overlap(
            self.outputs, earlier.inputs
        )


def _mover(size: int) -> Callable[[int, int], object]:
    return lambda target, source: ctypes.memmove(target, source, size)


def _copier(part: Tensor, tensor: Tensor) -> tuple[Callable[..., object], tuple[Tensor, Tensor]]:
    """What copies between a strided tensor and its bytes in a buffer, and the two ends for it."""
    if part.storage_offset() % tensor.element_size() == 0:
        return assign, (part.view(tensor.dtype).view(tensor.shape), tensor)
    # Torch has no view of misaligned bytes, so they go by way of a tensor that is aligned.
    between = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    raw = between.view(-1).view(torch.uint8)

    def copy(target: Tensor, source: Tensor) -> None:
        assign(raw if source is part else between, source)
        assign(target, raw if target is part else between)

    return copy, (part, tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its elements in C order, and nothing else."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def check_dense(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise DataTypeError(f"unsupported tensor layout: {tensor.layout}")
    if not tensor.is_cpu:
        raise ArgumentError(f"the tensor is on {tensor.device}, and this backend is for the CPU")


def _region(tensors: Tensors) -> Region | None:
    """Their memory, if the library can use it where it is."""
    start = end = 0
    is_whole = True
    for tensor in tensors:
        check_dense(tensor)
        if size := tensor.nbytes:
            address = tensor.data_ptr()
            if not address:
                raise ArgumentError("the tensor has no memory: its storage was freed")
            if not end:
                start = end = address
            is_whole = is_whole and address == end and is_plain(tensor)
            end += size
    return (start, end - start) if is_whole else None


def _extent(tensor: Tensor) -> range:
    """The addresses from its first byte to its last."""
    if tensor.is_sparse or not tensor.numel():
        return range(0)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((length - 1) * stride for length, stride in steps)
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _overlap(ours: Tensors, theirs: Tensors) -> bool:
    extents = [(other, _extent(other)) for other in theirs]
    for tensor in ours if extents else ():
        own = _extent(tensor)
        for other, extent in extents:
            if max(own.start, extent.start) < min(own.stop, extent.stop):
                whole = range(min(own.start, extent.start), max(own.stop, extent.stop))
                if _share_bytes(tensor, other, whole):
                    return True
    return False


def _share_bytes(first: Tensor, second: Tensor, extent: range) -> bool:
    """For tensors whose extents overlap. Two columns of a matrix share no byte."""
    if first.is_contiguous() and second.is_contiguous():
        return True
    marks = torch.zeros(len(extent), dtype=torch.bool, device="cpu")

    def marks_of(tensor: Tensor) -> Tensor:
        size, offset = tensor.element_size(), tensor.data_ptr() - extent.start
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), offset)

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())
