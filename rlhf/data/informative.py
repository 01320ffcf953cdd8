"""`data.sampling: informative`: passes over each source that leave out most prompts whose groups were flat."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from rlhf.data.order import Order
from rlhf.data.record import PromptRecord

LEAST_CHANCE = 0.02


def chance(promise: float) -> float:
    """That a pass takes a prompt. The cube lets one flat group count for much in a run of few epochs."""
    return max(promise**3, LEAST_CHANCE)


class Picker:
    """Each source has a cursor, which counts the rows of its order that were looked at, taken or not.

    `decided` holds the cursors at which an earlier run made its next picks, from a record that has changed since.
    """

    def __init__(
        self, order: Order, record: PromptRecord, seed: int, cursors: Sequence[int], decided: Sequence[int]
    ) -> None:
        self._order, self._record, self._seed = order, record, seed
        self.cursors, self.decided = list(cursors), deque(decided)
        self._barred: dict[int, set[int]] = defaultdict(set)  # each source's rows that the round has, or cannot use

    def begin_round(self) -> None:
        self._barred.clear()

    def pick(self, source: int, epoch: float, is_usable: Callable[[int, int], bool]) -> int:
        """A row of `source`, which must have a usable one."""
        barred = self._barred[source]
        if self.decided:
            self.cursors[source] = self.decided.popleft()
            row = self._order.row(source, self.cursors[source] - 1)
            barred.add(row)
            if is_usable(source, row):
                return row
            self.decided.clear()  # the prompt has grown, as with a tool's docstring; they would repeat what follows
        while True:
            if len(barred) == self._order.sizes[source]:  # the round needs more rows than there are
                barred.clear()
            cursor = self.cursors[source]
            self.cursors[source] += 1
            row = self._order.row(source, cursor)
            if row not in barred and self._luck(source, cursor) < chance(self._record.promise(source, row, epoch)):
                barred.add(row)
                if is_usable(source, row):
                    return row

    def _luck(self, source: int, cursor: int) -> float:
        """Even over [0, 1). A hash, so that there is no generator's state to save."""
        digest = hashlib.blake2b(b"%d %d %d" % (self._seed, source, cursor), digest_size=6).digest()
        return int.from_bytes(digest, "big") / 2**48
