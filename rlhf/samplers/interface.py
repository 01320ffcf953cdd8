"""The interfaces around sampling: what an episode awaits, what an engine offers, and the weights that it reads."""

import hashlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from torch import Tensor

from rlhf.chat.detokenizer import StopStrings
from rlhf.types import FinishReason, Logprobs, TokenIds

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """A request to continue `tokens`. The temperature applies first, then `top_k`, then `top_p`, and no penalty."""

    group: str | int  # a group's requests share a prefix, so they go to the same server
    tokens: TokenIds
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int  # below 2**62
    stop_tokens: frozenset[int]
    stop_strings: StopStrings | None = None  # sampling ends with the token that completes one
    top_p: float = 1.0  # the training loop leaves top_p and top_k at their defaults
    top_k: int | None = None

    def is_stopped_by(self, tokens: list[int]) -> bool:
        """Return whether the last of the sampled `tokens` is a stop token, or completes a stop string."""
        strings = self.stop_strings
        return tokens[-1] in self.stop_tokens or bool(
            strings and strings.first_end(self.tokens, tokens, len(tokens) - 1)
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Completion:
    """The tokens that were sampled for one request."""

    tokens: TokenIds  # with the stop token, if one was sampled; empty if the engine's context was already full
    logprobs: Logprobs  # after the temperature, top-k and top-p
    finish_reason: FinishReason


def derived_seed(*key: object) -> int:
    """Hash `key` into a seed of 56 bits, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


class Sampler(Protocol):
    """The source of an episode's turns: it takes a request, and returns the sampled tokens."""

    async def sample(self, request: Request) -> Completion: ...


Episode = Callable[[Sampler], Coroutine[Any, Any, T]]


class Weights(Protocol):
    """One rank's view of the policy's weights. They are partitioned, so every rank must make the same calls."""

    def named_weights(self, merge_adapter: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the text model's whole tensors under their checkpoint's names, gathering a few at a time.

        A tied output head is not repeated. Each stays valid until the next update and must not be written to.
        """

    def module_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the whole tensors and buffers as a transformers text model holds them, with any adapter merged."""

    def save(self, folder: Path, merge_adapter: bool = True) -> None:
        """Write the weights and the config as a folder for `from_pretrained`."""

    def in_bfloat16(self) -> "Weights":
        """Return a view whose `named_weights` and `save` give bfloat16. Trained weights are rounded stochastically."""

    def save_adapter(self, folder: Path) -> None:
        """Write the LoRA adapter as a PEFT folder."""

    def offload(self, keep_weights: bool = False) -> None:
        """Move the trainer's state to host memory, where none of the methods above can use it.

        With `keep_weights` the policy's compute weights stay until a second call, so they can be gathered and saved.
        """

    def reload(self) -> None:
        """Move everything that `offload` moved back to the device."""


class Engine(Protocol):
    """Runs episodes against the policy's current weights."""

    def load(self, version: int) -> None:
        """Take the policy's current weights, and get ready to sample. `version` labels them with the steps trained."""

    def play(self, episodes: Sequence[Episode[T]]) -> Callable[[], list[T]]:
        """Start `episodes` in order, a bounded number at once, and return a function that waits for their results.

        Servers begin at once. The local engine does its work inside that function.
        """

    def release(self) -> None:
        """Give back any memory that is shared with the trainer, which is about to work."""
