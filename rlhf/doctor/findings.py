"""What a part is given, and what it reports."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from rlhf.config.recipe import AnyRecipe


@dataclass(frozen=True)
class Visit:
    recipe: AnyRecipe | None
    folder: Path  # the part's own, and the same on every rank


class Status(IntEnum):
    """Of several ranks' findings, the highest is shown."""

    SKIPPED = 0
    OK = 1
    WARNING = 2
    FAILED = 3


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str
    way_out: str | None = None  # if None, a failure gets its part's usual one
    traceback: str = ""


@dataclass(frozen=True)
class Distance:
    """Between what the product computed and what it should have."""

    kind: str  # the largest of each kind is shown
    where: str
    value: float
    limit: float


def judge(subject: str, distances: Iterable[Distance]) -> Finding:
    distances = list(distances)
    if wrong := [distance for distance in distances if not distance.value <= distance.limit]:  # NaN is wrong too
        worst = max(wrong, key=lambda distance: math.inf if math.isnan(distance.value) else distance.value)
        return Finding(
            Status.FAILED,
            f"{worst.kind}: {worst.where} is off by {worst.value:.1e}, and the limit is {worst.limit:.0e} "
            f"({len(wrong)} of {len(distances)} comparisons fail)",
        )
    largest: dict[str, float] = {}
    for distance in distances:
        largest[distance.kind] = max(distance.value, largest.get(distance.kind, 0.0))
    return Finding(Status.OK, f"{subject}: " + ", ".join(f"{kind} {value:.1e}" for kind, value in largest.items()))
