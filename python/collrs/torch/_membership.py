"""Groups that are made from a group, and groups whose members change."""

import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _errors as plain
from .._communicator import Communicator
from ._errors import ArgumentError, Label, UsageError
from ._member import Member
from ._store import join_group

_SHRINK_ABORT = 1


class Handle(NamedTuple):
    """What a rank tells the others before a reconfigure. Handles sort by global rank."""

    global_rank: int
    # Tells this process from one that had its place.
    token: str
    # Names its communicator, and is empty if it has none.
    generation: str
    rank: int

    def __str__(self) -> str:
        return f"collrs:{self.global_rank:08}:{self.token}:{self.generation}:{self.rank}"

    @classmethod
    def parse(cls, text: str) -> "Handle":
        match text.split(":"):
            case ["collrs", first, token, generation, last] if (first + last).isdecimal():
                return cls(int(first or 0), token, generation, int(last or 0))
        raise ArgumentError(f"{text!r} is not a reconfigure handle of collrs")


class Membership:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._token, self._generation = secrets.token_hex(8), "first"
        self._uuids: set[int] = set()

    def split(
        self, store: dist.Store, ranks: Sequence[int], name: str, about: str, timeout: timedelta
    ) -> Member | None:
        """The group of `ranks`, in that order. No other rank is waited for."""
        parent = self._member
        if wrong := [rank for rank in ranks if not 0 <= rank < parent.size]:
            raise ArgumentError(f"split: rank {wrong[0]} is out of range for {parent.size} ranks")
        if parent.rank not in ranks:
            return None
        rank = ranks.index(parent.rank)
        label = Label(name, about, [parent.label.ranks[other] for other in ranks])
        comm = join_group(store, rank, timeout, label)
        return Member(comm, rank, label, parent.backend, timeout, store)

    def shrink(self, excluded: Sequence[int], flags: int, options: Any) -> Member:
        """The group of all but `excluded`, who may be dead. It needs no store."""
        parent = self._member
        if not flags & _SHRINK_ABORT:
            parent.finish_collectives()
        try:
            comm = parent.comm.shrink(excluded, revoke=bool(flags & _SHRINK_ABORT))
        except plain.Error as error:
            raise parent.label.translate(error) from None
        ranks = [rank for old, rank in enumerate(parent.label.ranks) if old not in excluded]
        timeout = options._timeout if options else parent.timeout
        return Member(comm, comm.rank, self._label(ranks), parent.backend, timeout, parent.store)

    def handle(self) -> str:
        member = self._member
        generation = "" if member.comm.closed else self._generation
        return str(Handle(member.label.ranks[member.rank], self._token, generation, member.rank))

    def reconfigure(self, options: Any) -> None:
        member, given = self._member, options.handles
        handles = [Handle.parse(text) for text in (given if type(given) is list else sorted(given))]
        tokens = [handle.token for handle in handles]
        if len(set(tokens)) != len(tokens):
            raise ArgumentError("reconfigure: a rank's handle is listed twice")
        if self._token not in tokens:
            raise ArgumentError("reconfigure: this rank's handle is not in the list")
        if options.uuid in self._uuids:
            raise ArgumentError(f"reconfigure: the uuid {options.uuid} was already used")
        if member.store is None:
            raise member.label.translate(UsageError("the group was destroyed"))
        rank, timeout = tokens.index(self._token), options.timeout or member.timeout
        label = self._label([handle.global_rank for handle in handles])
        comm = self._from_survivors(handles, rank, timeout)
        if comm is None:
            store = dist.PrefixStore(f"reconfigure/{options.uuid}", member.store)
            comm = join_group(store, rank, timeout, label)
        self._uuids.add(options.uuid)
        self._go_on(comm, label, str(options.uuid))

    def _from_survivors(
        self, handles: list[Handle], rank: int, timeout: timedelta
    ) -> Communicator | None:
        """Shrinks the present communicator, if all the ranks share it. The store may have died."""
        member = self._member
        if member.comm.closed or any(other.generation != self._generation for other in handles):
            return None
        ranks = [other.rank for other in handles]
        excluded = set(range(member.size)).difference(ranks)
        is_busy = bool(member.collectives.unfinished())
        try:
            member.comm.set_timeout(timeout.total_seconds() or None)
            comm = (
                member.comm.shrink(excluded, revoke=is_busy)
                if excluded
                else member.comm.recover().comm
            )
            if comm.size < len(ranks):
                return None
            if ranks == sorted(ranks):
                return comm
            with comm:
                return comm.split(0, rank)
        except plain.Timeout as error:
            raise member.label.translate(error) from None
        except plain.RemoteError:
            # A rank may have aborted since it gave its handle.
            return None
        finally:
            member.set_timeout(member.timeout)

    def recover(self) -> tuple[int, ...]:
        member = self._member
        try:
            comm, survivors, _ = member.comm.recover()
        except plain.Error as error:
            raise member.label.translate(error) from None
        ranks = tuple(member.label.ranks[rank] for rank in survivors)
        self._go_on(comm, self._label(ranks), f"{self._generation}+")
        return ranks

    def _label(self, ranks: Sequence[int]) -> Label:
        """For the group with these members, by their global ranks. The world numbers its own."""
        label, world = self._member.label, dist.group.WORLD
        is_world = world is not None and world.group_name == label.name
        return Label(label.name, label.description, range(len(ranks)) if is_world else ranks)

    def _go_on(self, comm: Communicator, label: Label, generation: str) -> None:
        self._member.replace(comm, label)
        self._generation = generation
        world = dist.distributed_c10d._world
        for group, name in world.pg_names.items():
            if name == label.name:
                world.pg_group_ranks[group] = {rank: own for own, rank in enumerate(label.ranks)}
