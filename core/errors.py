"""The exception hierarchy. Each message states the cause and, where possible, what would be accepted."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi.exceptions import RequestValidationError
    from pydantic import ValidationError


class KinspaceError(Exception):
    """The base class of every error that has a known cause. `status` is its HTTP status code."""

    status = 500


class InputError(KinspaceError, ValueError):
    """A file, name or option is invalid. Nothing was changed."""

    status = 422


class ImageError(InputError):
    """One image cannot be read."""


class LimitError(InputError):
    """The input exceeds a documented limit."""

    status = 413


class RateError(KinspaceError):
    """The rate limit per minute was exceeded. The same request will succeed later."""

    status = 429


class UnauthorizedError(KinspaceError):
    """The token is missing or invalid."""

    status = 401


class ForbiddenError(KinspaceError):
    """The operator has not permitted the operation."""

    status = 403


class NotFoundError(KinspaceError):
    """No collection, image or model has that name or number."""

    status = 404


class ConflictError(KinspaceError):
    """The request conflicts with the stored state."""

    status = 409


class SetupError(KinspaceError):
    """The installation needs the operator's intervention, for example because weights are missing."""

    status = 503


class UnavailableError(KinspaceError):
    """A server or disk does not respond. The same request may succeed later."""

    status = 503


class TrainingError(KinspaceError):
    """A training ended without a model."""


def build_line_error(file: str, line: int, cause: str) -> InputError:
    """Return an InputError that locates `cause` at `line` of the user's `file`."""
    return InputError(f"{file}, line {line}: {cause}")


def describe_error(error: Exception) -> str:
    """Return the message of `error`, prefixed with its class name unless it is a KinspaceError."""
    return str(error) if isinstance(error, KinspaceError) else f"{type(error).__name__}: {error}"


def format_list(items: Sequence[str], max_items: int = 10) -> str:
    """Join the first `max_items` of `items` with commas, followed by "and N more" for the remainder."""
    omitted_count = len(items) - max_items
    return ", ".join(items[:max_items]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_validation_error(
    error: ValidationError | RequestValidationError,
    format_location: Callable[[list[str]], str] = ".".join,
    *,
    keep_prefix: bool = False,
) -> str:
    """Return the first pydantic error as "location: message", or only the message if the location is empty.

    The input value is omitted, because it may be a secret. `keep_prefix` keeps pydantic's "Value error, ".
    """
    first_error = error.errors()[0]
    location = format_location([str(part) for part in first_error["loc"]])
    message = first_error["msg"] if keep_prefix else first_error["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


def get_error_class(name: str) -> type[KinspaceError]:
    """Return the error class called `name` in an API response, so that a client raises what the server raised."""
    error_class = globals().get(name)
    return (
        error_class
        if isinstance(error_class, type) and issubclass(error_class, KinspaceError)
        else KinspaceError
    )
