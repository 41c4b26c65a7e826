"""Forms a communicator through one of torch's stores.

Whoever reaches a store can read it, so nothing secret goes there: only the processes' public keys,
and a unique id that admits those keys and holds none of its own.

A store can outlive a group, and a job: torchrun keeps it across restarts. So no entry is believed
unless it answers a token that its reader has just made, of its public key and a random part.

1. Each rank puts its token at `hello/RANK`.
2. Rank 0 puts its own token at `TOKEN/call`, for each token that it finds there.
3. Each rank answers at `ROOT_TOKEN/TOKEN`. Only a running one can.
4. Once all have, rank 0 puts the unique id at `TOKEN/id`.

A rank finds its place taken if its token is replaced while it waits, or if the token that it
replaced was given the id of a job that still runs. It fails, and tells rank 0 at `taken`.
One that replaces a token which had no id says so at `replaced`, and rank 0 waits for an objection.
"""

import secrets
import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from .. import _core
from .._communicator import Communicator
from .._errors import Error, Fault, Timeout, UsageError
from ._errors import Label, StoreTimeout, name_ranks

# A rank looks at the store this often at first, and then less often. In seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.25
# It makes sure this often that its place is still its own.
_CHECK_PERIOD = 0.5
# The time that an earlier job has to end, and that its rank 0 has to answer.
_GRACE = 2.0
# Ranks that met just in time have this long to connect.
_LEAST_TIME = 1.0
_KEY_DIGITS = 64
# In place of an id, which never starts so, this comes before the reason that there is none.
_FAILED = b"!"


def join(store: dist.Store, rank: int, size: int, timeout: timedelta, name: str) -> Communicator:
    """Waits at most `timeout`, unless that is zero, for the other ranks."""
    if size == 1:
        return Communicator.local()
    rendezvous = _Rendezvous(dist.PrefixStore("collrs", store), rank, size, timeout, name)
    identity = rendezvous.follow() if rank else rendezvous.lead()
    seconds = max(rendezvous.seconds_left(), _LEAST_TIME)
    deadline = time.monotonic() + seconds
    try:
        return Communicator._adopt(_core.init_rank(identity, rank, size, name, seconds))
    except Error as error:
        if time.monotonic() < deadline:
            raise
        message = f"the ranks of {name!r} met, but did not connect within {rendezvous.limit} s"
        raise Timeout(message, Fault.TIMEOUT) from error


def join_group(store: dist.Store, rank: int, timeout: timedelta, label: Label) -> Communicator:
    """`join`, for one of torch's groups."""
    try:
        return join(store, rank, len(label.ranks), timeout, f"torch/{label.name}")
    except Error as error:
        raise label.translate(error, StoreTimeout if isinstance(error, Timeout) else None) from None


def join_default_group() -> Communicator:
    """A new communicator of the ranks of torch's default group, whatever its backend."""
    store = dist.PrefixStore("collrs-world", dist.distributed_c10d._get_default_store())
    return join(store, dist.get_rank(), dist.get_world_size(), store.timeout, "world")


class _Rendezvous:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, name: str
    ) -> None:
        self._store, self._rank, self._size, self._name = store, rank, size, name
        self._token = _core.public_key().hex() + secrets.token_hex(12)
        # The token of another process that was in this rank's place.
        self._earlier: str | None = None
        self.limit = (timeout or timedelta(days=365)).total_seconds()
        self._began = time.monotonic()

    def seconds_left(self) -> float:
        return self._began + self.limit - time.monotonic()

    def lead(self) -> bytes:
        store, ready_at = self._store, 0.0
        self._take_place()
        # A rank that is started again has a new token.
        tokens, replaced = {0: self._token}, None
        for _ in self._looks(self._token):
            for rank, token in self._hellos().items():
                if tokens.get(rank) != token:
                    store.set(f"{token}/call", self._token)
                    if rank in tokens and self._have_answered(tokens[rank]):
                        # If that process still runs, it is about to object.
                        ready_at = time.monotonic() + 3 * _CHECK_PERIOD
                    tokens[rank] = token
            latest = self._read("replaced")
            if latest != replaced and latest in [token.encode() for token in tokens.values()]:
                replaced, ready_at = latest, time.monotonic() + 3 * _CHECK_PERIOD
            self._hear_objection(tokens)
            others = [token for rank, token in tokens.items() if rank]
            is_complete = len(tokens) == self._size and self._have_answered(*others)
            if is_complete and time.monotonic() >= ready_at:
                break
        identity = _core.unique_id_for(
            bytes.fromhex("".join(t[:_KEY_DIGITS] for t in tokens.values()))
        )
        for token in tokens.values():
            store.set(f"{token}/id", identity)
        return identity

    def follow(self) -> bytes:
        self._take_place()
        root = self._await("call", None).decode()
        self._earlier = None
        self._store.set(f"{root}/{self._token}", "")
        identity = self._await("id", root)
        if identity.startswith(_FAILED):
            raise UsageError(identity[1:].decode(errors="replace"))
        # To pass for rank 0, a stranger must write where rank 0 notices it.
        holder = (self._read("hello/0") or b"")[:_KEY_DIGITS]
        if holder != root[:_KEY_DIGITS].encode() or self._read(f"{root}/id") != identity:
            raise UsageError(self._taken(0))
        return identity

    def _take_place(self) -> None:
        earlier = (self._read(f"hello/{self._rank}") or b"").decode(errors="replace")
        if earlier and earlier[:_KEY_DIGITS] != self._token[:_KEY_DIGITS]:
            self._earlier = earlier
            if not self._store.check([f"{earlier}/id"]):
                self._store.set("replaced", self._token)
        self._store.set(f"hello/{self._rank}", self._token)

    def _check_place(self) -> None:
        holder = self._read(f"hello/{self._rank}")
        if holder not in (None, self._token.encode()):
            self._store.set("taken", holder)
            raise UsageError(self._taken(self._rank))
        if self._earlier and time.monotonic() >= self._began + _GRACE:
            identity = self._read(f"{self._earlier}/id")
            if identity and self._is_running(identity):
                raise UsageError(self._taken(self._rank))
            self._earlier = None if identity else self._earlier

    def _is_running(self, identity: bytes) -> bool:
        """A job that runs refuses this process's key. One that has ended cannot."""
        try:
            _core.abort_now(_core.init_rank(identity, self._rank, self._size, None, _GRACE))
        except Error as error:
            return isinstance(error, UsageError) and error.fault is None
        return True

    def _hear_objection(self, tokens: dict[int, str]) -> None:
        """Fails every rank if a running process has taken the place of another."""
        taker = (self._read("taken") or b"").decode(errors="replace")
        if self._store.check([f"{self._token}/id"]):
            taker = self._token
        for rank, token in tokens.items():
            if token == taker and (rank == 0 or self._have_answered(token)):
                for other in tokens.values():
                    self._store.set(f"{other}/id", _FAILED + self._taken(rank).encode())
                raise UsageError(self._taken(rank))

    def _taken(self, rank: int) -> str:
        return (
            f"the place of rank {rank} in {self._name!r} is taken: two processes have that rank. "
            "Give each its own, and each job its own store. If they have that, a stranger has used "
            "the store: set the same COLLRS_SECRET on every rank"
        )

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _have_answered(self, *tokens: str) -> bool:
        return bool(self._store.check([f"{self._token}/{token}" for token in tokens]))

    def _hellos(self) -> dict[int, str]:
        keys = {rank: f"hello/{rank}" for rank in range(1, self._size)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        return {rank: self._store.get(key).decode() for rank, key in keys.items()}

    def _looks(self, root: str | None) -> Iterator[None]:
        """Yields whenever it is time to look at the store, and raises when the time is up."""
        began = checked = time.monotonic()
        while True:
            yield
            if (now := time.monotonic()) >= checked + _CHECK_PERIOD:
                checked = now
                self._check_place()
            if self.seconds_left() <= 0:
                raise self._lateness(root)
            pause = min(_FIRST_PAUSE + (now - began) / 8, _LONGEST_PAUSE, self.seconds_left())
            time.sleep(max(pause, 0))

    def _await(self, step: str, root: str | None) -> bytes:
        values = (self._read(f"{self._token}/{step}") for _ in self._looks(root))
        return next(value for value in values if value is not None)

    def _lateness(self, root: str | None) -> Timeout:
        """Names the ranks that have not answered rank 0, or else rank 0."""
        absent = []
        if root:
            tokens = self._hellos()
            for rank in range(1, self._size):
                if rank not in tokens or not self._store.check([f"{root}/{tokens[rank]}"]):
                    absent.append(rank)
        absent = absent or [0]
        message = f"{name_ranks(absent)} did not join {self._name!r} within {self.limit} s"
        return Timeout(message, Fault.TIMEOUT, absent_ranks=absent)
