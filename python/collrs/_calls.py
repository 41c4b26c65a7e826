"""The calls on arrays: their checks, and what the extension is asked to do for each."""

from array import array as Table
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from ._arrays import Array, read
from ._core import Span, make_span
from ._cuda import Stream
from ._errors import ArgumentError, DataTypeError
from ._types import TYPES, Op, operator

# As in python/native/calls.c.
ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER = range(8)
BARRIER, SEND, RECV = range(8, 11)
ALL_GATHER_V, REDUCE_SCATTER_V, GATHER_V, SCATTER_V, ALL_TO_ALL_V = range(11, 16)
BROADCAST_BYTES, ALL_GATHER_BYTES, SPARSE_ALL_TO_ALL = range(16, 19)
SEND_BYTES, RECV_BYTES = range(19, 21)

Call: TypeAlias = tuple[Any, ...]
Counts: TypeAlias = Sequence[int]
# What a call gives, and what a receive does.
Done = TypeVar("Done")
Received = TypeVar("Received")

NOTHING = make_span(0, 0, 0, None, None, None)


def _pair(array: Any, out: Any, stream: Stream | None) -> tuple[Span, Span]:
    """The spans of an input and an output. With no output, the input is both."""
    if out is None or out is array:
        both = read(array, True, stream)
        return both, both
    send = read(array, False, stream)
    recv = read(out, True, stream if send.stream is None else send.stream)
    if send.type != recv.type:
        names = TYPES[send.type].name, TYPES[recv.type].name
        raise DataTypeError("the input is {} and the output is {}".format(*names))
    if send.stream is not recv.stream and None in (send.stream, recv.stream):
        raise ArgumentError("one array is in host memory and the other in device memory")
    return send, recv


def _expect(call: str, role: str, span: Span, length: int) -> None:
    if span.length != length:
        raise ArgumentError(f"{call}: the {role} has {span.length} elements, and needs {length}")


def _required(call: str, role: str, value: Any) -> Any:
    if value is None:
        raise ArgumentError(f"{call}: the root must give {role}")
    return value


class Calls(Generic[Done, Received]):
    """The calls on arrays, which a communicator, its `start` and a group all have.

    A call blocks with the GIL released. An operator is "sum", "prod", "min", "max", "avg", "band",
    "bor", "bxor" or a `PremulSum`.

    An array counts as its elements in C order, whatever its shape or strides. The types are the
    integers, bool, float16 to float64, the complex types, and bfloat16, float8_e4m3fn and
    float8_e5m2, which NumPy gets from `ml_dtypes`. `__array_interface__` needs NumPy.

    An output must be writable. An array is read-only if any of its protocols says so, if it is
    JAX's, or if it takes DLPack's `max_version` and still does not say that it is writable. A torch
    tensor has no such mark, even one that `torch.from_numpy` made of a read-only array.

    An array in device memory must be C-contiguous. Its call goes on a stream, and returns at once.
    `stream` is a handle, or a stream of CuPy, torch or `cuda.core`, and first waits for the stream
    that the array's library is using; keep the array alive until it has used it. Without `stream`,
    the call takes the current stream of CuPy or torch, or else the one in
    `__cuda_array_interface__`, or else the legacy stream. A failure on the stream is raised by
    `check` and by later calls. `start`, the calls on bytes and a receive from any rank take host
    memory only.
    """

    rank: int
    size: int
    uses_cuda: bool
    """Whether it takes device memory, as it does if CUDA was initialised when it was made."""

    def _submit(
        self, call: Call, kept: object, recv: Span, result: Callable[[], object] | None = None
    ) -> Any:
        """Makes `call`, flushes `recv`, and gives what `result` does. `kept` must outlive it."""
        raise NotImplementedError

    def all_reduce(
        self,
        array: Array,
        out: Array | None = None,
        *,
        op: Op = "sum",
        stream: Stream | None = None,
    ) -> Done:
        """Reduces all ranks' arrays into each rank's `out`, or in place."""
        send, recv = _pair(array, out, stream)
        if send.length != recv.length:
            _expect("all_reduce", "output", recv, send.length)
        code = send.type
        call = ALL_REDUCE, send.address, recv.address, send.length, code, operator(op, code), 0
        return self._finish(call, send, recv)

    def broadcast(self, array: Array, root: int = 0, *, stream: Stream | None = None) -> Done:
        """Copies the root's array into every other rank's. The root's may be read-only."""
        data = read(array, self.rank != self._rank("root", root), stream)
        call = BROADCAST, data.address, data.address, data.length, data.type, 0, root
        return self._finish(call, data, data)

    def reduce(
        self,
        array: Array,
        out: Array | None = None,
        root: int = 0,
        *,
        op: Op = "sum",
        stream: Stream | None = None,
    ) -> Done:
        """Reduces all ranks' arrays into the root's `out`, or in place. Others' are unchanged."""
        if self.rank == self._rank("root", root):
            send, recv = _pair(array, out, stream)
            _expect("reduce", "output", recv, send.length)
        else:
            send, recv = read(array, False, stream), NOTHING
        code = send.type
        call = REDUCE, send.address, recv.address, send.length, code, operator(op, code), root
        return self._finish(call, send, recv)

    def all_gather(self, array: Array, out: Array, *, stream: Stream | None = None) -> Done:
        """Puts all ranks' arrays into each rank's `out`, in rank order."""
        send, recv = _pair(array, out, stream)
        _expect("all_gather", "output", recv, self.size * send.length)
        call = ALL_GATHER, send.address, recv.address, send.length, send.type, 0, 0
        return self._finish(call, send, recv)

    def reduce_scatter(
        self, array: Array, out: Array, *, op: Op = "sum", stream: Stream | None = None
    ) -> Done:
        """Reduces all ranks' arrays, and gives rank `i` block `i` of the result."""
        send, recv = _pair(array, out, stream)
        _expect("reduce_scatter", "input", send, self.size * recv.length)
        code = send.type
        call = REDUCE_SCATTER, send.address, recv.address, recv.length, code, operator(op, code), 0
        return self._finish(call, send, recv)

    def all_to_all(
        self, array: Array, out: Array | None = None, *, stream: Stream | None = None
    ) -> Done:
        """Makes block `j` of rank `i`'s array block `i` of rank `j`'s `out`, or works in place."""
        send, recv = _pair(array, out, stream)
        _expect("all_to_all", "output", recv, send.length)
        count, rest = divmod(send.length, self.size)
        if rest:
            raise ArgumentError(
                f"all_to_all: {send.length} elements do not divide among {self.size} ranks"
            )
        call = ALL_TO_ALL, send.address, recv.address, count, send.type, 0, 0
        return self._finish(call, send, recv)

    def gather(
        self, array: Array, out: Array | None, root: int = 0, *, stream: Stream | None = None
    ) -> Done:
        """Puts all ranks' arrays into the root's `out`, in rank order. Others' `out` is unused."""
        send, recv = self._towards("gather", array, out, root, stream)
        if recv is not NOTHING:
            _expect("gather", "output", recv, self.size * send.length)
        call = GATHER, send.address, recv.address, send.length, send.type, 0, root
        return self._finish(call, send, recv)

    def scatter(
        self, array: Array | None, out: Array, root: int = 0, *, stream: Stream | None = None
    ) -> Done:
        """Gives rank `i` block `i` of the root's array. Others' `array` is unused."""
        send, recv = self._away("scatter", array, out, root, stream)
        if send is not NOTHING:
            _expect("scatter", "input", send, self.size * recv.length)
        call = SCATTER, send.address, recv.address, recv.length, recv.type, 0, root
        return self._finish(call, send, recv)

    def barrier(self) -> Done:
        """Waits until every rank has called it."""
        return self._finish((BARRIER, 0, 0, 0, 0, 0, 0), NOTHING, NOTHING)

    def send(self, array: Array, peer: int, *, tag: int = 0, stream: Stream | None = None) -> Done:
        """Sends to `peer`, whose receive has the same size, type and tag. It may wait for that."""
        data = read(array, False, stream)
        call = SEND, data.address, 0, data.length, data.type, tag, self._rank("peer", peer)
        return self._finish(call, data, NOTHING)

    def recv(
        self, out: Array, peer: int | None = None, *, tag: int = 0, stream: Stream | None = None
    ) -> Received:
        """Receives the next message with `tag` from `peer` or any rank, and gives the sender."""
        data = read(out, True, stream)
        source = Table("i", [-1 if peer is None else self._rank("peer", peer)])
        call = RECV, 0, data.address, data.length, data.type, tag, source[0], data.stream
        # A call on a stream ends after the variable has gone.
        tables = (source,) if peer is None else ()
        if data.stream is not None:
            self._admit_device()
            if peer is None:
                raise ArgumentError("recv: an array in device memory needs a peer")
        received: Received = self._submit(call + tables, None, data, lambda: source[0])
        return received

    def all_gather_v(
        self,
        array: Array,
        out: Array,
        counts: Counts,
        offsets: Counts | None = None,
        *,
        stream: Stream | None = None,
    ) -> Done:
        """Puts rank `i`'s `counts[i]` elements at `offsets[i]` of each `out`, or back to back."""
        send, recv = _pair(array, out, stream)
        blocks = self._blocks("all_gather_v", "output", recv, counts, offsets)
        _expect("all_gather_v", "input", send, blocks[0][self.rank])
        call = ALL_GATHER_V, send.address, recv.address, send.length, send.type, 0, 0
        return self._finish(call, send, recv, blocks)

    def reduce_scatter_v(
        self,
        array: Array,
        out: Array,
        counts: Counts,
        offsets: Counts | None = None,
        *,
        op: Op = "sum",
        stream: Stream | None = None,
    ) -> Done:
        """Gives rank `i` the reduction of all ranks' `counts[i]` elements from `offsets[i]` on."""
        send, recv = _pair(array, out, stream)
        blocks = self._blocks("reduce_scatter_v", "input", send, counts, offsets)
        _expect("reduce_scatter_v", "output", recv, blocks[0][self.rank])
        how = operator(op, send.type)
        call = REDUCE_SCATTER_V, send.address, recv.address, recv.length, send.type, how, 0
        return self._finish(call, send, recv, blocks)

    def gather_v(
        self,
        array: Array,
        out: Array | None,
        counts: Counts | None,
        offsets: Counts | None = None,
        root: int = 0,
        *,
        stream: Stream | None = None,
    ) -> Done:
        """`all_gather_v` into the root alone. Others' `out`, counts and offsets are unused."""
        send, recv = self._towards("gather_v", array, out, root, stream)
        blocks: tuple[Any, ...] = ()
        if recv is not NOTHING:
            counts = _required("gather_v", "counts", counts)
            blocks = self._blocks("gather_v", "output", recv, counts, offsets)
            _expect("gather_v", "input", send, blocks[0][root])
        call = GATHER_V, send.address, recv.address, send.length, send.type, 0, root
        return self._finish(call, send, recv, blocks)

    def scatter_v(
        self,
        array: Array | None,
        out: Array,
        counts: Counts | None,
        offsets: Counts | None = None,
        root: int = 0,
        *,
        stream: Stream | None = None,
    ) -> Done:
        """Gives rank `i` the root's `counts[i]` elements from `offsets[i]` on."""
        send, recv = self._away("scatter_v", array, out, root, stream)
        blocks: tuple[Any, ...] = ()
        if send is not NOTHING:
            counts = _required("scatter_v", "counts", counts)
            blocks = self._blocks("scatter_v", "input", send, counts, offsets)
            _expect("scatter_v", "output", recv, blocks[0][root])
        call = SCATTER_V, send.address, recv.address, recv.length, recv.type, 0, root
        return self._finish(call, send, recv, blocks)

    def all_to_all_v(
        self,
        array: Array,
        out: Array,
        send_counts: Counts,
        recv_counts: Counts,
        send_offsets: Counts | None = None,
        recv_offsets: Counts | None = None,
        *,
        stream: Stream | None = None,
    ) -> Done:
        """Sends `send_counts[i]` elements to rank `i`, and receives `recv_counts[i]` from it."""
        send, recv = _pair(array, out, stream)
        sent = self._blocks("all_to_all_v", "input", send, send_counts, send_offsets)
        received = self._blocks("all_to_all_v", "output", recv, recv_counts, recv_offsets)
        call = ALL_TO_ALL_V, send.address, recv.address, 0, send.type, 0, 0
        return self._finish(call, send, recv, sent + received)

    def _finish(self, call: Call, send: Span, recv: Span, tables: Call = ()) -> Done:
        stream = recv.stream if send is NOTHING else send.stream
        if stream is not None:
            self._admit_device()
        done: Done = self._submit((*call, stream, *tables), send, recv)
        return done

    def _admit_device(self) -> None:
        if not self.uses_cuda:
            raise ArgumentError(
                "the array is in device memory, and this communicator was made before CUDA was "
                "initialised; make it afterwards, or use `comm.split(0)`"
            )

    def _rank(self, name: str, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ArgumentError(f"{name} {rank} is out of range for {self.size} ranks")
        return rank

    def _towards(
        self, call: str, array: Array, out: Array | None, root: int, stream: Stream | None
    ) -> tuple[Span, Span]:
        if self.rank == self._rank("root", root):
            return _pair(array, _required(call, "an output", out), stream)
        return read(array, False, stream), NOTHING

    def _away(
        self, call: str, array: Array | None, out: Array, root: int, stream: Stream | None
    ) -> tuple[Span, Span]:
        if self.rank == self._rank("root", root):
            return _pair(_required(call, "an input", array), out, stream)
        return NOTHING, read(out, True, stream)

    def _blocks(
        self, call: str, role: str, span: Span, counts: Any, offsets: Any
    ) -> "tuple[Table[int], Table[int] | None]":
        """Checks that the blocks lie in `span`, and without offsets, that they fill it."""
        lengths = self._table(call, "counts", counts)
        if offsets is None:
            _expect(call, role, span, sum(lengths))
            return lengths, None
        starts = self._table(call, "offsets", offsets)
        for rank, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            if start + length > span.length:
                raise ArgumentError(
                    f"{call}: the block of rank {rank} ends at element {start + length}, "
                    f"and the {role} has {span.length}"
                )
        return lengths, starts

    def _table(self, call: str, name: str, values: Counts) -> "Table[int]":
        try:
            table = Table("L", list(values))
        except (OverflowError, TypeError):
            raise ArgumentError(f"{call}: {name} must be integers from 0, not {values!r}") from None
        if len(table) != self.size:
            raise ArgumentError(f"{call}: {len(table)} {name} were given for {self.size} ranks")
        return table
