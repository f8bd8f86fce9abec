"""The errors that end a request, each with its HTTP status."""

from http import HTTPStatus

from sharded_tbe.errors import InvalidValueError


class RequestError(InvalidValueError):
    """A request is malformed. The subclasses are the other reasons to refuse one."""

    status = HTTPStatus.BAD_REQUEST
    headers: dict[str, str] = {}


class UnauthorizedError(RequestError):
    """The bearer token is missing or wrong."""

    status = HTTPStatus.UNAUTHORIZED
    headers = {"WWW-Authenticate": "Bearer"}


class ForbiddenError(RequestError):
    """No token would allow the request."""

    status = HTTPStatus.FORBIDDEN


class NotFoundError(RequestError):
    """There is no such model or version."""

    status = HTTPStatus.NOT_FOUND


class SlowClientError(RequestError):
    """The body did not arrive in time."""

    status = HTTPStatus.REQUEST_TIMEOUT


class ConflictError(RequestError):
    """A version exists, and cannot be loaded."""

    status = HTTPStatus.CONFLICT


class TooLargeError(RequestError):
    """The request is past a limit, and would be at any time."""

    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE


class BusyError(RequestError):
    """The queue is full."""

    status = HTTPStatus.TOO_MANY_REQUESTS
    headers = {"Retry-After": "1"}


class UnavailableError(RequestError):
    """The server is starting, is stopping, or has lost its tables."""

    status = HTTPStatus.SERVICE_UNAVAILABLE
    headers = {"Retry-After": "1"}
