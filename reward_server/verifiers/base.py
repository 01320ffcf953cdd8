"""The two kinds of verifier. A verifier's fields are its `--option` keys."""

from abc import ABC, abstractmethod
from typing import Protocol

from pydantic import BaseModel, ConfigDict, Field

from reward_server.protocol import Item, Result


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class Verifier(Options, ABC):
    """Judges one item at a time, in a worker process that may be killed."""

    timeout: float = Field(default=5.0, gt=0)
    memory_mb: int = Field(default=1024, ge=64, le=2**30)

    @property
    def item_seconds(self) -> float:
        """How long a worker may spend on one item."""
        return self.timeout

    def prepare(self) -> None:
        """Runs once, before the workers are forked. Raises SetupError if the verifier cannot work here."""

    @abstractmethod
    def judge(self, item: Item) -> Result:
        """Raises InvalidReference when the data is at fault."""


class Scorer(Protocol):
    """Scores many items at once, in the server's event loop: a worker pool, or a verifier that needs none."""

    @property
    def finished(self) -> int:
        """The number of items that it has judged so far."""

    async def start(self) -> None: ...

    async def score(self, items: list[Item]) -> list[Result]: ...

    async def close(self) -> None: ...
