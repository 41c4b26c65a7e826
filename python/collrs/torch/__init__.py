"""The backend "collrs" of `torch.distributed`, for CPU tensors. Importing this registers it.

From torch 2.14 that needs no import: torch finds `register` through an entry point.
"""

import torch.distributed as dist

from .._tensors import zeros
from ._backend import communicator, create, recover
from ._ddp import adapt_builtin_hooks
from ._operations import NAME

__all__ = ["communicator", "recover", "register", "zeros"]


def register() -> None:
    """Registers the backend. Doing so again is harmless."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


register()
adapt_builtin_hooks()
