"""What `import torch` calls, through an entry point: it acts on COLLRS_GLOO.

This module is outside the package so that a program that does not set the variable loads no more of
collrs than this. It must not raise, since that would break the import.
"""

import os
import sys
from typing import Any

# As in src/config/values.rs.
_ON, _OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")


def autoload() -> None:
    setting = os.environ.get("COLLRS_GLOO", "").strip()
    if setting.lower() in _OFF:
        return
    try:
        if setting.lower() not in _ON:
            raise ValueError(f"its value is {setting!r}; expected 0 or 1")
        _intercept_new_groups()
    except Exception as error:  # noqa: BLE001
        # Not a warning, which a filter may hide or raise.
        print(f"collrs: COLLRS_GLOO has no effect: {error}", file=sys.stderr)
    else:
        _report_to_launcher()


def _intercept_new_groups() -> None:
    import torch

    if torch.__version__ < (2, 11):
        raise RuntimeError(f"it needs torch 2.11 or later, and this is {torch.__version__}")
    if not torch.distributed.is_available():
        raise RuntimeError("this build of torch has no torch.distributed")
    c10d = torch.distributed.distributed_c10d
    original = c10d._new_process_group_helper

    def make_group(*arguments: Any, **options: Any) -> Any:
        # By now torch is fully imported.
        from collrs.torch._gloo import make_group

        return make_group(original, *arguments, **options)

    make_group.__wrapped__ = original  # type: ignore[attr-defined]
    c10d._new_process_group_helper = make_group


def _report_to_launcher() -> None:
    """`collrs run --gloo` tells the user if no process reports. See src/bin/collrs/run/gloo.rs."""
    if name := os.environ.get("_COLLRS_GLOO_REPORT"):
        import contextlib
        import socket

        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto(b"1", socket.MSG_DONTWAIT, f"\0{name}")
