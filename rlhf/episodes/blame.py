"""Tells a failure that a response may have caused from an outage, and words it without secrets."""

import socket

from reward_server.secrets import redact
from rlhf.runtime.errors import RunError
from rlhf.types import Failure, Sample

_MAX_CAUSES = 16  # a chain of exceptions can be circular


def describe(error: BaseException) -> str:
    """Return the text of an exception in a user's code, for the model or the log."""
    return redact(f"{type(error).__name__}: {error}")


def blame(error: BaseException) -> Failure:
    """Blame an error in a turn on the response, unless it reports a broken tool or a service that is out of reach."""
    if type(error) is RunError:
        return "outage"
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):  # each HTTP client wraps these in a class of its own
        if isinstance(cause, ConnectionError | socket.gaierror) and not isinstance(cause, BrokenPipeError):
            return "outage"
        cause = cause and (cause.__cause__ or cause.__context__)
    return "response"


def record_failure(sample: Sample, error: BaseException, failure: Failure) -> None:
    sample.environment_reward, sample.failure = None, failure
    sample.details["environment"] = describe(error)
