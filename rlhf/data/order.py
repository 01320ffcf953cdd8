"""The order in which the rows of `data.train` are drawn."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from rlhf.data.store import RowStore


class Order:
    """It goes on for ever, and the number of rows drawn alone decides which comes next."""

    def __init__(self, tables: Sequence[RowStore], seed: int, shuffle: bool, salt: str = "") -> None:
        self.sizes, self._seed, self._shuffle = [len(table) for table in tables], seed, shuffle
        by_size = all(table.source.weight is None for table in tables)
        weights = [Fraction(len(table) if by_size else str(table.source.weight or 1)) for table in tables]
        self._shares = [weight / sum(weights) for weight in weights]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self._salt = salt
        self.fingerprint = self.fingerprint_of([table.fingerprint for table in tables])

    def fingerprint_of(self, fingerprints: Sequence[str | None]) -> str:
        """Return the mix's fingerprint, given those of its tables."""
        mix = [(fingerprint, str(share)) for fingerprint, share in zip(fingerprints, self._shares, strict=True)]
        return hashlib.sha256((repr(mix) + self._salt).encode()).hexdigest()[:16]

    def after(self, position: int) -> Iterator[tuple[int, int]]:
        """Each draw's table and row."""
        drawn = self.drawn_before(position)
        while True:
            source = _next_source(drawn, self._shares)
            yield source, self.row(source, drawn[source])
            drawn[source] += 1

    def drawn_before(self, position: int) -> list[int]:
        """How many of those draws each table had."""
        return _draws_before(position, self._shares)

    def epoch_of(self, source: int, position: int) -> float:
        """A table's own, which is not the mix's if it has a weight."""
        return position * float(self._shares[source]) / self.sizes[source]

    def row(self, source: int, draw: int) -> int:
        size = self.sizes[source]
        epoch, index = divmod(draw, size)
        if not self._shuffle:
            return index
        if source not in self._orders or self._orders[source][0] != epoch:
            # NumPy promises that RandomState, unlike Generator, gives the same order in every release.
            generator = np.random.RandomState(np.random.MT19937([source, epoch, self._seed]))
            self._orders[source] = epoch, generator.permutation(size)
        return int(self._orders[source][1][index])


def _next_source(drawn: list[int], shares: list[Fraction]) -> int:
    """A source's k-th row is due at time (k + ½) / share, which spreads each source evenly."""
    return min(range(len(shares)), key=lambda source: (2 * drawn[source] + 1) / shares[source])


def _draws_before(position: int, shares: list[Fraction]) -> list[int]:
    a_little_earlier = max(position - len(shares), 0)
    drawn = [math.ceil(a_little_earlier * share - Fraction(1, 2)) for share in shares]
    while sum(drawn) < position:
        drawn[_next_source(drawn, shares)] += 1
    return drawn
