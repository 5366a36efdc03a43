"""Every error that reprefix raises on purpose. Messages name the cause and are safe to show."""

from collections.abc import Iterator
from contextlib import contextmanager


class ReprefixError(Exception):
    """The root of the tree."""


class InvalidInputError(ReprefixError, ValueError):
    """A request, file or option is malformed. `path` names the field at fault, where one is."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class UnsupportedError(InvalidInputError):
    """The input is well formed but asks for something that we cannot honour."""


class PromptTooLongError(InvalidInputError):
    """The prompt fits neither now nor later: it exceeds the model's context or the cache budget."""


class LeaseRefusedError(InvalidInputError):
    """A named cache does not fit in the budget for leases."""


class OverloadedError(ReprefixError):
    """The queue is full or the server is stopping. The same request may succeed later."""


class ModelError(ReprefixError):
    """A model cannot be found, loaded or run correctly."""


class DamagedEntryError(ReprefixError):
    """A file in the disk cache is not what was written. The engine removes it and computes the tokens."""


class MissingExtraError(ReprefixError, ModuleNotFoundError):
    """A part of reprefix was used without the extra that it needs."""

    def __init__(self, extra: str) -> None:
        super().__init__(
            f'this needs the [{extra}] extra: in a clone of reprefix, run pip install ".[{extra}]"'
        )


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around imports from an extra. Where blocks nest, the outermost names what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(extra) from error
