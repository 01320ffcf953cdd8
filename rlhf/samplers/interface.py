"""What the trainer and a generating engine ask of each other."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from torch import Tensor

from rlhf.chat.detokenizer import StopStrings
from rlhf.types import FinishReason, Logprobs, Sample, TokenIds

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """A continuation of `tokens`, with no penalty. The temperature applies first, then `top_k`, then `top_p`."""

    group: str | int  # later turns of a group share a prefix with its first
    tokens: TokenIds
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int  # below 2**62
    stop_tokens: frozenset[int]
    stop_strings: StopStrings | None = None  # the token that completes one is the last
    top_p: float = 1.0  # training leaves these two as they are
    top_k: int | None = None

    def is_stopped_by(self, tokens: list[int]) -> bool:
        """Whether the last of `tokens` ends the continuation."""
        strings = self.stop_strings
        return tokens[-1] in self.stop_tokens or bool(
            strings and strings.first_end(self.tokens, tokens, len(tokens) - 1)
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Completion:
    tokens: TokenIds  # with the stop token, if one was sampled; empty if the engine's context was already full
    logprobs: Logprobs  # after the temperature, top-k and top-p
    finish_reason: FinishReason


Complete = Callable[[Request], Awaitable[Completion]]
Episode = Callable[[Complete], Coroutine[Any, Any, T]]


class Weights(Protocol):
    """The policy as engines see it. Every rank must make the same calls, and run each iterator to its end."""

    def named_weights(self, merge_adapter: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The text model's whole tensors as its checkpoint has them, gathered a few at a time.

        A tied output head is not repeated. Each stays valid until the next update and must not be written to.
        """

    def module_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The same as transformers holds them in a text model, merged, and with every buffer."""

    def save(self, folder: Path, merge_adapter: bool = True) -> None:
        """Rank 0 writes the weights and the config for `from_pretrained`."""

    def in_bfloat16(self) -> "Weights":
        """A view whose `named_weights` and `save` round the trained weights to bfloat16, without bias."""

    def save_adapter(self, folder: Path) -> None:
        """Rank 0 writes the LoRA adapter as a PEFT folder."""

    def predict(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The logprob of each sampled token at `rollout.temperature`. Every rank calls it; rank 0 has samples."""

    def offload(self, keep_weights: bool = False) -> None:
        """Moves the trainer's state to host memory, where none of the methods above can use it.

        With `keep_weights` the policy's compute weights stay until a second call, so they can be gathered and saved.
        """

    def reload(self) -> None:
        """Undoes every `offload`."""


class Engine(Protocol):
    def load(self, version: int) -> None:
        """Every rank: take the weights that `version` steps have made, and be ready to generate."""

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        """Starts episodes in order, on the engine's event loop, and a bounded number at once.

        Returns a function that waits for their results. Servers begin at once; the local engine works in that call.
        """

    def release(self) -> None:
        """Every rank: the trainer is about to work, so give back any memory that is shared with it."""
