"""What torch holds for a call that may not have ended."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _errors as plain
from ._errors import UsageError
from ._plan import Plan, Tensors
from ._threads import threads
from ._tools import untraced

# torch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)


class _Callbacks(threading.local):
    depth = 0
    """How many futures' callbacks this thread is inside."""


callbacks = _Callbacks()
# Guards the step from a call that has ended to one that is announced.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _set(value: object) -> Any:
    future = torch._C.Future([])
    future.set_result(value)
    return future


def _result_code(error: BaseException | None) -> int:
    if error is None:
        return _SUCCESS
    return _TIMEOUT if isinstance(error, plain.Timeout) else _COMM_ERROR


@untraced
class _Outcome(dist.Work):
    """The queries that follow from `wait` and `is_completed`."""

    results: Tensors
    source: int | None = None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self.results)

    def source_rank(self) -> int:
        self.wait()
        if self.source is None:
            raise UsageError("only a receive has a source rank")
        return self.source

    _source_rank = source_rank


@untraced
class Work(_Outcome):
    """A collective, a send or a receive.

    It *ends* when its outputs are written, or it has failed. One thread then *announces* that to
    its futures, whose callbacks may do anything.
    """

    has_ended = False
    error: BaseException | None = None
    # The earlier calls on the same memory, which must end before this one starts.
    after: Sequence["Work"] = ()
    event: Any = None
    future: Any = None
    _ended: Any = None
    _result: Any = None
    _success: Any = None
    _announcer: int | None = None

    def __init__(self, plan: Plan) -> None:
        dist.Work.__init__(self)
        self.plan, self.results = plan, plan.results
        self._unannounced = threading.Lock()
        self._unannounced.acquire()

    def drive(self, seconds: float | None) -> None:
        """Does what this thread can to end the call, for at most `seconds`."""
        raise NotImplementedError

    def usual_limit(self) -> float | None:
        """How long a wait lasts if it is given no timeout."""
        return None

    def lateness(self, seconds: float) -> Exception:
        raise NotImplementedError

    def future_taken(self, by_python: bool) -> None:
        """No one may wait for the call itself now."""
        raise NotImplementedError

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else -1.0
        limit = seconds if seconds > 0 else self.usual_limit()
        if not self.join(limit) and not self.has_ended:
            error = self.lateness(limit or 0)
            if not self.has_ended:
                raise error
        if self.error:
            raise self.error
        return True

    def join(self, seconds: float | None) -> bool:
        """Waits for the end and for the callbacks, and raises no error of the call's."""
        began = time.monotonic() if seconds else 0.0
        if not self.has_ended:
            self.drive(seconds)
        if self.has_ended and self.event is None:
            self.announce()
        if self._announcer == threading.get_ident():
            return True
        if seconds is None:
            with self._unannounced:
                return True
        left = seconds and max(began + seconds - time.monotonic(), 0)
        if is_announced := self._unannounced.acquire(timeout=min(left, threading.TIMEOUT_MAX)):
            self._unannounced.release()
        return is_announced

    def is_completed(self) -> bool:
        if not self.has_ended:
            self.drive(0)
        return self.has_ended

    def pass_on(self) -> None:
        """Announces the end, for a thread that is not waiting for this call and must not block."""
        if self.event is not None or not self.announce(with_callbacks=False):
            threads.soon(self.announce)

    def announce(self, with_callbacks: bool = True) -> bool:
        """Sets the futures, unless another thread is doing so. False if that is left undone."""
        with _lock:
            if self._announcer is not None:
                return True
            if self._ended is not None and not with_callbacks:
                return False
            self._announcer = threading.get_ident()
            # A future that is asked for from now on is set by the thread that asks.
            success, result, ended = self._success, self._result, self._ended
        try:
            if self.event is not None:
                self.event.set_result(None)
            if success is not None and self.error is None:
                success.set_result(_SUCCESS)
            if result is not None:
                result.set_result(_result_code(self.error))
            if ended is not None:
                callbacks.depth += 1
                try:
                    ended.set_result(None)
                finally:
                    callbacks.depth -= 1
        finally:
            self.announced()
            self._unannounced.release()
        return True

    def announced(self) -> None:
        pass

    def get_future(self) -> Any:
        with _lock:
            is_new = self.future is None
            if is_new:
                # C++ sees a future's exception only if a callback raised it.
                self._ended = torch._C.Future([])
                self.future = self._ended.then(self._conclude)
                if self._announcer is None:
                    self.future_taken(_is_called_from_python("get_future"))
                else:
                    self._ended.set_result(None)
        return self.future

    def _conclude(self, _: object) -> list[torch.Tensor]:
        if self.error:
            raise self.error
        return list(self.results)

    def get_future_result(self) -> Any:
        with _lock:
            if self._success is None and not _is_called_from_python("get_future_result"):
                # This is the flight recorder, to which any value from Python means success.
                self._success = torch._C.Future([])
                if self._announcer is not None and self.error is None:
                    self._success.set_result(_SUCCESS)
                return self._success
            if self._announcer is not None:
                return _set(_result_code(self.error))
            if self._result is None:
                self._result = torch._C.Future([])
            return self._result


def _is_called_from_python(method: str) -> bool:
    """For that method. Torch's C++ adds no frame, so a caller in Python has the name in its code."""
    frame = sys._getframe(1).f_back
    return frame is not None and method in frame.f_code.co_names


@untraced
class Combined(_Outcome):
    """Several calls as one. With none, it stands for a call that has ended well."""

    def __init__(self, parts: Sequence[Work], results: Tensors, source: int | None = None) -> None:
        dist.Work.__init__(self)
        self._parts, self.results, self.source = parts, results, source

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> Any:
        if not self._parts:
            return _set(list(self.results))
        ended = torch.futures.collect_all([part.get_future() for part in self._parts])
        return ended.then(lambda done: (done.value(), list(self.results))[1])

    def get_future_result(self) -> Any:
        if not self._parts:
            return _set(_SUCCESS)
        ended = torch.futures.collect_all([part.get_future_result() for part in self._parts])
        return ended.then(lambda done: max(part.value() for part in done.value()))
