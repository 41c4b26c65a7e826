"""A group's collectives, which run one at a time, in the order made.

Whichever thread needs the oldest one runs it: one that waits for it or for a later one, or else
one of `_threads`.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence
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

UNSET = timedelta(milliseconds=-1)
_SHORTEST = timedelta(milliseconds=1)


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@untraced
class Collective(Work):
    # Whether a future's callback made it.
    is_nested = False
    # The calls whose futures' callbacks must have run before it joins the queue.
    hooks: Sequence["Collective"] = ()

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
        if self in self._queue.promised:
            self._queue.fulfil(self)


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
        # Those that wait for a hook's callbacks. It is empty whenever `promised` is.
        self._held: list[Collective] = []
        self._holding = threading.RLock()

    def unfinished(self) -> list[Collective]:
        """Oldest first. A call moves on meanwhile, so it may be listed twice, but is never missed."""
        held, queued, running = self._held.copy(), list(self.queued), self._running
        return [running, *queued, *held] if running else queued + held

    def earlier(self) -> list[Collective]:
        """The unfinished calls that one which this thread makes now would follow."""
        if not callbacks.depth:
            return self.unfinished()
        with self._holding:
            return [work for work in self.unfinished() if work not in self._held]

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
        work.is_nested = callbacks.depth > 0
        if self.member.messages.unfinished:
            work.after = self.member.messages.before(work.plan)
        if self.promised and self._holds(work):
            return
        self.queued.append(work)
        threads.later(self.serve)

    def _holds(self, work: Collective) -> bool:
        """Keeps a call out of the queue, if it must follow the callbacks of earlier ones.

        A DDP hook such as PowerSGD's makes more collectives in its futures' callbacks. If the next
        bucket's could overtake those, ranks would make them in different orders.
        """
        with self._holding:
            promised = self.promised.copy()
            if work.plan.name == "barrier":
                # After a barrier, the futures of earlier calls are done.
                later = self._held if work.is_nested else []
                futures = [other.future for other in promised if other not in later]
                work.plan.after.append(lambda: _wait_for(futures))
            if work.is_nested:
                return False
            if _is_in_backward():
                work.hooks = [other for other, is_hooked in promised.items() if is_hooked]
            if not work.hooks and not self._held:
                return False
            self._held.append(work)
            return True

    def fulfil(self, done: Collective) -> None:
        """Notes that a call's callbacks have run, and queues what was held for them."""
        with self._holding:
            pending = self.promised.copy()
            pending.pop(done, None)
            is_nesting = any(is_hooked and work.is_nested for work, is_hooked in pending.items())
            ready = []
            for work in self._held:
                if work.hooks and (is_nesting or any(hook in pending for hook in work.hooks)):
                    break
                work.hooks = ()
                ready.append(work)
            # In one step, so that the first one's callbacks cannot get between them.
            self.queued.extend(ready)
            del self._held[: len(ready)]
            self.promised.pop(done, None)
        if ready:
            threads.soon(self.serve)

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
        if timeout <= UNSET:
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
