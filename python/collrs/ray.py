"""Communicators among Ray's actors.

Importing this registers the backend "collrs" of `ray.util.collective` in this process. It has
every call but the `_multigpu` ones, and `get_group_handle(name).comm` is a group's `Communicator`.
`COLLRS_INIT_TIMEOUT` and `COLLRS_TIMEOUT` apply to it, and `gloo_timeout` does not.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import ray

from ._errors import ArgumentError, Timeout
from ._ray_workers import join, make_id, public_key

# `connect` also serves a Ray that is too old to take backends, or has no NumPy.
with contextlib.suppress(ImportError):
    from . import _ray_collective  # noqa: F401

__all__ = ["BACKEND", "connect"]


class _BackendName(str):
    """Pickle imports this module in the process that receives one."""


BACKEND: str = _BackendName("COLLRS")
"""The backend's name. Unlike a plain string, it registers the backend in each actor that gets it."""


def connect(actors: Sequence[Any], *, timeout: float | None = None) -> None:
    """Makes a job of `actors`, ranked in that order, and returns when all have joined.

    In them, `collrs.world()` and the control collectives then use it. Their classes need no
    method for this, and no secret need be set: only public keys pass through Ray. If an actor is
    dead, this raises Ray's error, and if one has not started within `timeout` seconds,
    `collrs.Timeout`. Connecting actors again replaces their job.
    """
    if not actors or len(set(actors)) != len(actors):
        raise ArgumentError("actors must be one or more actor handles, each listed once")
    # Joining blocks an actor, so none does until all are known to be there.
    keys = [actor.__ray_call__.remote(public_key) for actor in actors]
    ready, late = ray.wait(keys, num_returns=len(actors), timeout=timeout)
    ray.get(ready)
    if late:
        absent = sorted(map(keys.index, late))
        raise Timeout(
            f"the actors of ranks {absent} did not answer in {timeout} s", None, (), absent
        )
    identity = actors[0].__ray_call__.remote(make_id, b"".join(ray.get(keys)))
    joins = [
        actor.__ray_call__.remote(join, identity, rank, len(actors))
        for rank, actor in enumerate(actors)
    ]
    ray.get(joins)
