"""The errors that tell a user what to change. Any other exception is a bug, or the system's.

Each is also the built-in exception that one would expect, so `except ValueError` catches it.
"""

__all__ = [
    "BoundsError",
    "CapacityError",
    "DependencyError",
    "ExistingFileError",
    "FileError",
    "InvalidStateError",
    "InvalidTypeError",
    "InvalidValueError",
    "MissingFileError",
    "UserError",
]

# A message names its key or file first and its remedy last, so a long one keeps both of its ends.
_KEPT_HEAD, _KEPT_TAIL = 1200, 600


def shortened(message: str) -> str:
    """`message`, without its middle if the user's data has made it too long to read."""
    dropped = len(message) - _KEPT_HEAD - _KEPT_TAIL
    if dropped < 100:
        return message
    return f"{message[:_KEPT_HEAD]} [{dropped:,} more characters] {message[-_KEPT_TAIL:]}"


class UserError(Exception):
    """The base of them all. The command prints one as a message, without a traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(shortened(arg) if isinstance(arg, str) else arg for arg in args))


class InvalidValueError(UserError, ValueError):
    """An argument, a setting or the content of a file is not allowed."""


class InvalidTypeError(InvalidValueError, TypeError):
    """An argument is of the wrong type."""


class InvalidStateError(InvalidValueError, RuntimeError):
    """The call is not possible now, such as a save in the middle of an accumulation window."""


class BoundsError(UserError, IndexError):
    """An id or an offset is out of range."""


class CapacityError(UserError, MemoryError):
    """The tables do not fit in memory."""


class DependencyError(UserError, ImportError):
    """An optional package is missing, or of a version that we do not support."""


class FileError(UserError, OSError):
    """A file or a folder cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or a folder does not exist."""


class ExistingFileError(FileError, FileExistsError):
    """A write would replace something that we must not replace."""
