"""The sum of sparse tensors, which DDP needs for sparse gradients."""

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._errors import Fault, MismatchError
from ._errors import ArgumentError
from ._operands import SUM, check_alike, combined, reduction
from ._plan import Plan, Tensors


class SparseSum(Plan):
    """Every rank gathers all entries, and adds them up in the same order."""

    __slots__ = ("_op",)

    def __init__(self, tensors: Tensors, op: dist.ReduceOp) -> None:
        if not op == SUM:
            raise ArgumentError("all_reduce supports only ReduceOp.SUM on sparse tensors")
        reduction("all_reduce", op, check_alike("all_reduce", tensors).dtype)
        super().__init__("sparse_all_reduce", tensors)
        self.inputs += tensors
        self._op = op

    def run(self, comm: Communicator) -> None:
        with torch.inference_mode(self.inputs[0].is_inference()), torch.no_grad():
            total = _sum(comm, combined(self.inputs, self._op).coalesce())
            for tensor in self.inputs:
                tensor.copy_(total)


def _sum(comm: Communicator, own: torch.Tensor) -> torch.Tensor:
    form = f"{tuple(own.shape)} {own.dtype} with {own.sparse_dim()} sparse dimensions"
    described = comm.all_gather_bytes(f"{own.values().shape[0]} {form}".encode())
    counts, forms = zip(*(str(text, "ascii").split(" ", 1) for text in described), strict=True)
    for rank, other in enumerate(forms):
        if other != forms[0]:
            message = f"all_reduce: rank {rank} passed {other}, rank 0 passed {forms[0]}"
            raise MismatchError(message, Fault.MISMATCH, (0, rank))

    def gathered(rows: torch.Tensor) -> torch.Tensor:
        out = rows.new_empty((sum(map(int, counts)), *rows.shape[1:]))
        comm.all_gather_v(rows, out, [int(count) * rows.shape[1:].numel() for count in counts])
        return out

    indices, values = gathered(own.indices().T), gathered(own.values())
    return torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=False).coalesce()
