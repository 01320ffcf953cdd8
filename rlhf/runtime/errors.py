"""The errors that a command reports as a plain message, and the exit status of each failure."""

import os
import signal
import sys
import time
import traceback

from reward_server.secrets import redact
from rlhf.runtime.text import printable

OUT_OF_MEMORY_ADVICE = (
    "In training, lower train.micro_batch_tokens, set train.activation_checkpointing=true or train.offload=optimizer, "
    "or raise train.sequence_parallel. In generation, lower rollout.local_batch_size or rollout.max_new_tokens."
)


class _Redacted(Exception):
    """An exception whose message has its secrets masked, so that it may quote a URL or another error."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in parts))


class InputError(_Redacted, ValueError):
    """A mistake in a recipe, a flag or a data file. Commands exit with 2."""


class PluginError(InputError):
    """A plug-in's estimator or objective has failed. The models are whole, and can still be saved."""

    step_metrics: dict[str, float] | None = None  # set if earlier updates of the step have changed the weights


class RunError(_Redacted, RuntimeError):
    """A run cannot go on for a known reason, such as a service that stays down. Commands exit with 1."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after its finished steps were saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, with secrets masked, or else the name of its class."""
    return redact(str(error)).strip().partition("\n")[0] or type(error).__name__


def describe_failure(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message with which a command ends after `error`."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + (error.signal_number if isinstance(error, Stopped) else signal.SIGINT), ""
    if isinstance(error, InputError | RunError):
        return 2 if isinstance(error, InputError) else 1, printable(f"error: {error}")
    # PyTorch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    ):
        return 1, redact(f"error: out of memory. {OUT_OF_MEMORY_ADVICE}\n{error}".strip())
    return 1, printable(redact("".join(traceback.format_exception(error)).rstrip()))


def mark_reported(error: BaseException) -> BaseException:
    """Flag `error` as one that rank 0 prints, so that `report_failure` stays silent on this rank, and return it."""
    vars(error)["reported_by_rank_0"] = True
    return error


def report_failure(error: BaseException) -> int:
    """Print the message with which a command ends, once for all its ranks, and return the exit status."""
    status, message = describe_failure(error)
    is_reported = "reported_by_rank_0" in vars(error)
    if message and (is_reported or os.environ.get("LOCAL_RANK", "0") != "0"):
        time.sleep(3)  # the launcher ends every rank when one exits, so rank 0 must go first
    if message and not is_reported:
        print(message, file=sys.stderr)
    return status
