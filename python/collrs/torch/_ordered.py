"""A group's communicator as a program gets it, whose collectives keep their place among the group's.

The library has not heard of the collectives in the group's queue, so it cannot see to that itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from .._calls import RECV, SEND, Call, Calls
from .._communicator import Communicator, Statistic
from .._core import Span
from .._requests import Request, Step
from ._collectives import UNSET, Collective
from ._plan import Plan

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._member import Member

T = TypeVar("T")


def _is_collective(call: Call) -> bool:
    return call[0] not in (SEND, RECV)


def _in_order(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(self: Ordered, *arguments: Any, **options: Any) -> Any:
        self._member.finish_collectives()
        return method(self._comm, *arguments, **options)

    return call


class Ordered(Communicator):
    def __init__(self, member: Member) -> None:
        comm = self._comm = member.comm
        self._member = member
        self.__dict__.update({name: got for name, got in vars(comm).items() if name != "_handle"})

    @property
    def _handle(self) -> int:  # type: ignore[override]
        return self._comm._handle

    def _open(self) -> int:
        return self._comm._open()

    @classmethod
    def _adopt(cls, handle: int) -> Any:
        return Communicator._adopt(handle)

    def _submit(
        self, call: Call, kept: object, recv: Span, result: Callable[[], object] | None = None
    ) -> object:
        if _is_collective(call):
            self._member.finish_collectives()
        return self._comm._submit(call, kept, recv, result)

    _finish = Calls._finish

    def _request(self, steps: list[Step], pick: Callable[[list[object]], object]) -> Request[Any]:
        if self._member.collectives.unfinished() and any(_is_collective(s.call) for s in steps):
            return _Queued(self, steps, pick)
        return self._comm._request(steps, pick)

    def _run_group(self, calls: list[Call]) -> None:
        if any(map(_is_collective, calls)):
            self._member.finish_collectives()
        self._comm._run_group(calls)

    broadcast_object = _in_order(Communicator.broadcast_object)
    all_gather_object = _in_order(Communicator.all_gather_object)
    split = _in_order(Communicator.split)
    split_mesh = _in_order(Communicator.split_mesh)
    grow = _in_order(Communicator.grow)
    close = _in_order(Communicator.close)

    def shrink(self, excluded: Iterable[int], *, revoke: bool = False) -> Any:
        if not revoke:
            self._member.finish_collectives()
        return self._comm.shrink(excluded, revoke=revoke)

    def stats(self, *, merged: bool = False) -> dict[str, Statistic]:
        if merged:
            self._member.finish_collectives()
        return self._comm.stats(merged=merged)

    def abort(self) -> None:
        self._comm.abort()

    def __del__(self) -> None:  # type: ignore[override]
        """The handle is not this object's to free."""


class _Queued(Request[T]):
    """A request that is given to the library when its turn in the group's queue comes."""

    def __init__(
        self, comm: Ordered, steps: list[Step], pick: Callable[[list[object]], object]
    ) -> None:
        self._queue = comm._member.collectives
        super().__init__(comm._comm, steps, pick)

    def _begin(self) -> None:
        plan = Plan("start", [])
        plan.before.append(super()._begin)
        self._turn = Collective(self._queue, plan, UNSET)
        self._queue.submit(self._turn)

    def _advance(self, seconds: float) -> bool:
        self._turn.join(max(seconds, 0))
        if not self._turn.has_ended:
            return False
        # That step refers to this request.
        self._turn.plan.before.clear()
        if self._handle:
            return super()._advance(seconds)
        self._error, self._is_done = self._turn.error, True  # type: ignore[assignment]
        return True

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        def add(_: object) -> None:
            if self._handle:
                Request.add_done_callback(self, callback)
            else:
                self._call_back(callback)

        self._turn.get_future().add_done_callback(add)
