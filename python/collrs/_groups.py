"""The other two ways to make a communicator's calls: in the background, and together."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._blobs import BlobCalls
from ._calls import Call, Calls
from ._core import Span
from ._requests import Request, Step

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._communicator import Communicator

_ONLY = operator.itemgetter(0)


class Starter(
    BlobCalls[
        Request[None],
        Request[int],
        Request[memoryview],
        Request[list[memoryview]],
        Request[dict[int, list[memoryview]]],
    ]
):
    """A communicator's calls, each of which returns a request at once."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.rank, self.size, self.uses_cuda = comm.rank, comm.size, comm.uses_cuda

    def _submit(
        self, call: Call, kept: object, recv: Span, result: Callable[[], object] | None = None
    ) -> Request[Any]:
        return self._comm._request([Step(call, kept, recv, result)], _ONLY)


class Group(Calls[None, None]):
    """Collects calls that then run together, so that sends and receives cannot deadlock.

    As a context manager it runs them when the block ends, unless that raised.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.rank, self.size, self.uses_cuda = comm.rank, comm.size, comm.uses_cuda
        self._steps: list[Step] = []

    def _submit(
        self, call: Call, kept: object, recv: Span, result: Callable[[], object] | None = None
    ) -> None:
        self._steps.append(Step(call, kept, recv, result))

    def run(self) -> list[int]:
        """Makes the calls collected so far, and gives the sender of each receive."""
        steps, self._steps = self._steps, []
        self._comm._run_group([step.call for step in steps])
        return _senders([step.conclude() for step in steps])

    def start(self) -> Request[list[int]]:
        """`run`, in the background."""
        steps, self._steps = self._steps, []
        return self._comm._request(steps, _senders)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.run()
        self._steps = []


def _senders(results: list[object]) -> list[int]:
    return [result for result in results if isinstance(result, int)]
