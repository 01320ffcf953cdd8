"""The two kinds of verifier: a Verifier runs in worker processes, and a Scorer in the server's event loop."""

from abc import ABC, abstractmethod
from typing import Protocol

from pydantic import BaseModel, ConfigDict, Field

from reward_server.protocol import Item, Result


class Options(BaseModel):
    """The base of every verifier. Its pydantic fields are the verifier's `--option` keys."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class Verifier(Options, ABC):
    """A verifier that scores one item at a time, in a worker process that is killed if it exceeds its limits."""

    timeout: float = Field(default=5.0, gt=0)
    memory_mb: int = Field(default=1024, ge=64, le=2**30)

    @property
    def item_seconds(self) -> float:
        """Return how many seconds a worker may spend on one item."""
        return self.timeout

    def prepare(self) -> None:
        """Do one-time set-up before the workers are forked. Raise SetupError if the verifier cannot work here."""

    @abstractmethod
    def judge(self, item: Item) -> Result:
        """Score one item. Raise InvalidReference if its reference or metadata is unusable."""


class Scorer(Protocol):
    """An object that scores many items at once in the server's event loop: a worker pool, judge or reward model."""

    @property
    def finished(self) -> int:
        """Return the number of items scored so far."""

    async def start(self) -> None: ...

    async def score(self, items: list[Item]) -> list[Result]: ...

    async def close(self) -> None: ...
