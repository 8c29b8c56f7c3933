"""Retrying an operation while a server is unavailable."""

from collections.abc import Callable

from .errors import UnavailableError


def retry_during_outage[T](
    operation: Callable[[], T],
    should_retry: Callable[[UnavailableError], bool],
    interval_seconds: float,
    timeout_seconds: float = float("inf"),
) -> T:
    """Return `operation()`, calling it again after each UnavailableError that `should_retry` accepts.

    The last error is raised once `timeout_seconds` have passed.
    """
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, UnavailableError) and should_retry(error)
        ),
        wait=tenacity.wait_fixed(interval_seconds),
        stop=tenacity.stop_after_delay(timeout_seconds),
        reraise=True,
    )
    return retrying(operation)
