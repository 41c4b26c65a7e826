"""Runs the `collrs` command.

This module is outside the package so that the command does not load the extension module, at which
a free-threaded Python would warn.
"""

import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, which the command and its ranks would inherit.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    command = os.path.join(os.path.dirname(__file__), "collrs", "bin", "collrs")
    os.execv(command, ["collrs", *sys.argv[1:]])
