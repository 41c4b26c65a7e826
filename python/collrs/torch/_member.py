"""This rank's part in a group: its communicator, its unfinished calls, and how they end."""

import atexit
import contextlib
import ctypes
import math
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from array import array as Table
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from .. import _core
from .. import _errors as plain
from .._communicator import Communicator
from ._collectives import Collectives
from ._errors import Label, UsageError, name_ranks
from ._messages import Messages
from ._threads import threads
from ._work import Work

if TYPE_CHECKING:
    from ._ordered import Ordered

# How long a destroy waits for unfinished calls before it leaves them to the background, and how
# long a process waits for them after an uncaught exception. In seconds.
_FLUSH_LIMIT = 5.0
_SLICE = 0.02
# How long it waits for its sends before it tells its peers that it makes no more collectives.
_NOTICE = 1.0


class _Unformed(Communicator):
    """Stands in until the first reconfigure."""

    def __init__(self) -> None:
        pass

    def _open(self) -> int:
        raise plain.UsageError("the group has no members until it is reconfigured")


class Member:
    def __init__(
        self,
        comm: Communicator | None,
        rank: int,
        label: Label,
        backend: str,
        timeout: timedelta,
        store: dist.Store,
    ) -> None:
        """`backend` is the name that the program chose."""
        self.backend, self.timeout, self.store = backend, timeout, store
        self.collectives, self.messages = Collectives(self), Messages(self)
        # How many collectives torch has asked for.
        self.sequence = Table("Q", [0])
        # Holds the list of the calls that are being coalesced, if any are.
        self.batches: list[list[Work]] = []
        # What `communicator` has given the program.
        self.ordered: Ordered | None = None
        self._lock = threading.Lock()
        self._adopt(comm or _Unformed(), rank, label)
        _exit.watch(self)

    def _adopt(self, comm: Communicator, rank: int, label: Label) -> None:
        if not comm.closed:
            _core.fail_only_dependents(comm._handle)
        self.comm, self.label, self.rank, self.size = comm, label, rank, len(label.ranks)
        self.place = rank, self.size
        self.is_closing = False
        self.set_timeout(self.timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout, self.limit = timeout, timeout.total_seconds() or None
        if not self.comm.closed:
            self.comm.set_timeout(self.limit)

    def lateness(self, what: str, seconds: float, absent: Sequence[int]) -> Exception:
        """The error of a wait that ran out. The call goes on."""
        text = f"{what} timed out after {seconds} s"
        if absent:
            text += f"; it waits for {name_ranks([self.label.ranks[rank] for rank in absent])}"
        return self.label.translate(plain.Timeout(text, None, (), absent))

    def revoke(self) -> None:
        with contextlib.suppress(plain.Error):
            self.comm.revoke()

    def replace(self, comm: Communicator, label: Label) -> None:
        """Goes on with another communicator. Unfinished calls fail."""
        self._free()
        self.finish_collectives()
        self.sequence[0] = 0
        self._adopt(comm, comm.rank, label)

    def finish_collectives(self) -> None:
        for work in self.collectives.earlier():
            work.drive(None)
            while not work.has_ended:
                work.join(_SLICE)
            work.pass_on()

    def abort(self) -> None:
        self.is_closing = True
        self.comm.abort()
        self._give_up()

    def close(self) -> None:
        """Lets the sends and collectives that were started finish, in the background if they take
        long. Receives are dropped."""
        self.is_closing = True
        try:
            if self.owes():
                self.messages.announce_closing()
            if self.flush(_FLUSH_LIMIT):
                self._free()
            else:
                threads.soon(self._close_when_idle)
        except BaseException:
            self.abort()
            raise

    def _close_when_idle(self) -> None:
        self.flush(self.limit or math.inf)
        self._free()

    def flush(self, seconds: float) -> bool:
        """Whether all that this rank owes its peers is done within `seconds`."""
        deadline = time.monotonic() + seconds
        notice_at = time.monotonic() + _NOTICE
        while self.owes():
            if time.monotonic() >= deadline:
                return False
            # A receiver may be waiting in a collective that this rank will never make.
            if time.monotonic() >= notice_at and not self.collectives.unfinished():
                notice_at = math.inf
                with contextlib.suppress(plain.Error):
                    _core.end_collectives(self.comm._open())
            if not (owed := self._owed()):
                time.sleep(0.001)
            for work in owed:
                if not work.has_ended and not work.join(_SLICE):
                    break
        return True

    def owes(self) -> bool:
        return not self.comm.closed and bool(self._owed() or self.messages.running_sends())

    def _owed(self) -> list[Work]:
        return [*self.collectives.unfinished(), *self.messages.sends()]

    def _free(self) -> None:
        with self._lock:
            # An abort with only our messages in flight fails no call that peers can still finish.
            if self.messages.unfinished or self.messages.running or self.collectives.unfinished():
                self.comm.abort()
            else:
                self.comm.close()
        self._give_up()

    def _give_up(self) -> None:
        if self.messages.unfinished:
            self.messages.give_up(self.label.translate(UsageError("the group was destroyed")))


class _Exit:
    """Delivers what the process has started, when it ends."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._is_registered = False

    def watch(self, member: Member) -> None:
        self._members.add(member)
        if not self._is_registered:
            self._is_registered = True
            # A worker of multiprocessing runs only its own exit handlers.
            if multiprocessing.parent_process():
                multiprocessing.util.Finalize(None, self._end_worker, exitpriority=-100)
            atexit.register(lambda: self._flush_all(hasattr(sys, "last_value"), False))

    def _end_worker(self) -> None:
        # `torch.multiprocessing.spawn` turns a worker's exception into an exit with status 1.
        error = sys.exc_info()[1]
        has_failed = (
            error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None
        )
        own = threading.current_thread()
        others = [other for other in threading.enumerate() if not other.daemon and other is not own]

        def close() -> None:
            for thread in others:
                thread.join()
            self._flush_all(has_failed, True)

        # The worker's other threads may go on using a group, and are joined after this.
        if others:
            threading.Thread(target=close).start()
        else:
            close()

    def _flush_all(self, has_failed: bool, is_last: bool) -> None:
        """Unless this `is_last`, the program's own exit handlers may still use the groups."""
        members = [member for member in self._members if not member.comm.closed]
        has_callers = is_last and any(member.messages.running for member in members)
        if any(member.owes() for member in members):
            for member in members:
                member.messages.announce_closing()
        for member in members:
            if not member.flush(_FLUSH_LIMIT if has_failed else member.limit or math.inf):
                member.abort()
            elif is_last:
                member.close()
            elif member.messages.unfinished:
                # Python must not free tensors that the library may still use.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(member))
        threads.finish(_FLUSH_LIMIT)
        if has_callers:
            # Their calls have failed. They too must be out of torch before Python ends.
            deadline = time.monotonic() + _FLUSH_LIMIT
            while any(each.messages.running for each in members) and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(5 * _SLICE)


_exit = _Exit()
