"""The threads that run what no caller is waiting for: asynchronous calls, and futures' callbacks.

A job may block, as when a callback waits for another collective, so one thread is always spare.
A job can also be put off for a moment, and taken back. Most asynchronous calls are waited for at
once, and then their caller runs them, and no thread is woken.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from .. import _core

Job = Callable[[], object]

# How long a job is put off, in nanoseconds. A time of 0 stops the timer.
_DELAY, _AT_ONCE = 200_000, 1
_IDLE_MILLISECONDS = 1000


class Threads:
    def __init__(self) -> None:
        self._timer = -1
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        if self._timer >= 0:
            os.close(self._timer)
        self._timer = -1
        self._lock = threading.RLock()
        # An ordered set. The timer is running whenever this is not empty.
        self._jobs: dict[Job, None] = {}
        self._idle = self._busy = 0

    def soon(self, job: Job) -> None:
        with self._lock:
            self._jobs[job] = None
            self._wake(_AT_ONCE)

    def later(self, job: Job) -> None:
        with self._lock:
            is_running = bool(self._jobs)
            self._jobs[job] = None
            if not is_running:
                self._wake(_DELAY)

    def cancel(self, job: Job) -> None:
        with self._lock:
            if self._jobs.pop(job, True) is None and not self._jobs:
                _core.set_timer(self._timer, 0)

    def finish(self, seconds: float) -> None:
        """Waits for the jobs. A thread that is inside torch when Python ends aborts the process."""
        deadline = time.monotonic() + seconds
        while (self._busy or (self._jobs and self._idle)) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _wake(self, delay: int) -> None:
        if not self._idle:
            self._add_thread()
        _core.set_timer(self._timer, delay)

    def _add_thread(self) -> None:
        if self._timer < 0:
            self._timer = _core.open_timer()
        try:
            threading.Thread(target=self._serve, name="collrs-torch", daemon=True).start()
            self._idle += 1
        except RuntimeError:
            # From Python 3.12, no thread starts once the main one has ended.
            if threading.main_thread().is_alive():
                raise

    def _serve(self) -> None:
        while True:
            has_rung = _core.wait_timer(self._timer, _IDLE_MILLISECONDS)
            with self._lock:
                if not has_rung and not self._jobs:
                    self._idle -= 1
                    if not self._idle and not self._busy:
                        os.close(self._timer)
                        self._timer = -1
                    return
                self._idle -= 1
                self._busy += 1
            try:
                while self._run_one():
                    pass
            except BaseException:
                with self._lock:
                    self._busy -= 1
                raise
            with self._lock:
                self._idle += 1
                self._busy -= 1

    def _run_one(self) -> bool:
        with self._lock:
            if not self._jobs:
                return False
            job = next(iter(self._jobs))
            del self._jobs[job]
            if self._jobs:
                # If no spare thread can be had, this one comes back for the rest.
                with contextlib.suppress(RuntimeError):
                    self._wake(_DELAY)
        job()
        return True


threads = Threads()
