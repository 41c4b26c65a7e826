"""The communicator: making one, its health, its statistics and its end."""

from __future__ import annotations

import json
import os
import threading
from array import array as Table
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypedDict, TypeVar

from . import _core, _objects
from ._blobs import BlobCalls
from ._calls import Call
from ._core import Span
from ._errors import ArgumentError, Fault, UsageError
from ._groups import Group, Starter
from ._requests import Request, Step, finish_requests

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

_core.set_main_thread(threading.main_thread().ident)
os.register_at_fork(after_in_child=lambda: _core.set_main_thread(threading.get_ident()))


class Statistic(TypedDict):
    """A series of values: their number, their sum and the greatest."""

    count: int
    value: int
    max: int


class Diagnosis(NamedTuple):
    """What one rank knows of its communicator's trouble. The fields are those of `Error`."""

    fault: Fault | None
    failed_ranks: tuple[int, ...]
    absent_ranks: tuple[int, ...]


class Recovery(NamedTuple):
    """What the survivors of a communicator agree on."""

    comm: Communicator
    members: tuple[int, ...]
    """Each new rank's old number."""
    completed: int
    """The number of the last collective that all of them completed."""


def unique_id() -> bytes:
    """Makes the id for one `Communicator.from_id`. It holds the job's secret.

    This process must live until all ranks have joined.
    """
    return _core.unique_id(0)


def _integers(name: str, values: Iterable[int]) -> bytes:
    try:
        return Table("i", list(values)).tobytes()
    except (OverflowError, TypeError):
        raise ArgumentError(f"{name} must be a list of small integers, not {values!r}") from None


class Communicator(BlobCalls[None, int, memoryview, list[memoryview], dict[int, list[memoryview]]]):
    """One rank's end of a group of ranks, which all make the same collective calls in one order.

    As a context manager it closes when the block ends, and aborts if that raised. One thread at a
    time makes collectives. Any thread may send, receive, wait, query or abort.

    The main thread runs Python's signal handlers every 50 ms while it waits. If one raises, as
    Ctrl-C's does, the call ends with that exception:

    - After a blocking call, its arrays are no longer in use. The communicator has failed on every
      rank, with an error that names this one, and `recover` makes a new one.
    - The making of a communicator fails on the ranks that had come. It cannot be interrupted while
      it asks Hydra for rank 0's host, or under `COLLRS_COMM_BLOCKING=0`.
    - After `Request.wait`, the request goes on. After `close`, the communicator is aborted.

    A handler may abort, close or revoke the communicator that its thread is waiting on, but not
    communicate on it. It may use others.
    """

    _handle = 0

    def __init__(self) -> None:
        raise TypeError("make a communicator with Communicator.from_env, from_id or local")

    @classmethod
    def _adopt(cls, handle: int) -> Self:
        comm = cls.__new__(cls)
        comm._handle = handle
        comm.rank, comm.size, comm.uses_cuda = _core.place(handle)
        return comm

    @classmethod
    def from_env(cls) -> Self:
        """Joins the job that launched this process. With no launcher it has one rank."""
        return cls._adopt(_core.init_from_env())

    @classmethod
    def from_id(cls, unique_id: bytes, rank: int, size: int, *, name: str | None = None) -> Self:
        """Joins as `rank` of `size`, and returns when all have. Messages call it `name`."""
        return cls._adopt(_core.init_rank(unique_id, rank, size, name))

    @classmethod
    def local(cls) -> Self:
        """One rank, whatever launched this process. It has no socket or thread."""
        return cls._adopt(_core.init_alone())

    @classmethod
    def join(cls, unique_id: bytes, rank: int, size: int) -> Self:
        """Joins a communicator that is growing to `size`, with an id from its `invite`."""
        return cls._adopt(_core.grow(0, unique_id, rank, size))

    def _open(self) -> int:
        if not self._handle:
            raise UsageError("the communicator is closed")
        return self._handle

    def _submit(
        self, call: Call, kept: object, recv: Span, result: Callable[[], object] | None = None
    ) -> object:
        _core.run(self._handle or self._open(), call)
        if recv.flush:
            recv.flush()
        return result() if result else None

    def _finish(self, call: Call, send: Span, recv: Span, tables: Call = ()) -> None:
        # The usual case, by the shortest way.
        if tables or recv.flush or send.stream is not None or recv.stream is not None:
            super()._finish(call, send, recv, tables)
        else:
            _core.run(self._handle or self._open(), call)

    def _request(self, steps: list[Step], pick: Callable[[list[object]], object]) -> Request[Any]:
        return Request(self, steps, pick)

    def _run_group(self, calls: list[Call]) -> None:
        _core.run_group(self._open(), calls)

    @property
    def start(self) -> Starter:
        """The same calls in the background: `comm.start.all_reduce(x)` gives a `Request`."""
        return Starter(self)

    def group(self) -> Group:
        """An empty group of calls."""
        return Group(self)

    def broadcast_object(self, value: T, root: int = 0) -> T:
        """Gives the root its own `value`, and every other rank a copy of that, by pickle."""
        copy: T = _objects.broadcast(self, value, root)
        return copy

    def all_gather_object(self, value: T) -> list[T]:
        """Gives every rank copies of all ranks' values, in rank order, by pickle."""
        return _objects.all_gather(self, value)

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Makes a communicator of the ranks of each colour, ordered by `key` and then by rank.

        All ranks call it. One whose colour is None gets None.
        """
        if color is not None and not 0 <= color < 2**31:
            raise ArgumentError(f"color is {color}, not None or from 0 to 2**31 - 1")
        handle = _core.split(self._open(), -1 if color is None else color, key)
        return self._adopt(handle) if handle else None

    def split_mesh(self, shape: Iterable[int], axes: Iterable[int]) -> Self:
        """Lays the ranks out in `shape`, row-major, and joins those that differ only on `axes`."""
        tables = _integers("shape", shape), _integers("axes", axes)
        return self._adopt(_core.split_mesh(self._open(), *tables))

    def shrink(self, excluded: Iterable[int], *, revoke: bool = False) -> Self:
        """Makes a communicator of all ranks but `excluded`, who do not call and may be dead.

        With `revoke`, this one is revoked first.
        """
        return self._adopt(_core.shrink(self._open(), _integers("excluded", excluded), revoke))

    def recover(self) -> Recovery:
        """Revokes this communicator, and makes one of the ranks that are left, who all call."""
        members, completed = Table("i", [0] * self.size), Table("Q", [0])
        addresses = members.buffer_info()[0], completed.buffer_info()[0]
        comm = self._adopt(_core.recover(self._open(), *addresses))
        return Recovery(comm, tuple(members[: comm.size]), completed[0])

    def invite(self) -> bytes:
        """Makes the id that newcomers `join` one `grow` with."""
        return _core.unique_id(self._open())

    def grow(self, size: int, unique_id: bytes | None = None) -> Self:
        """Makes a communicator of these ranks and newcomers. The one that invited passes the id."""
        return self._adopt(_core.grow(self._open(), unique_id, -1, size))

    def revoke(self) -> None:
        """Stops the communicator on every rank. It can still be shrunk or recovered."""
        _core.revoke_now(self._open())

    def set_timeout(self, seconds: float | None) -> None:
        """Sets how long a call may wait for a peer before it raises `Timeout`. None is for ever."""
        if seconds is not None and not seconds > 0:
            raise ArgumentError(f"the timeout is {seconds}, not None or a positive number")
        _core.set_timeout(self._open(), seconds or 0)

    def set_length_limit(self, limit: int) -> None:
        """Sets the most bytes in one string of the calls on bytes. It is 1 GiB at first."""
        if limit < 0:
            raise ArgumentError(f"the length limit is {limit}, which is negative")
        _core.swap_length_limit(self._open(), limit)

    def check(self) -> None:
        """Raises the error that has stopped the communicator, if one has, as on a stream."""
        _core.check(self._open())

    def diagnose(self) -> Diagnosis:
        """Says what is wrong, if anything is. Any thread may ask, also while a call waits."""
        fault, failed, absent = _core.diagnose(self._open(), True)
        return Diagnosis(Fault(fault) if fault else None, tuple(failed), tuple(absent))

    def stats(self, *, merged: bool = False) -> dict[str, Statistic]:
        """This rank's statistics by name. With `merged`, a collective, those of all ranks."""
        document = json.loads(_core.statistics(self._open(), merged))
        statistics: dict[str, Statistic] = document["statistics"]
        return statistics

    def add_stat(self, name: str, value: int) -> None:
        """Adds one value to a statistic of your own."""
        if not 0 <= value < 2**64:
            raise ArgumentError(f"the value is {value}, not from 0 to 2**64 - 1")
        _core.add_statistic(self._open(), name, value)

    def reset_stats(self) -> None:
        """Zeroes this rank's statistics."""
        _core.reset_statistics(self._open())

    @property
    def closed(self) -> bool:
        return not self._handle

    def close(self) -> None:
        """Waits for this rank's requests, and frees the communicator. Peers need not call."""
        try:
            finish_requests(self)
        except BaseException:
            self.abort()
            raise
        _core.destroy(self.__dict__.pop("_handle", 0))

    def abort(self) -> None:
        """Frees the communicator at once, from any thread. Its unfinished calls raise."""
        _core.abort_now(self.__dict__.pop("_handle", 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __del__(self, destroy: Callable[[int], None] = _core.destroy) -> None:
        destroy(self._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a communicator belongs to its process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<collrs.Communicator: rank {self.rank} of {self.size}{state}>"
