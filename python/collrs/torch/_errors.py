"""Errors that are both collrs's and torch.distributed's, and that name ranks as torch's user does."""

import re
from collections.abc import Sequence

import torch.distributed as dist

from .. import _errors as plain


class Error(plain.Error, dist.DistBackendError):
    pass


class ArgumentError(plain.ArgumentError, Error):
    pass


class DataTypeError(plain.DataTypeError, ArgumentError):
    pass


class UsageError(plain.UsageError, Error):
    pass


class MismatchError(plain.MismatchError, UsageError):
    pass


class RemoteError(plain.RemoteError, Error, dist.DistNetworkError):
    pass


class ResourceError(plain.ResourceError, Error):
    pass


class Timeout(plain.Timeout, Error):
    pass


class StoreTimeout(Timeout, dist.DistStoreError):
    """Ranks did not come to make a group."""


_CLASSES: dict[type, type[Error]] = {
    kind.__bases__[0]: kind
    for kind in (
        *(ArgumentError, DataTypeError, UsageError, MismatchError),
        *(RemoteError, ResourceError, Timeout),
    )
}
# "rank 3", or a list such as "ranks 0, 2-5".
_RANKS = re.compile(r"\b(?:(rank) (\d+)|(ranks) (\d+(?:(?:-|, )\d+)*))\b")
_MOST_NAMED = 8


def name_ranks(ranks: Sequence[int]) -> str:
    rest = len(ranks) - _MOST_NAMED
    named = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED])
    return f"{named} and {rest} more" if rest > 0 else named


class Label:
    """What torch calls a group and its members."""

    def __init__(self, name: str, description: str | None, ranks: Sequence[int]) -> None:
        self.name, self._description, self.ranks = name, description, tuple(ranks)

    @property
    def description(self) -> str:
        # Older versions of torch describe a group only after they have made its backend.
        groups = dist.distributed_c10d._world.pg_names.copy().items()
        found = (group.group_desc for group, name in groups if name == self.name)
        return self._description or next(found, "undefined")

    def translate(self, error: plain.Error, kind: type[Error] | None = None) -> Error:
        """`error`, which counts ranks within the group, with the group's name and global ranks."""
        text = _RANKS.sub(self._renumber, str(error)) if error.fault else str(error)
        if isinstance(error, Error):
            kind = kind or type(error)
        return (kind or _CLASSES.get(type(error), Error))(
            f"process group {self.name} ({self.description}): {text}",
            error.fault,
            sorted(map(self._global, error.failed_ranks)),
            sorted(map(self._global, error.absent_ranks)),
        )

    def _global(self, rank: int) -> int:
        return self.ranks[rank] if rank < len(self.ranks) else rank

    def _renumber(self, found: re.Match[str]) -> str:
        runs = [run.split("-") for run in (found[2] or found[4]).split(", ")]
        given = [rank for run in runs for rank in range(int(run[0]), int(run[-1]) + 1)]
        ranks = list(map(self._global, given))
        if ranks == given:
            return found[0]
        return f"{found[1] or found[3]} {', '.join(map(str, ranks))}"
