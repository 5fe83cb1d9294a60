"""The exceptions."""


class MusterError(Exception):
    """The base of Muster's exceptions. Each is also a `TimeoutError` or a `RuntimeError`."""

    code: str = "UNKNOWN"
    """The status code, by gRPC's name for it, such as "UNAVAILABLE"."""

    rank: int | None = None
    """The rank at fault, if a collective names one."""


class DeadlineError(MusterError, TimeoutError):
    """A wait ran out. The message says for whom or what it was."""

    code = "DEADLINE_EXCEEDED"


class FailureError(MusterError, RuntimeError):
    """Any other failure."""

    code = "FAILED_PRECONDITION"


class InvalidArgumentError(FailureError, ValueError):
    """An argument, an array or an environment variable is wrong."""

    code = "INVALID_ARGUMENT"


class AlreadyExistsError(FailureError):
    """A key is in the store already, or a later process has taken this one's rank."""

    code = "ALREADY_EXISTS"


class OutOfRangeError(FailureError, ArithmeticError):
    """A value is not finite, or is too large for an `ExactSum`."""

    code = "OUT_OF_RANGE"


class JobFinished(FailureError):  # noqa: N818
    """The job ended without this replica, and left it no checkpoint of the final state."""

    code = "JOB_FINISHED"


class Left(FailureError):  # noqa: N818
    """The replica has left the job, as it was asked to. Its state is not the result."""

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
