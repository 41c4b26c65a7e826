"""Lets DDP's built-in FP16_COMPRESS hook be asked for on a group of ours.

That hook is in C++, and asserts that a future holds C++'s list of tensors, which no future made in
Python does. torch's `fp16_compress_hook` is the same hook in Python, and gives the same bits.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._errors import ArgumentError
from ._backend import communicator


def _is_on_collrs(model: Any) -> bool:
    try:
        communicator(model.process_group)
    except ArgumentError:
        return False
    return bool(model.device_type == "cpu")


@functools.cache
def adapt_builtin_hooks() -> None:
    original = DistributedDataParallel._register_builtin_comm_hook

    @functools.wraps(original)
    def register(self: Any, comm_hook_type: object) -> None:
        if comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS and _is_on_collrs(self):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            self.register_comm_hook(self.process_group, fp16_compress_hook)
        else:
            original(self, comm_hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register
