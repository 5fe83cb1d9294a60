"""The exceptions."""


class MusterError(Exception):
    """The base of Muster's exceptions. Each is also a `TimeoutError` or a `RuntimeError`.

    Attributes:
        code: The status code, by gRPC's name for it, such as `"UNAVAILABLE"`.
        rank: The rank at fault if a collective names one, and otherwise None.
    """

    code: str = "UNKNOWN"

    rank: int | None = None


class DeadlineError(MusterError, TimeoutError):
    """A wait timed out. The message says what was waited for. It is also a `TimeoutError`."""

    code = "DEADLINE_EXCEEDED"


class FailureError(MusterError, RuntimeError):
    """Any failure but a timeout. It is a `RuntimeError`, and the base of the other exceptions."""

    code = "FAILED_PRECONDITION"


class InvalidArgumentError(FailureError, ValueError):
    """An argument, an array or an environment variable is wrong. It is also a `ValueError`."""

    code = "INVALID_ARGUMENT"


class AlreadyExistsError(FailureError):
    """A key is in the store already, or a later process has taken this one's rank."""

    code = "ALREADY_EXISTS"


class OutOfRangeError(FailureError, ArithmeticError):
    """A value is not finite, or is too large for an `ExactSum`. It is also an `ArithmeticError`."""

    code = "OUT_OF_RANGE"


class JobFinished(FailureError):  # noqa: N818
    """Training ended before this worker joined, and left it no checkpoint of the final state.

    The worker does not have the final weights, so it must exit without saving.
    """

    code = "JOB_FINISHED"


class Left(FailureError):  # noqa: N818
    """The replica was asked to leave the job, and has left.

    That follows `muster drain`, `Replica.leave_after_step` or a SIGTERM to another rank of the
    replica. The worker does not have the final weights, so exit with status 0 and save nothing.
    """

    code = "LEFT"


_BY_CODE = {
    kind.code: kind
    for kind in (
        DeadlineError,
        InvalidArgumentError,
        AlreadyExistsError,
        OutOfRangeError,
        JobFinished,
        Left,
    )
}


def from_status(code: str, message: bytes, rank: int | None) -> MusterError:
    error = _BY_CODE.get(code, FailureError)(message.decode(errors="backslashreplace"))
    error.code = code
    error.rank = rank
    return error
