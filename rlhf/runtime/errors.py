"""The failures that are reported as a message, with no traceback."""

import signal
import traceback

from reward_server.secrets import redact
from rlhf.runtime.text import printable

OUT_OF_MEMORY_ADVICE = (
    "In training, lower train.micro_batch_tokens, set train.activation_checkpointing=true or train.offload=optimizer, "
    "or raise train.sequence_parallel. In generation, lower rollout.local_batch_size or rollout.max_new_tokens."
)


class _Redacted(Exception):
    """Masks the secrets in its message, so that whoever raises it may quote a URL or another error."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in parts))


class InputError(_Redacted, ValueError):
    """A mistake in a recipe, a flag or a data file. Commands exit with 2."""


class RunError(_Redacted, RuntimeError):
    """A run cannot go on for a known reason, such as a service that stays down. Commands exit with 1."""


class PeerError(Exception):
    """Another rank's failure, as `describe_failure` gave it there."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after its finished steps were saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def first_line(error: Exception) -> str:
    return redact(str(error)).strip().partition("\n")[0] or type(error).__name__


def describe_failure(error: BaseException) -> tuple[int, str]:
    """A command's exit status and last words."""
    if isinstance(error, PeerError):
        return error.status, error.message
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
