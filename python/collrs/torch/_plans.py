"""The plan of each collective. One that only moves data moves bytes, so ranks' dtypes may differ."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _calls as routines
from .._tensors import assign, check_writable
from .._types import UINT8
from ._errors import ArgumentError
from ._operands import (
    check_alike,
    check_length,
    check_root,
    check_types,
    combined,
    lengths,
    only,
    reduction,
    splits,
    table,
)
from ._plan import NOWHERE, Plan, Tensors, check_dense
from ._sparse import SparseSum

# This rank, and the number of ranks.
Place = tuple[int, int]


def _also_write(plan: Plan, targets: Tensors, sources: Tensors) -> None:
    """Has `plan` copy each source to its target at the end."""
    for target, source in zip(targets, sources, strict=True):
        check_dense(target)
        check_writable(target)
        plan.outputs.append(target)
        plan.after.append(partial(assign, target, source))


def all_reduce(tensors: Tensors, op: ReduceOp) -> Plan:
    """Each tensor gets the reduction of all the tensors of all ranks."""
    first = tensors[0] if len(tensors) == 1 else check_alike("all_reduce", tensors)
    if first.is_sparse:
        return SparseSum(tensors, op)
    code, how = reduction("all_reduce", op, first.dtype)
    plan = Plan("all_reduce", tensors)
    if len(tensors) == 1:
        address, _ = plan.update(tensors)
    else:
        total = torch.empty(first.shape, dtype=first.dtype, device="cpu")
        plan.inputs += tensors
        plan.before.append(lambda: assign(total, combined(tensors, op)))
        _also_write(plan, tensors, [total] * len(tensors))
        address = total.data_ptr()
    plan.calls.append((routines.ALL_REDUCE, address, address, first.numel(), code, how, 0))
    return plan


def all_reduce_coalesced(tensors: Tensors, op: ReduceOp) -> Plan:
    """The tensors of each dtype go in one call, so one that is listed twice is reduced once."""
    plan = Plan("all_reduce", tensors)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        code, how = reduction("all_reduce", op, dtype)
        address, size = plan.update([tensor for tensor in tensors if tensor.dtype is dtype])
        count = size // dtype.itemsize
        plan.calls.append((routines.ALL_REDUCE, address, address, count, code, how, 0))
    return plan


def broadcast(place: Place, tensors: Tensors, root: int, index: int) -> Plan:
    """Each tensor gets the root's tensor number `index`."""
    if len(tensors) != 1:
        check_alike("broadcast", tensors)
    if not 0 <= index < len(tensors):
        raise ArgumentError(f"broadcast: root tensor {index} is not one of {len(tensors)}")
    plan, own = Plan("broadcast", tensors), [tensors[index]]
    if place[0] == check_root("broadcast", root, place[1]):
        address, size = plan.read(own)
    else:
        address, size = plan.write(own)
        plan.inputs += own
    others = [*tensors[:index], *tensors[index + 1 :]]
    _also_write(plan, others, own * len(others))
    plan.calls.append((routines.BROADCAST, address, address, size, UINT8, 0, root))
    return plan


def reduce(place: Place, tensors: Tensors, op: ReduceOp, root: int) -> Plan:
    tensor, plan = only("reduce", tensors), Plan("reduce", tensors)
    code, how = reduction("reduce", op, tensor.dtype)
    is_root = place[0] == check_root("reduce", root, place[1])
    address, _ = plan.update(tensors) if is_root else plan.read(tensors)
    plan.calls.append(
        (routines.REDUCE, address, address * is_root, tensor.numel(), code, how, root)
    )
    return plan


def _add_all_gather(plan: Plan, place: Place, inputs: Tensors, outputs: Tensors) -> None:
    (send, size), (recv, _) = plan.pair(inputs, outputs, place[0])
    plan.calls.append((routines.ALL_GATHER, send, recv, size, UINT8, 0, 0))


def all_gather(place: Place, lists: list[list[Tensor]], inputs: Tensors) -> Plan:
    """There is a list for each input, and each gets all the inputs of all ranks."""
    first = check_alike("all_gather", inputs)
    if len(lists) != len(inputs):
        raise ArgumentError(f"all_gather: there are {len(lists)} lists for {len(inputs)} tensors")
    blocks, plan = lists[0], Plan("all_gather", [block for each in lists for block in each])
    if len(inputs) > 1:
        if any(len(each) != place[1] * len(inputs) for each in lists):
            raise ArgumentError(f"all_gather: each list needs {place[1] * len(inputs)} tensors")
        check_alike("all_gather", [first, *plan.results])
        _add_all_gather(plan, place, inputs, blocks)
        for others in lists[1:]:
            _also_write(plan, others, blocks)
        return plan
    counts = lengths("all_gather", blocks, place[1])
    check_types("all_gather", first, blocks[:1])
    check_length("all_gather", "input", first, counts[place[0]])
    if len(set(counts)) == 1:
        _add_all_gather(plan, place, inputs, blocks)
    else:
        (send, size), (recv, _) = plan.pair(inputs, blocks, None)
        sizes = table(counts, first.element_size())
        plan.calls.append((routines.ALL_GATHER_V, send, recv, size, UINT8, 0, 0, None, sizes))
    return plan


def all_gather_coalesced(place: Place, lists: list[list[Tensor]], inputs: Tensors) -> Plan:
    """There is a list for each rank, of a tensor for each input."""
    call = "all_gather_coalesced"
    if len(lists) != place[1] or any(len(outputs) != len(inputs) for outputs in lists):
        raise ArgumentError(f"{call}: it needs {place[1]} lists of {len(inputs)} tensors")
    for outputs in lists:
        for output, tensor in zip(outputs, inputs, strict=True):
            check_types(call, tensor, [output])
            check_length(call, "output", output, tensor.numel())
    plan = Plan("all_gather", [block for each in lists for block in each])
    _add_all_gather(plan, place, inputs, plan.results)
    return plan


def _pairs(call: str, outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise ArgumentError(f"{call}: there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


def all_gather_single(place: Place, outputs: Tensors, inputs: Tensors) -> Plan:
    plan = Plan("all_gather", outputs)
    for output, tensor in _pairs("all_gather", outputs, inputs):
        check_types("all_gather", tensor, [output])
        check_length("all_gather", "output", output, place[1] * tensor.numel())
        _add_all_gather(plan, place, [tensor], [output])
    return plan


def _roots_list(
    call: str, place: Place, lists: list[list[Tensor]], own: Tensor, root: int
) -> Tensors:
    """The checked list of a gather or a scatter. Only the root has one."""
    if place[0] != check_root(call, root, place[1]):
        return []
    blocks = only(call, lists)
    lengths(call, blocks, place[1])
    for rank, block in enumerate(blocks):
        check_length(call, f"tensor for rank {rank}", block, own.numel())
    return blocks


def gather(place: Place, lists: list[list[Tensor]], inputs: Tensors, root: int) -> Plan:
    tensor = only("gather", inputs)
    return gather_single(place, _roots_list("gather", place, lists, tensor, root), tensor, root)


def gather_single(place: Place, blocks: Tensors, tensor: Tensor, root: int) -> Plan:
    plan = Plan("gather", blocks)
    if place[0] == check_root("gather", root, place[1]):
        check_types("gather", tensor, blocks)
        if len(blocks) == 1:
            check_length("gather", "output", blocks[0], place[1] * tensor.numel())
        send, recv = plan.pair([tensor], blocks, root)
    else:
        send, recv = plan.read([tensor]), NOWHERE
    plan.calls.append((routines.GATHER, send[0], recv[0], send[1], UINT8, 0, root))
    return plan


def scatter(place: Place, outputs: Tensors, lists: list[list[Tensor]], root: int) -> Plan:
    output = only("scatter", outputs)
    blocks = _roots_list("scatter", place, lists, output, root)
    plan = Plan("scatter", [output])
    check_types("scatter", output, blocks)
    send, recv = plan.pair(blocks, [output], root)
    plan.calls.append((routines.SCATTER, send[0], recv[0], recv[1], UINT8, 0, root))
    return plan


def _add_reduce_scatter(
    plan: Plan, place: Place, output: Tensor, inputs: Tensors, op: ReduceOp
) -> None:
    code, how = reduction("reduce_scatter", op, output.dtype)
    check_types("reduce_scatter", output, inputs)
    (send, _), (recv, _) = plan.pair(inputs, [output], place[0])
    plan.calls.append((routines.REDUCE_SCATTER, send, recv, output.numel(), code, how, 0))


def reduce_scatter(place: Place, outputs: Tensors, lists: list[list[Tensor]], op: ReduceOp) -> Plan:
    plan = Plan("reduce_scatter", outputs)
    for output, blocks in _pairs("reduce_scatter", outputs, lists):
        counts = lengths("reduce_scatter", blocks, place[1])
        check_length("reduce_scatter", "output", output, counts[place[0]])
        if len(set(counts)) == 1:
            _add_reduce_scatter(plan, place, output, blocks, op)
            continue
        code, how = reduction("reduce_scatter", op, output.dtype)
        check_types("reduce_scatter", output, blocks)
        (send, _), (recv, _) = plan.pair(blocks, [output], None)
        call = routines.REDUCE_SCATTER_V, send, recv, output.numel(), code, how, 0
        plan.calls.append((*call, None, table(counts)))
    return plan


def reduce_scatter_single(place: Place, outputs: Tensors, inputs: Tensors, op: ReduceOp) -> Plan:
    plan = Plan("reduce_scatter", outputs)
    for output, tensor in _pairs("reduce_scatter", outputs, inputs):
        check_length("reduce_scatter", "input", tensor, place[1] * output.numel())
        _add_reduce_scatter(plan, place, output, [tensor], op)
    return plan


def _all_to_all(outputs: Tensors, inputs: Tensors, received: object, sent: object) -> Plan:
    """One rank may give sizes that are all equal where another does not, so all vary."""
    plan = Plan("all_to_all", outputs)
    (send, _), (recv, _) = plan.pair(inputs, outputs, None)
    plan.calls.append(
        (routines.ALL_TO_ALL_V, send, recv, 0, UINT8, 0, 0, None, sent, None, received)
    )
    return plan


def all_to_all_single(
    place: Place, output: Tensor, tensor: Tensor, received: list[int], sent: list[int]
) -> Plan:
    sizes = splits(output, received, place[1]), splits(tensor, sent, place[1])
    return _all_to_all([output], [tensor], *sizes)


def all_to_all(place: Place, outputs: Tensors, inputs: Tensors) -> Plan:
    sizes = [
        table(lengths("all_to_all", blocks, place[1]), blocks[0].element_size())
        for blocks in (outputs, inputs)
    ]
    return _all_to_all(outputs, inputs, *sizes)


def barrier() -> Plan:
    plan = Plan("barrier", [])
    plan.calls.append((routines.BARRIER, 0, 0, 0, 0, 0, 0))
    return plan
