"""Forms a communicator through one of torch's stores.

A store can outlive a group, and a job: torchrun keeps it across restarts. So no key is believed
unless it answers a random token that its reader has just made.

1. Each other rank puts its token at `hello/RANK`.
2. Rank 0 puts its own token at `TOKEN/call`, for each token that it finds there.
3. Each rank answers at `ROOT_TOKEN/TOKEN`. Only a running one can.
4. Once all have, rank 0 puts the unique id at `TOKEN/id`.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from .. import _core
from .._communicator import Communicator, unique_id
from .._errors import Error, Fault, Timeout
from ._errors import Label, StoreTimeout, name_ranks

# Rank 0 looks at the store this often at first, and then less often. In seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.05
# Ranks that met just in time have this long to connect.
_LEAST_TIME = 1.0


def join(store: dist.Store, rank: int, size: int, timeout: timedelta, name: str) -> Communicator:
    """Waits at most `timeout`, unless that is zero, for the other ranks."""
    if size == 1:
        return Communicator.local()
    meeting = _Rendezvous(dist.PrefixStore("collrs", store), size, timeout, name)
    identity = meeting.follow(rank) if rank else meeting.lead()
    seconds = max(meeting.seconds_left(), _LEAST_TIME)
    deadline = time.monotonic() + seconds
    try:
        return Communicator._adopt(_core.init_rank(identity, rank, size, name, seconds))
    except Error as error:
        if time.monotonic() < deadline:
            raise
        message = f"the ranks of {name!r} met, but did not connect within {meeting.limit} s"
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
    def __init__(self, store: dist.Store, size: int, timeout: timedelta, name: str) -> None:
        self._store, self._size, self._name = store, size, name
        self._token = secrets.token_hex(12)
        self.limit = (timeout or timedelta(days=365)).total_seconds()
        self._deadline = time.monotonic() + self.limit

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def lead(self) -> bytes:
        store, pause = self._store, _FIRST_PAUSE
        # A rank that is started again has a new token.
        tokens: dict[int, str] = {}
        while True:
            for rank, token in self._hellos().items():
                if tokens.get(rank) != token:
                    store.set(f"{token}/call", self._token)
                    tokens[rank], pause = token, _FIRST_PAUSE
            answers = [f"{self._token}/{token}" for token in tokens.values()]
            if len(answers) == self._size - 1 and store.check(answers):
                break
            if self.seconds_left() <= 0:
                raise self._lateness(self._token)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        identity = unique_id()
        for token in tokens.values():
            store.set(f"{token}/id", identity)
        return identity

    def follow(self, rank: int) -> bytes:
        self._store.set(f"hello/{rank}", self._token)
        root = self._await("call", None).decode()
        self._store.set(f"{root}/{self._token}", "")
        return self._await("id", root)

    def _hellos(self) -> dict[int, str]:
        keys = {rank: f"hello/{rank}" for rank in range(1, self._size)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        return {rank: self._store.get(key).decode() for rank, key in keys.items()}

    def _await(self, step: str, root: str | None) -> bytes:
        key = f"{self._token}/{step}"
        try:
            self._store.wait([key], timedelta(seconds=max(self.seconds_left(), 0.01)))
        except RuntimeError as error:
            # A store's timeouts are in whole milliseconds.
            if self.seconds_left() > 0.01:
                raise
            raise self._lateness(root) from error
        value: bytes = self._store.get(key)
        return value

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
