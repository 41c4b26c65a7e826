"""Finds the memory of anything that is an array."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias

from . import _core, _cuda
from ._core import Span, make_span
from ._errors import ArgumentError, DataTypeError
from ._types import CODES


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _DLPack(Protocol):
    def __dlpack_device__(self) -> object: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


class _HostArray(Protocol):
    @property
    def __array_interface__(self) -> object: ...


Array: TypeAlias = _Buffer | _DLPack | _CudaArray | _HostArray
Reader: TypeAlias = Callable[[Any, bool, "_cuda.Stream | None"], Span]

# DLPack's device types.
_HOST = (1, 3)
_CUDA = (2, 13)


def read(array: Any, written: bool, stream: "_cuda.Stream | None") -> Span:
    """The span of `array`. One in device memory also says which stream to use."""
    try:
        return (_READERS.get(type(array)) or _choose(array))(array, written, stream)
    except ValueError as error:
        if type(error) is ArgumentError or not _is_numpy(array):
            raise
    return _read_by_name(array, written)


def _is_numpy(array: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(array, numpy.ndarray)


def _choose(array: Any) -> Reader:
    torch = sys.modules.get("torch")
    reader: Reader
    if torch and isinstance(array, torch.Tensor):
        from ._tensors import read_tensor as reader
    elif _is_numpy(array):
        reader = _core.from_buffer
    else:
        return _read_other
    _READERS[type(array)] = reader
    return reader


def _read_by_name(array: Any, written: bool) -> Span:
    """For a NumPy array whose type has no buffer format, as those of ml_dtypes."""
    dtype = array.dtype
    if dtype.name not in CODES or not dtype.isnative:
        raise DataTypeError(f"unsupported element type: {dtype}")
    bits = _core.from_buffer(array.view(f"u{dtype.itemsize}"), written)
    return make_span(bits.address, bits.length, CODES[dtype.name], bits.owner, bits.flush, None)


def _read_other(array: Any, written: bool, stream: "_cuda.Stream | None") -> Span:
    is_writable = _is_writable(array) if written else None
    if is_writable is False:
        raise ArgumentError(f"the output is read-only: this {type(array).__name__} says so")
    needs_flag = written and not is_writable
    device = array.__dlpack_device__()[0] if hasattr(array, "__dlpack_device__") else None
    if device in _CUDA:
        stream = _cuda.choose_stream(array, stream)
        # DLPack spells the legacy default stream 1.
        return _core.from_dlpack(_export(array, needs_flag, stream=stream or 1), written, stream)
    if device in _HOST:
        return _core.from_dlpack(_export(array, needs_flag), written, None)
    if device is not None:
        raise ArgumentError(f"the array is on DLPack device type {device}: not host or CUDA memory")
    if hasattr(array, "__cuda_array_interface__"):
        return _cuda.read_interface(array, written, stream)
    try:
        memoryview(array).release()
    except TypeError:
        if hasattr(array, "__array_interface__"):
            return read(_view_by_interface(array), written, None)
        raise DataTypeError(
            f"{type(array).__name__} is not an array: it offers no buffer, DLPack or array interface"
        ) from None
    return _core.from_buffer(array, written)


def _view_by_interface(array: Any) -> Any:
    import numpy

    # Without `array` itself, NumPy cannot prefer its `__array__`, which may give a copy.
    offer = SimpleNamespace(__array_interface__=array.__array_interface__, owner=array)
    return numpy.asarray(offer)


def _is_writable(array: Any) -> bool | None:
    """False if any protocol but DLPack says that `array` is read-only. None if none of them says."""
    jax = sys.modules.get("jax")
    # It has no such protocol for some types, as bfloat16.
    if jax and isinstance(array, jax.Array):
        return False
    read_only = []
    # An array refuses a protocol that does not suit its device or type, each with its own error.
    with contextlib.suppress(Exception), memoryview(array) as view:
        read_only.append(view.readonly)
    for name in ("__array_interface__", "__cuda_array_interface__"):
        with contextlib.suppress(Exception):
            data = getattr(array, name)["data"]
            read_only.append(data[1] if isinstance(data, tuple) else memoryview(data).readonly)
    return not any(read_only) if read_only else None


def _export(array: Any, needs_flag: bool, **options: int) -> object:
    """The array's DLPack capsule. With `needs_flag`, only DLPack can tell that it may be written."""
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            # An exporter from before DLPack 1 has no flag, and must refuse a read-only array.
            return array.__dlpack__(**options)
    except BufferError as error:
        raise ArgumentError(f"the array cannot be exported by DLPack: {error}") from error
    # Libraries of immutable arrays, as JAX, know DLPack 1 and still give the form with no flag.
    if needs_flag and not _core.is_versioned(capsule):
        raise ArgumentError(
            f"the output counts as read-only: this {type(array).__name__} does not say, "
            "by DLPack 1 or another protocol, that it may be written"
        )
    return capsule


_READERS: dict[type, Reader] = {
    bytes: _core.from_buffer,
    bytearray: _core.from_buffer,
    memoryview: _core.from_buffer,
    Span: lambda span, written, stream: span,
}
