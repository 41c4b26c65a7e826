"""Torch tensors. They are read directly, since DLPack is slower and refuses a parameter."""

import math

import torch

from . import _cuda
from ._core import Span, make_span
from ._errors import ArgumentError, DataTypeError
from ._memory import Shape, allocate, dimensions
from ._types import CODES

TYPES = {getattr(torch, name): code for name, code in CODES.items()}


def read_tensor(tensor: torch.Tensor, written: bool, stream: "_cuda.Stream | None") -> Span:
    code = TYPES.get(tensor.dtype)
    if code is None:
        raise DataTypeError(f"unsupported element type: {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise DataTypeError(f"unsupported tensor layout: {tensor.layout}")
    is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    if tensor.is_cpu:
        if not is_plain:
            return _span_of_copy(tensor, code, written)
        stream = None
    elif not tensor.is_cuda:
        raise ArgumentError(f"the tensor is on {tensor.device}: not in host or CUDA memory")
    elif not is_plain:
        raise ArgumentError("an array in device memory must be C-contiguous")
    elif stream is None:
        stream = int(torch.cuda.current_stream(tensor.device).cuda_stream)
    else:
        stream = _cuda.choose_stream(tensor, stream)
        _cuda.follow(stream, torch.cuda.current_stream(tensor.device).cuda_stream)
    return make_span(tensor.data_ptr(), tensor.numel(), code, tensor, None, stream)


def check_writable(tensor: torch.Tensor) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(length > 1 and stride == 0 for length, stride in steps):
        raise ArgumentError("the output is a broadcast view, whose elements overlap")


def _span_of_copy(tensor: torch.Tensor, code: int, written: bool) -> Span:
    if written:
        check_writable(tensor)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    assign(copy, tensor)
    flush = (lambda: assign(tensor, copy)) if written else None
    return make_span(copy.data_ptr(), copy.numel(), code, copy, flush, None)


def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies as a collective writes: unseen by autograd, whatever the mode and the thread."""
    with torch.inference_mode():
        target.data.copy_(source)


def zeros(shape: Shape, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.zeros`, in the memory of `collrs.allocate`."""
    lengths, dtype = dimensions(shape), dtype or torch.get_default_dtype()
    if count := math.prod(lengths):
        return (
            torch.frombuffer(allocate(count * dtype.itemsize), dtype=dtype).view(lengths).detach()
        )
    return torch.zeros(lengths, dtype=dtype, device="cpu")
