"""The mix of training sources: which one gives each row, by weights that may change from step to step."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from rlhf.config.data import SourceConfig

HALF = Fraction(1, 2)
# Every change of the shares lengthens the waits' denominators. Constant weights stay below this, and so exact.
_MAX_DENOMINATOR, _ROUNDED_DENOMINATOR = 2**256, 2**32


class Place(NamedTuple):
    """A point in the mix. With the weights, it alone decides which source comes next."""

    drawn: tuple[int, ...]  # each source's rows so far
    waits: tuple[Fraction, ...]  # the part of a row that each source has yet to earn before its next one is due

    @property
    def position(self) -> int:
        """The number of rows drawn from all sources."""
        return sum(self.drawn)


class Mix:
    """Spreads each source's rows evenly: a source earns rows at the rate of its share, and the one due first is next.

    A source starts with half a row earned. What it has earned outlasts a change of the weights, so a small share is
    not lost to rounding, and a source whose weight rises makes up for nothing.
    """

    def __init__(self, sources: Sequence[SourceConfig], sizes: Sequence[int]) -> None:
        self._sources, self._sizes = sources, sizes
        self.has_schedule = any(isinstance(source.weight, dict) for source in sources)
        self._goes_by_size = all(source.weight is None or source.is_switched_off for source in sources)
        self._latest = 1, self._shares_at(1)

    def shares(self, step: int) -> list[Fraction]:
        """Return each source's share of the rows at a step, counted from 1."""
        if self.has_schedule and step != self._latest[0]:
            self._latest = step, self._shares_at(step)
        return self._latest[1]

    def advance(self, place: Place, step: int) -> tuple[int, Place]:
        """Return the index of the source that is due after `place` under the weights of `step`, and the next place."""
        shares = self.shares(step)
        time, source = min((place.waits[index] / share, index) for index, share in enumerate(shares) if share)
        waits = [_bounded(wait - time * share) for wait, share in zip(place.waits, shares, strict=True)]
        drawn = list(place.drawn)
        drawn[source] += 1
        waits[source] = Fraction(1)
        return source, Place(tuple(drawn), tuple(waits))

    def place_after(self, position: int) -> Place:
        """Return the place after the first `position` draws, if the weights stay those of the first step."""
        # Jump in closed form to a point slightly earlier, and take the last few draws one by one.
        earned = [max(position - len(self._sizes), 0) * share - HALF for share in self.shares(1)]
        place = Place(tuple(map(math.ceil, earned)), tuple(math.ceil(rows) - rows for rows in earned))
        while place.position < position:
            _, place = self.advance(place, 1)
        return place

    def _shares_at(self, step: int) -> list[Fraction]:
        weights = [source.weight_at(step) for source in self._sources]
        if self._goes_by_size:
            weights = [weight * size for weight, size in zip(weights, self._sizes, strict=True)]
        total = sum(weights)
        return [weight / total for weight in weights]


def _bounded(wait: Fraction) -> Fraction:
    if wait.denominator <= _MAX_DENOMINATOR:
        return wait
    return Fraction(round(wait * _ROUNDED_DENOMINATOR), _ROUNDED_DENOMINATOR)
