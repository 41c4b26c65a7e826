"""A group's collectives, which run one at a time, in the order made.

Whichever thread needs the oldest one runs it: one that waits for it or for a later one, or else
one of `_threads`.
"""

import contextlib
import threading
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING

import torch

from .. import _errors as plain
from ._errors import UsageError
from ._plan import Plan
from ._threads import threads
from ._tools import untraced
from ._work import Work, callbacks

if TYPE_CHECKING:
    from ._member import Member

_UNSET = timedelta(milliseconds=-1)
_SHORTEST = timedelta(milliseconds=1)


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@untraced
class Collective(Work):
    def __init__(self, queue: "Collectives", plan: Plan, timeout: timedelta) -> None:
        Work.__init__(self, plan)
        self._queue, self.limit = queue, timeout

    def drive(self, seconds: float | None) -> None:
        # A call that has begun cannot be left, so a wait with a limit leaves it to another thread.
        if seconds is None:
            self._queue.run_until(self)

    def lateness(self, seconds: float) -> Exception:
        member = self._queue.member
        absent = () if member.comm.closed else member.comm.diagnose().absent_ranks
        return member.lateness(self.plan.name, seconds, absent)

    def future_taken(self, by_python: bool) -> None:
        self._queue.promised[self] = by_python and (callbacks.depth > 0 or _is_in_backward())
        threads.soon(self._queue.serve)

    def announced(self) -> None:
        self._queue.promised.pop(self, None)


class Collectives:
    def __init__(self, member: "Member") -> None:
        self.member = member
        # Held by the thread that is running one. A signal handler's call gets through to the
        # extension, which refuses it.
        self.turn = threading.RLock()
        self.queued: deque[Collective] = deque()
        self._running: Collective | None = None
        # Those whose futures are not set yet, each with whether it is a DDP hook's.
        self.promised: dict[Collective, bool] = {}

    def unfinished(self) -> list[Collective]:
        queued, running = list(self.queued), self._running
        return [running, *queued] if running else queued

    def run(self, plan: Plan, timeout: timedelta) -> bool:
        """Runs a call at once, unless there is other work to think of."""
        if self.queued or self.promised or self.member.messages.unfinished:
            return False
        if not self.turn.acquire(False):
            return False
        try:
            self._execute(plan, timeout)
        except plain.Error as error:
            raise self.member.label.translate(error) from None
        finally:
            self.end_turn()
        return True

    def end_turn(self) -> None:
        self.turn.release()
        if self.queued:
            threads.later(self.serve)

    def submit(self, work: Collective) -> None:
        if self.promised:
            self._respect_futures(work.plan)
        if self.member.messages.unfinished:
            work.after = self.member.messages.before(work.plan)
        self.queued.append(work)
        threads.later(self.serve)

    def _respect_futures(self, plan: Plan) -> None:
        # A DDP hook such as PowerSGD's makes more collectives in its futures' callbacks. If the next
        # bucket's could overtake those, ranks would make them in different orders.
        while not callbacks.depth and _is_in_backward():
            hooked = [work for work, is_hooked in self.promised.copy().items() if is_hooked]
            if not hooked:
                break
            hooked[0].join(None)
            self.promised.pop(hooked[0], None)
        if plan.name == "barrier":
            # After a barrier, the futures of earlier calls are done.
            futures = [work.future for work in self.promised.copy()]
            plan.after.append(lambda: _wait_for(futures))

    def serve(self) -> None:
        while work := self._run_oldest():
            work.announce()

    def run_until(self, last: Collective) -> None:
        """Returns early if another thread has the turn. That thread sees to the rest."""
        while not last.has_ended and (work := self._run_oldest()):
            if work is not last or work.event is not None:
                work.pass_on()

    def _run_oldest(self) -> Collective | None:
        if not self.queued or not self.turn.acquire(False):
            return None
        try:
            threads.cancel(self.serve)
            if not self.queued:
                return None
            work = self._running = self.queued[0]
            self.queued.popleft()
            try:
                if work.after:
                    self._await_messages(work)
                self._execute(work.plan, work.limit)
            except plain.Error as error:
                work.error = self.member.label.translate(error)
            except BaseException as error:
                # Ctrl-C, or another exception from a signal handler, is for this thread.
                text = f"{work.plan.name} was ended by {error!r}"
                work.error = self.member.label.translate(UsageError(text))
                self.member.revoke()
                if threading.current_thread() is threading.main_thread():
                    threads.soon(work.announce)
                    raise
            finally:
                work.has_ended, work.after, self._running = True, (), None
            if self.member.messages.unfinished:
                self.member.messages.catch_up()
            return work
        finally:
            self.end_turn()

    def _await_messages(self, work: Collective) -> None:
        limit = self.member.limit if work.limit < timedelta(0) else work.limit.total_seconds()
        for message in work.after:
            message.drive(limit or None)
            if not message.has_ended or (message.error and message.plan.outputs):
                # This rank will not make the call, so its peers must not wait for it.
                self.member.revoke()
                cause = message.error or f"it has not ended after {limit} s"
                kind = plain.RemoteError if message.error else plain.Timeout
                text = f"{work.plan.name} needs the tensor of an earlier {message.plan.name}"
                raise kind(f"{text}, and {cause}")

    def _execute(self, plan: Plan, timeout: timedelta) -> None:
        comm = self.member.comm
        if timeout <= _UNSET:
            return plan.run(comm)
        comm.set_timeout(max(timeout, _SHORTEST).total_seconds())
        try:
            plan.run(comm)
        finally:
            with contextlib.suppress(plain.Error):
                comm.set_timeout(self.member.limit)


def _wait_for(futures: list["torch.futures.Future[object]"]) -> None:
    for future in futures:
        with contextlib.suppress(RuntimeError):
            future.wait()
