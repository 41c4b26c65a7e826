"""The backend "collrs" of `torch.distributed`, for CPU tensors. Importing this registers it.

From torch 2.14 that needs no import: torch finds `register` through an entry point.

The order of a group's calls:

- Collectives run in the order made, also those on the group's `communicator`. Each reads what
  earlier calls wrote, and its outputs are written before a later one ends, also if they are strided
  or in a list.
- Sends and receives run beside them and each other. One waits only for an earlier call that writes
  its memory, or that reads what it will write. Two receives into one tensor do not wait.
- A synchronous call runs on its caller's thread. So does an asynchronous collective that is waited
  for within 0.2 ms; any other runs on a background thread. A sparse `all_reduce` has ended when it
  returns.
- A future's callback may make and wait for other collectives. Under a DDP hook in Python, a
  bucket's collectives start after the previous bucket's callbacks, so ranks agree on their order.

Timeouts:

- A collective fails the group when it has made no progress for its own timeout, or else the
  group's. So do `send` and `recv`, with the group's.
- `isend` and `irecv` have none. A `wait` for them has the group's, unless it is given one.
- `Work.wait(timeout)` raises when that runs out, and the call goes on.
- Making a group has the group's. What an earlier job left in the store does no harm.

Endings:

- `destroy_process_group` drops pending receives. It waits up to 5 s for sends and collectives that
  were started, and then lets them finish in the background.
- The end of a process, or of a `multiprocessing` worker, waits for those up to the group's timeout;
  or for 5 s after an uncaught exception or a worker's exit with an error status. A send is given up
  when its receiver ends or destroys the group. After a second, the peers' collectives that need
  this rank fail.
- A rank that has gone fails only the calls that need it. A send or receive fails alone, and a
  collective fails the group.
- Ctrl-C ends a synchronous call and `Work.wait`, and may fail the group. As on Gloo, it does not
  end a wait for a future.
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
