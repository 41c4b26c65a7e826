"""Acts on a thread that is waiting in a call."""

import linecache
import sys
import threading
import time
from collections.abc import Callable


def once_blocked(action: Callable[[], object], line: str = "_core.") -> threading.Thread:
    """Has another thread do `action`, once this one has stayed on such a `line` for a while."""
    waiter = threading.get_ident()

    def is_inside() -> bool:
        time.sleep(0.03)
        frame = sys._current_frames()[waiter]
        return line in linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    def watch() -> None:
        while not all(is_inside() for _ in range(4)):
            pass
        action()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread
