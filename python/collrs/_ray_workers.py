"""What runs in Ray's actors and Ray Train's workers to make a job of them.

It is apart from `collrs.ray` because importing `ray.util.collective` imports torch and CuPy.
"""

from . import _core
from ._communicator import Communicator, unique_id
from ._context import set_world


def public_key(actor: object) -> bytes:
    return _core.public_key()


def make_id(actor: object, public_keys: bytes) -> bytes:
    return _core.unique_id_for(public_keys)


def join(actor: object, identity: bytes, rank: int, size: int) -> None:
    set_world(Communicator.from_id(identity, rank, size))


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
    identity = collective.broadcast_from_rank_zero(unique_id() if rank == 0 else None)
    return Communicator.from_id(identity, rank, size)
