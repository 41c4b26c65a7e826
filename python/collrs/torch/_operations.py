"""The operations of a backend, under the names and with the arguments that torch calls them by."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from .. import _errors as plain
from . import _plans as plans
from ._collectives import Collective
from ._errors import ArgumentError, UsageError
from ._member import Member
from ._membership import Membership
from ._messages import ANY, Message, Transfer
from ._operands import only
from ._plan import Plan
from ._sparse import SparseSum
from ._tools import begin_event, untraced
from ._work import Combined

NAME = "collrs"

Tensors = list[Tensor]
_TORCH = vars(dist.distributed_c10d)


def finished_work() -> Any:
    """The cheapest answer to a call that has ended. Torch takes None, but its flight recorder would
    then show the call as pending for ever."""
    sizes = map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
    if hasattr(c10d, "FlightRecorderHook") and next(filter(None, sizes), None) != "0":
        return c10d.FakeWork()
    return None


def _is_waited_for() -> bool:
    """Whether this is `dist.send` or `dist.recv`, which call `isend` or `irecv` and then wait."""
    frame: Any = sys._getframe(2)
    for _ in range(4):
        if (frame := frame.f_back) is None:
            break
        if frame.f_globals is _TORCH and frame.f_code.co_name in ("send", "recv"):
            return True
    return False


@untraced
class Operations:
    """A call that is not asynchronous runs on its caller's thread."""

    # Whether torch's dispatcher is the caller. It resolves conjugate and negative views, and takes
    # `finished_work` for a call that has ended.
    _is_dispatched = True
    # In Gloo's place, the Gloo that has the group's CUDA tensors. A barrier covers its calls too.
    _gloo: Any = None

    def _attach(self, member: Member) -> None:
        self._member, self._membership = member, Membership(member)
        self._finished = finished_work()

    def _refusal(self) -> Exception:
        return self._member.label.translate(UsageError("the group was destroyed"))

    def _planned(self, opts: Any, make: Callable[..., Plan], *operands: object) -> Any:
        try:
            plan = make(*operands)
        except plain.Error as error:
            raise self._member.label.translate(error) from None
        return self._collective(plan, opts.asyncOp, opts.timeout)

    def _collective(self, plan: Plan, is_async: bool, timeout: timedelta) -> Any:
        member = self._member
        if member.is_closing:
            raise self._refusal()
        member.sequence[0] += 1
        is_watched, queue = profiler._is_profiler_enabled, member.collectives
        if not (is_async or is_watched or member.batches) and queue.run(plan, timeout):
            return self._finished if self._is_dispatched else Combined((), plan.results)
        work = Collective(queue, plan, timeout)
        if is_watched:
            work.event = begin_event(f"{member.backend}:{plan.name}", plan.inputs)
        queue.submit(work)
        if member.batches:
            member.batches[0].append(work)
        elif not is_async:
            work.wait()
        elif type(plan) is SparseSum:
            # Its tensor gets new memory, which no later call could know to wait for.
            work.join(None)
        return work

    def _message(self, is_send: bool, tensors: Tensors, peer: int, tag: int) -> Any:
        member = self._member
        if member.is_closing:
            raise self._refusal()
        try:
            plan = Transfer(is_send, only("send" if is_send else "recv", tensors), peer, tag)
        except plain.Error as error:
            raise member.label.translate(error) from None
        is_watched, messages = profiler._is_profiler_enabled, member.messages
        is_synchronous = _is_waited_for()
        if is_synchronous and not (is_watched or member.batches) and messages.run(plan):
            if peer != ANY and self._is_dispatched and self._finished:
                return self._finished
            return Combined((), tensors, None if is_send else plan.source[0])
        work = Message(messages, plan)
        work.is_synchronous = is_synchronous
        if is_watched:
            work.event = begin_event(f"{member.backend}:{plan.name}", tensors)
        messages.submit(work)
        if member.batches:
            member.batches[0].append(work)
        return work

    def _peer(self, peer: int) -> int:
        if not 0 <= peer < self._member.size:
            text = f"peer {peer} is out of range for {self._member.size} ranks"
            raise self._member.label.translate(ArgumentError(text))
        return peer

    def start_coalescing(self) -> None:
        self._member.batches[:] = [[]]

    def end_coalescing(self) -> Any:
        if not self._member.batches:
            raise UsageError("coalescing was ended, but not started")
        batch = self._member.batches.pop()
        return Combined(batch, [tensor for work in batch for tensor in work.results])

    def allreduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.all_reduce, tensors, opts.reduceOp)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.all_reduce_coalesced, tensors, opts.reduceOp)

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        operands = self._member.place, tensors, opts.rootRank, opts.rootTensor
        return self._planned(opts, plans.broadcast, *operands)

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        operands = self._member.place, tensors, opts.reduceOp, opts.rootRank
        return self._planned(opts, plans.reduce, *operands)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.all_gather, self._member.place, outputs, inputs)

    def allgather_coalesced(self, lists: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.all_gather_coalesced, self._member.place, lists, inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self._planned(opts, plans.all_gather_single, self._member.place, [output], [tensor])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.all_gather_single, self._member.place, outputs, inputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.gather, self._member.place, outputs, inputs, opts.rootRank)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        operands = self._member.place, [output], tensor, opts.rootRank
        return self._planned(opts, plans.gather_single, *operands)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        operands = self._member.place, outputs, inputs, opts.rootRank
        return self._planned(opts, plans.scatter, *operands)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        operands = self._member.place, outputs, inputs, opts.reduceOp
        return self._planned(opts, plans.reduce_scatter, *operands)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        operands = self._member.place, [output], [tensor], opts.reduceOp
        return self._planned(opts, plans.reduce_scatter_single, *operands)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        operands = self._member.place, outputs, inputs, opts.reduceOp
        return self._planned(opts, plans.reduce_scatter_single, *operands)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, received: list[int], sent: list[int], opts: Any
    ) -> Any:
        operands = self._member.place, output, tensor, received, sent
        return self._planned(opts, plans.all_to_all_single, *operands)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._planned(opts, plans.all_to_all, self._member.place, outputs, inputs)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._message(True, tensors, self._peer(peer), tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._message(False, tensors, self._peer(peer), tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._message(False, tensors, ANY, tag)

    def barrier(self, opts: Any) -> Any:
        plan = plans.barrier()
        if self._gloo is not None:
            plan.after.append(self._gloo.barrier(opts).wait)
        return self._collective(plan, opts.asyncOp, opts.timeout)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every rank that waits names all that are absent."""
        timeout = opts if isinstance(opts, timedelta) else opts.timeout
        self._collective(plans.barrier(), False, timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        """Ranks compare this before each collective under TORCH_DISTRIBUTED_DEBUG=DETAIL."""
        return self._member.sequence[0]

    def perform_nocolor_split(self, device: object) -> None:
        """Torch calls this on the ranks that a new group leaves out. It does not need them."""

    def get_reconfigure_handle(self) -> str:
        return self._membership.handle()

    def reconfigure(self, opts: Any) -> Any:
        self._membership.reconfigure(opts)
        self._renumber()
        return Combined((), [])

    def _renumber(self) -> None:
        """Tells torch of a new rank and size."""
        raise NotImplementedError

    def _as_group(self, store: dist.Store) -> dist.ProcessGroup:
        """The process group for an object that `shrink` gave."""
        raise NotImplementedError

    def abort(self) -> None:
        self._member.abort()

    def shutdown(self) -> None:
        self._member.close()
        self._member.store = self._gloo = None
