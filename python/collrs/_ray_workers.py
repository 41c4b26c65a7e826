"""What runs in Ray's actors and Ray Train's workers to make a job of them.

It is apart from `collrs.ray` because importing `ray.util.collective` imports torch and CuPy.
"""

from ._communicator import Communicator, unique_id
from ._context import set_world


def greet(actor: object) -> None:
    pass


def invite(actor: object) -> bytes:
    return unique_id()


def join(actor: object, invitation: bytes, rank: int, size: int) -> None:
    set_world(Communicator.from_id(invitation, rank, size))


def join_train_workers() -> Communicator | None:
    """Joins the other workers, if this is a training function of Ray Train."""
    try:
        from ray.train import collective, get_context

        context = get_context()
    # Ray Train 1 has no collectives. The others mean that this is no training function.
    except (ImportError, RuntimeError, DeprecationWarning):
        return None
    rank, size = context.get_world_rank(), context.get_world_size()
    if size == 1:
        return Communicator.local()
    invitation = collective.broadcast_from_rank_zero(unique_id() if rank == 0 else None)
    return Communicator.from_id(invitation, rank, size)
