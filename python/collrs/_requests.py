"""Calls that run in the background."""

from __future__ import annotations

import atexit
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from . import _core
from ._calls import Call
from ._core import Span
from ._errors import ArgumentError, Error, Timeout

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._communicator import Communicator

T_co = TypeVar("T_co", covariant=True)

# How often a wait lets signal handlers run, in seconds.
_SLICE = 0.05


class Step(NamedTuple):
    """A call that has yet to run, with what `Calls._submit` was given."""

    call: Call
    kept: object
    recv: Span
    result: Callable[[], object] | None

    def conclude(self) -> object:
        if self.recv.flush:
            self.recv.flush()
        return self.result() if self.result else None


class Request(Generic[T_co]):
    """A call, or a group, that has been started. Its arrays are its own until it is done.

    It keeps them alive, even if it is dropped. Any thread may use it.
    """

    _handle = 0

    def __init__(
        self, comm: Communicator, steps: list[Step], pick: Callable[[list[object]], object]
    ) -> None:
        self._comm, self._steps, self._pick = comm, steps, pick
        self._lock = threading.RLock()
        self._is_done = False
        self._value: object = None
        self._error: Exception | None = None
        self._begin()

    def _begin(self) -> None:
        _in_flight.add(self)
        try:
            self._handle = _core.start_group(self._comm._open(), [s.call for s in self._steps])
        except Exception:
            _in_flight.discard(self)
            raise

    def __del__(self, free: Callable[[int], None] = _core.free_request) -> None:
        free(self._handle)

    def done(self) -> bool:
        """Whether it has ended, well or not. Once this is true, the outputs can be read."""
        return self._is_done or self._advance(0)

    def wait(self, timeout: float | None = None) -> T_co:
        """Waits for the end, and gives the call's result or raises its error.

        After `timeout` seconds it raises `Timeout`. Neither that nor Ctrl-C stops the call.
        """
        if timeout is not None and not timeout >= 0:
            raise ArgumentError(f"timeout is {timeout}, not a number of seconds from 0")
        if not self._await(math.inf if timeout is None else timeout):
            absent = self._comm.diagnose().absent_ranks if not self._comm.closed else ()
            waiting = f"; it waits for rank {', '.join(map(str, absent))}" if absent else ""
            if not self.done():
                raise Timeout(
                    f"the request is not done after {timeout} s{waiting}", None, (), absent
                )
        if self._error:
            raise self._error
        return cast(T_co, self._value)

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Has a thread of the library call `callback` with this request, once it is done."""
        _core.on_complete(self._handle, functools.partial(self._call_back, callback))

    def _call_back(self, callback: Callable[[Self], object]) -> None:
        self.done()
        callback(self)

    def _await(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_done and not self._advance(min(_SLICE, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return False
        return True

    def _advance(self, seconds: float) -> bool:
        failure: Exception | None = None
        try:
            if not _core.wait_request(self._handle, seconds, self._comm._handle):
                return False
        except Error as error:
            failure = error
        with self._lock:
            if not self._is_done:
                try:
                    if not failure:
                        self._value = self._pick([step.conclude() for step in self._steps])
                except RuntimeError as error:
                    # Torch refused to copy to an output.
                    failure = error
                self._error, self._is_done, self._steps = failure, True, []
                _in_flight.discard(self)
        return True


class _InFlight:
    """Holds the requests that are not known to be done, since the library may use their arrays."""

    def __init__(self) -> None:
        self._requests: set[Request[Any]] = set()
        self._sweep_at = 0

    def add(self, request: Request[Any]) -> None:
        if len(self._requests) > self._sweep_at:
            for other in self.all():
                other.done()
            self._sweep_at = 2 * len(self._requests)
        self._requests.add(request)

    def discard(self, request: Request[Any]) -> None:
        self._requests.discard(request)

    def all(self) -> list[Request[Any]]:
        return [request for request in list(self._requests) if request._handle]


_in_flight = _InFlight()


def finish_requests(comm: Communicator) -> None:
    """Waits for the requests of `comm`."""
    for request in _in_flight.all():
        if request._comm is comm:
            request._await(math.inf)


@atexit.register
def _stop_requests() -> None:
    """Python is about to free the arrays."""
    for request in _in_flight.all():
        if not request.done():
            request._comm.abort()
    _core.end_callbacks()


def _forget_requests() -> None:
    """A forked child has none of the threads that do the work."""
    for request in _in_flight.all():
        request._handle = 0
    _core.reset_callbacks()


os.register_at_fork(after_in_child=_forget_requests)
