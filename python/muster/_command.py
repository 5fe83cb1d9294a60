"""Runs the `muster` command, which the package carries as a program of its own."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from muster._native import core


def run_command(arguments: list[str]) -> NoReturn:
    # Python ignores these, and the workers would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if arguments[:1] == ["checkpoint"]:  # Here, so that it can open a URL.
        sys.exit(core.run_checkpoint_command(arguments))
    os.execv(Path(core.__file__).with_name("bin") / "muster", ["muster", *arguments])
