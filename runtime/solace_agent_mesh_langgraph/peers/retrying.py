"""Backoff for passing faults."""

from collections.abc import Callable

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential_jitter


def attempts(retries: int, is_passing: Callable[[BaseException], bool]) -> AsyncRetrying:
    return AsyncRetrying(
        retry=retry_if_exception(is_passing),
        stop=stop_after_attempt(retries + 1),
        wait=wait_exponential_jitter(initial=0.25, max=10, jitter=0.25),
        reraise=True,
    )
