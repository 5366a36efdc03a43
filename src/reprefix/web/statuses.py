"""The HTTP status of each error."""

from reprefix.errors import InvalidInputError, OverloadedError, ReprefixError


class RefusedError(ReprefixError):
    """A request is turned away for a reason that HTTP has its own status for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    match error:
        case RefusedError():
            return error.status
        case InvalidInputError():
            return 400
        case OverloadedError():
            return 503
    return 500
