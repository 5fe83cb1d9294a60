"""Tells a `break` out of a step loop from an exception.

Python closes the loop's generator alike for both, and hides the exception from it. What differs is
the instruction that the loop's frame is at. Whatever is not known to be a `break` counts as a
failure, which costs a restart and never gives a wrong result.
"""

import contextlib
import dis
import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType

_OWN_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


def _callers() -> Iterator[FrameType]:
    """Up to the first that is no generator: those before it may be wrappers, such as tqdm's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OWN_FILES):
            yield frame
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                return
        frame = frame.f_back


def loop_frame() -> FrameType:
    """Inside a generator: that of the program's loop over it."""
    return list(_callers())[-1]


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


class LoopExit:
    """Make it inside the loop's generator, as that starts."""

    def __init__(self) -> None:
        owner = ([None, *_callers()])[-1]
        self._code = owner and owner.f_code
        # A function's frame would keep its variables, and the loop may be among them.
        self._module = owner if owner and owner.f_code.co_name == "<module>" else None

    def is_break(self, after_last_step: bool) -> bool:
        """While the generator is being closed."""
        for frame in _callers():
            instruction = _instruction(frame)
            if instruction in ("POP_TOP", "POP_ITER"):
                return True
            # A `zip` or an `islice` has run out. Any earlier, a redone step may have used it up.
            if instruction == "FOR_ITER":
                return after_last_step
            # A variable held the iterator, and the function that had the loop has returned.
            is_caller = self._module is None and frame.f_code is not self._code
            if is_caller and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                return instruction.startswith(("CALL", "CACHE"))
        return False

    def script_has_ended(self) -> bool:
        """At exit: the loop's script has come to its last line, and not to a `sys.exit`."""
        return self._module is not None and _instruction(self._module).startswith("RETURN")
