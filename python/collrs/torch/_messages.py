"""A group's sends and receives, which run beside each other and beside its collectives.

A message is held back only while an earlier call writes memory that it uses, or reads memory that
it writes. Two receives into one tensor do not wait for each other.
"""

import contextlib
import ctypes
import math
import threading
import time
from array import array as Table
from collections import defaultdict, deque
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _core
from .. import _errors as plain
from .._calls import RECV_BYTES, SEND_BYTES, Call
from ._errors import ArgumentError, UsageError
from ._plan import Plan
from ._threads import threads
from ._tools import untraced
from ._work import Work

if TYPE_CHECKING:
    from ._member import Member

ANY = -1
# The flags of `collrsSendFlags` and `collrsRecvFlags`.
_UP_TO, _INDEPENDENT, _NO_TIMEOUT = 1, 2, 4
# The tag of the empty message that says that a rank will make no more receives. The library has
# no tag that torch lacks, so this is one that no program would choose.
_CLOSING = 2_061_847_393
# How often a wait lets signal handlers run, in seconds.
_SLICE = 0.05


class Transfer(Plan):
    """The plan of a send or a receive. A receive takes any message that fits its tensor."""

    __slots__ = "is_send", "peer", "region", "source", "tag"

    def __init__(self, is_send: bool, tensor: Tensor, peer: int, tag: int) -> None:
        name = "send" if is_send else "recvAnySource" if peer == ANY else "recv"
        if tag < 0 or tag == _CLOSING:
            why = "negative" if tag < 0 else "kept for the backend's own use"
            raise ArgumentError(f"{name}: the tag is {tag}, which is {why}")
        super().__init__(name, [tensor])
        self.is_send, self.peer, self.tag = is_send, peer, tag
        self.source = Table("i", [peer])
        if is_send:
            self.region = self.read(self.results)
        else:
            # A short message leaves the rest of the tensor as it was.
            self.region = self.update(self.results)

    def call(self, flags: int) -> Call:
        (address, size), flags = self.region, flags | _INDEPENDENT
        if self.is_send:
            return SEND_BYTES, address, 0, size, flags, self.tag, self.peer
        return RECV_BYTES, 0, address, size, flags | _UP_TO, self.tag, self.peer, None, self.source

    def rivals(self, other: "Transfer") -> bool:
        """Whether the two could be matched in each other's place."""
        is_same_peer = self.peer == other.peer or ANY in (self.peer, other.peer)
        return self.is_send == other.is_send and self.tag == other.tag and is_same_peer


@untraced
class Message(Work):
    plan: Transfer
    # The library's request, while it has one.
    request = 0
    # Whether it is a `dist.send` or `dist.recv`, whose caller gets no `Work`.
    is_synchronous = False

    def __init__(self, messages: "Messages", plan: Transfer) -> None:
        Work.__init__(self, plan)
        self._messages = messages
        self.storage = plan.results[0].untyped_storage().data_ptr()

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return Work.wait(self, timeout)
        except BaseException as error:
            if self.is_synchronous and error is not self.error:
                self._messages.abandon(self, error)
            raise

    def drive(self, seconds: float | None) -> None:
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not self.has_ended:
            left = deadline - time.monotonic()
            if self.request:
                self._messages.test(self, min(left, _SLICE))
            elif left > 0:
                # It is held back, or for this rank itself.
                time.sleep(min(left, 0.0002))
            if left <= 0:
                break

    def usual_limit(self) -> float | None:
        return self._messages.member.limit

    def lateness(self, seconds: float) -> Exception:
        absent = () if self.plan.peer == ANY else (self.plan.peer,)
        what = f"{self.plan.name} with tag {self.plan.tag}"
        if any(not work.has_ended for work in self.after):
            what, absent = f"{what}, which follows an earlier call on its tensor,", ()
        return self._messages.member.lateness(what, seconds, absent)

    def future_taken(self, by_python: bool) -> None:
        threads.soon(self._messages.watch)


class Messages:
    def __init__(self, member: "Member") -> None:
        self.member = member
        self._lock = threading.RLock()
        # These are ordered sets. The library may be using the tensors of the unfinished.
        self.unfinished: dict[Message, None] = {}
        # The calls that threads are making in `run`.
        self.running: dict[Transfer, None] = {}
        self._by_storage: dict[tuple[int, bool], dict[Message, None]] = {}
        self._unwatched: dict[Message, None] = {}
        # Receives whose bytes must still be copied to their tensors.
        self._staged: dict[Message, None] = {}
        self._held: list[Message] = []
        # By tag: what this rank has sent to itself, and its receives that wait for that.
        self._own_sent: defaultdict[int, deque[bytes]] = defaultdict(deque)
        self._own_wanted: defaultdict[int, deque[Message]] = defaultdict(deque)
        self._closing_notices: dict[int, Message] = {}
        self._has_announced = False

    def run(self, plan: Transfer) -> bool:
        """Makes a call that its caller waits for, unless there is other work to think of."""
        member = self.member
        if self.unfinished or member.collectives.unfinished() or self._is_own(plan):
            return False
        plan.calls.append(plan.call(0))
        try:
            self.running[plan] = None
            # A thread that began to close the group before now may not have seen this call.
            if member.is_closing:
                raise UsageError("the group was destroyed")
            plan.run(member.comm)
        except plain.Error as error:
            raise member.label.translate(error) from None
        finally:
            self.running.pop(plan, None)
        return True

    def before(self, plan: Plan) -> list[Work]:
        """The messages that a collective must wait for."""
        return [message for message in self.unfinished.copy() if plan.follows(message.plan)]

    def submit(self, message: Message) -> None:
        plan = message.plan
        with self._lock:
            opposite = self._by_storage.get((message.storage, not plan.is_send), ())
            earlier = [*self.member.collectives.unfinished(), *opposite]
            message.after = [work for work in earlier if plan.follows(work.plan)]
            self.unfinished[message] = None
            self._by_storage.setdefault((message.storage, plan.is_send), {})[message] = None
            if self._may_start(message, self._held):
                self._start(message)
                # A message to this rank itself can end a receive.
                if self._held:
                    self._release()
            else:
                self._held.append(message)

    def abandon(self, message: Message, cause: BaseException) -> None:
        """Fails the group for a synchronous call that has raised, as `run` does. Left posted, it
        would use a tensor that its caller has taken back, and take the next call's message."""
        self.member.revoke()
        text = f"{message.plan.name} was ended by {cause!r}"
        with self._lock:
            if not message.has_ended and not message.request:
                for waiting in (self._held, self._own_wanted[message.plan.tag]):
                    if message in waiting:
                        waiting.remove(message)
                self._end(message, self.member.label.translate(UsageError(text)))
                self._release()
        message.drive(None)

    def catch_up(self) -> None:
        """Writes the outputs that have come, and starts what need be held back no longer."""
        for message in self._staged.copy():
            self.test(message, 0)
        self._release()

    def watch(self) -> None:
        """Arranges to hear of the end of the messages that no one has waited for so far."""
        with self._lock:
            unwatched, self._unwatched = self._unwatched, {}
            for message in unwatched:
                if message.request:
                    self._watch(message)

    def _watch(self, message: Message) -> None:
        _core.on_complete(message.request, lambda: self.test(message, 0))

    def _is_own(self, plan: Transfer) -> bool:
        if plan.peer == ANY:
            return self.member.size == 1 or bool(self._own_sent.get(plan.tag))
        return plan.peer == self.member.rank

    def _may_start(self, message: Message, held: list[Message]) -> bool:
        return all(work.has_ended for work in message.after) and not any(
            message.plan.rivals(other.plan) for other in held
        )

    def _release(self) -> None:
        with self._lock:
            # Starting one can end it, and so let others start.
            while self._held:
                waiting, self._held, still_held = self._held, [], list[Message]()
                for message in waiting:
                    if self._may_start(message, still_held):
                        self._start(message)
                    else:
                        still_held.append(message)
                self._held = still_held
                if len(still_held) == len(waiting):
                    break

    def _start(self, message: Message) -> None:
        plan, earlier, message.after = message.plan, message.after, ()
        if error := next(
            (work.error for work in earlier if work.plan.outputs and work.error), None
        ):
            return self._end(message, error)
        try:
            handle = self.member.comm._open()
            for step in plan.before:
                step()
            if self._is_own(plan):
                return self._start_own(message)
            message.request = _core.start_group(handle, [plan.call(_NO_TIMEOUT)])
        except plain.Error as error:
            return self._end(message, self.member.label.translate(error))
        if plan.after:
            self._staged[message] = None
        self._unwatched[message] = None
        threads.later(self.watch)

    def _start_own(self, message: Message) -> None:
        sent, wanted = self._own_sent[message.plan.tag], self._own_wanted[message.plan.tag]
        if message.plan.is_send:
            address, size = message.plan.region
            sent.append(bytes((ctypes.c_char * size).from_address(address)))
            self._end(message, None)
        else:
            wanted.append(message)
        while sent and wanted:
            data, receive = sent.popleft(), wanted.popleft()
            (address, size), error = receive.plan.region, None
            if len(data) > size:
                text = f"this rank sent itself {len(data)} bytes, and its receive takes {size}"
                error = self.member.label.translate(plain.MismatchError(text))
            else:
                ctypes.memmove(address, data, len(data))
                receive.plan.source[0] = self.member.rank
            self._end(receive, error)

    def test(self, message: Message, seconds: float) -> None:
        """Ends a message if the library is done with it, or is within `seconds`."""
        error = None
        try:
            request = message.request
            if not request or not _core.wait_request(request, seconds, self.member.comm._handle):
                return
        except plain.Error as failure:
            error = self.member.label.translate(failure)
        with self._lock:
            # Another thread may have been quicker, and freed the request.
            if message.request:
                _core.free_request(message.request)
                message.request = 0
                self._end(message, error)
                self._release()

    def _end(self, message: Message, error: BaseException | None) -> None:
        plan = message.plan
        try:
            for step in () if error else plan.after:
                step()
        except RuntimeError as refusal:
            error = refusal
        message.source = None if plan.is_send else plan.source[0]
        message.error, message.has_ended = error, True
        key = message.storage, plan.is_send
        del self.unfinished[message], self._by_storage[key][message]
        if not self._by_storage[key]:
            del self._by_storage[key]
        self._staged.pop(message, None)
        self._unwatched.pop(message, None)
        if not self._unwatched:
            threads.cancel(self.watch)
        message.pass_on()

    def sends(self) -> list[Message]:
        """The unfinished sends, but for those that their receivers will never take."""
        return [
            message
            for message in self.unfinished.copy()
            if message.plan.is_send and not self._is_hopeless(message.plan)
        ]

    def running_sends(self) -> list[Transfer]:
        """The same, of the calls in `run`."""
        return [
            plan for plan in self.running.copy() if plan.is_send and not self._is_hopeless(plan)
        ]

    def _is_hopeless(self, send: Transfer) -> bool:
        notice = self._closing_notices.get(send.peer)
        return send.tag == _CLOSING or bool(notice and notice.is_completed())

    def announce_closing(self) -> None:
        """For a rank that stays only to finish its own work. Without this, two such ranks would wait
        for each other's receives."""
        member, sends = self.member, [send.plan for send in self.sends()] + self.running_sends()
        for peer in {send.peer for send in sends}.difference(self._closing_notices):
            self._closing_notices[peer] = self._notice(False, peer)
            self.submit(self._closing_notices[peer])
        peers, self._has_announced = range(0 if self._has_announced else member.size), True
        for peer in peers:
            if peer != member.rank:
                self.submit(self._notice(True, peer))

    def _notice(self, is_send: bool, peer: int) -> Message:
        plan = Transfer(is_send, torch.empty(0, device="cpu"), peer, 0)
        plan.tag = _CLOSING
        return Message(self, plan)

    def give_up(self, error: BaseException) -> None:
        """Ends every message, once the communicator has stopped."""
        with self._lock:
            self._held.clear()
            for message in list(self.unfinished):
                if message.request:
                    self.test(message, 0)
                if not message.has_ended:
                    with contextlib.suppress(plain.Error):
                        _core.free_request(message.request)
                    message.request = 0
                    self._end(message, error)
            self._own_sent.clear()
            self._own_wanted.clear()
            self._closing_notices.clear()
