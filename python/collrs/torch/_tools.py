"""What torch's profiler and compiler are told."""

import types
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch._C import _distributed_c10d as c10d

T = TypeVar("T", bound=type)

_frames = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def untraced(kind: T) -> T:
    """Keeps torch.compile out of a class's methods and all that they call.

    `torch.compiler.disable` would import the compiler, and add a wrapper to every call.
    """
    for value in vars(kind).values():
        function: Any = value.fget if isinstance(value, property) else value
        if isinstance(function, types.FunctionType):
            _frames.set_code_exec_strategy(function.__code__, _SKIP)
    return kind


def begin_event(title: str, inputs: Sequence[torch.Tensor]) -> Any:
    """Begins an event of the profiler, which lasts until the future that this gives is set.

    The event is asynchronous if another thread sets it.
    """
    if hasattr(c10d, "_get_comm_profiling_name"):
        title = c10d._get_comm_profiling_name() or title
    record = torch._C._autograd._record_function_with_args_enter(title, *inputs)
    ended = torch._C.Future([])
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    return ended
