"""Decides which sequences share a micro-batch.

Sequences stand in the depth-first order of their prefix tree, and a micro-batch is a span of that order. A cut
between two neighbours costs the tokens that they share, since both sides must then compute them. Where
such cuts would split a group that fits the budget, whole groups are packed instead.
"""

import bisect
import heapq
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from rlhf.models.prefix_tree import sort_by_prefix
from rlhf.types import TokenIds, TokenSequence

UNUSED_TOKEN_COST = 1 / 8  # relative to a computed token: budget that is left unused makes for more passes
OUTPUTS_PER_TOKEN = 4  # of the budget, at most. Equal responses share tokens, but not their rows in the head.
WHOLE_GROUPS_SLACK = 1 / 8  # the extra time that replicas may wait for one another, to keep groups whole

Span = tuple[int, int]  # the units between two cuts


def plan_micro_batches(
    sequences: Sequence[TokenSequence], budget: int, replicas: int, units: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Split sequences into micro-batches of about equal size, and return the indices in each, largest first.

    `replicas` divides their number, as ZeRO-3 needs the same number of passes on every rank, so some may be empty.
    `budget` counts tokens after sharing. Sequences with the same entry in `units` stay together, even beyond it.
    The sequences of one prompt, a group, stay together if they fit, unless that would leave replicas idle for long.
    """
    ordered = _SortedUnits(sequences, range(len(sequences)) if units is None else units)
    # Cuts that save tokens may cost a pass more than full micro-batches would. A pass takes as long as its largest.
    plans = [ordered.spans(budget, replicas, unused_cost) for unused_cost in (UNUSED_TOKEN_COST, budget)]
    one_span_each = [[[span] for span in plan] for plan in plans]
    best = min(one_span_each, key=lambda batches: ordered.duration(batches, replicas))
    if any(ordered.splits_a_fitting_group(start, budget) for [(start, _)] in best):
        whole = ordered.pack_groups(budget, replicas, len(best))
        if ordered.duration(whole, replicas) <= (1 + WHOLE_GROUPS_SLACK) * ordered.duration(best, replicas):
            best = whole
    batches = [sorted(i for start, end in batch for unit in ordered.units[start:end] for i in unit) for batch in best]
    batches = batches or [[]]
    return batches + [[] for _ in range(-len(batches) % replicas)]


class _SortedUnits:
    """Units, the sets of sequences that stay together, in depth-first order. Cut `i` lies before unit `i`."""

    def __init__(self, sequences: Sequence[TokenSequence], units: Sequence[Hashable]) -> None:
        order, overlaps, group_of = _depth_first(sequences)
        members: dict[Hashable, list[int]] = {}
        for rank, index in enumerate(order):
            members.setdefault(units[index], []).append(rank)
        lengths = [len(sequences[index].prompt) + max(0, len(sequences[index].response) - 1) for index in order]
        neighbours = np.array(overlaps)

        def shared(earlier: int, later: int) -> int:
            return overlaps[later] if later == earlier + 1 else int(neighbours[earlier + 1 : later + 1].min())

        self.units = [[order[rank] for rank in ranks] for ranks in members.values()]
        # What each cut costs. It is exact for units of neighbours, and no span is larger than `tokens` says.
        self.repeated = [*itertools.starmap(shared, itertools.pairwise([-1, *(r[0] for r in members.values())])), 0]
        self.totals = [0]  # tokens before each cut
        for ranks, repeated in zip(members.values(), self.repeated, strict=False):
            size = sum(lengths[rank] for rank in ranks) - sum(itertools.starmap(shared, itertools.pairwise(ranks)))
            self.totals.append(self.totals[-1] + size - repeated)
        self.outputs = [0, *itertools.accumulate(sum(sequences[i].length for i in unit) for unit in self.units)]
        self.common = min(overlaps[1:], default=0)  # the prefix of all sequences
        groups = itertools.groupby(group_of[ranks[0]] for ranks in members.values())
        self.group_cuts = [0, *itertools.accumulate(len(list(its_units)) for _, its_units in groups)]

    def tokens(self, start: int, end: int) -> int:
        """Return the tokens that a micro-batch of the units from `start` to `end` computes."""
        return self.repeated[start] + self.totals[end] - self.totals[start]

    def batch_tokens(self, batch: list[Span]) -> int:
        """Return the tokens of a micro-batch of several spans, with the prefix of all sequences counted once."""
        return self.common + sum(self.tokens(*span) - self.common for span in batch)

    def duration(self, batches: list[list[Span]], replicas: int) -> int:
        """Estimate a plan's time, as the tokens of each pass's largest micro-batch. `batches` come largest first."""
        return sum(map(self.batch_tokens, batches[::replicas]))

    def splits_a_fitting_group(self, cut: int, budget: int) -> bool:
        """Return whether `cut` falls inside a group that would fit in one micro-batch."""
        following = bisect.bisect(self.group_cuts, cut)
        start, end = self.group_cuts[following - 1 : following + 1]
        return start < cut and end <= self.furthest(start, budget)

    def groups(self, budget: int) -> list[Span]:
        """Return a span for each group, or as few as possible for one that exceeds the budget."""
        cuts = [0]
        for end in self.group_cuts:
            while cuts[-1] < end:
                cuts.append(min(end, self.furthest(cuts[-1], budget)))
        return list(itertools.pairwise(cuts))

    def pack_groups(self, budget: int, replicas: int, least: int) -> list[list[Span]]:
        """Deal out the groups, largest first, each to the emptiest of `least` or more micro-batches."""
        batches: list[list[Span]] = [[] for _ in range(least + -least % replicas)]
        loads = [(self.common, 0, number) for number in range(len(batches))]  # a heap of (tokens, outputs, batch)
        for start, end in sorted(self.groups(budget), key=lambda group: -self.tokens(*group)):
            tokens, outputs = self.tokens(start, end) - self.common, self.outputs[end] - self.outputs[start]
            held, held_outputs, number = heapq.heappop(loads)
            if batches[number] and (held + tokens > budget or held_outputs + outputs > OUTPUTS_PER_TOKEN * budget):
                heapq.heappush(loads, (held, held_outputs, number))
                held, held_outputs, number = self.common, 0, len(batches)  # the first of one more pass
                batches += [[] for _ in range(replicas)]
                for other in range(number + 1, len(batches)):
                    heapq.heappush(loads, (self.common, 0, other))
            heapq.heappush(loads, (held + tokens, held_outputs + outputs, number))
            batches[number].append((start, end))
        return sorted(filter(None, batches), key=self.batch_tokens, reverse=True)

    def spans(self, budget: int, replicas: int, unused_cost: float) -> list[Span]:
        """Cut the units into even (start, end) spans of at most `budget` tokens, and return them, largest first.

        A single unit may exceed the budget. `unused_cost` is the cost of a token of unused budget, where a token that
        is computed twice costs 1.
        """
        cuts = self.cut_evenly(budget, replicas, self.cut_to_fit(budget, unused_cost))
        return sorted(itertools.pairwise(cuts), key=lambda span: -self.tokens(*span))

    def furthest(self, start: int, budget: int) -> int:
        """Return the last cut at which a span from `start` fits the budget. A span has at least one unit."""
        by_tokens = bisect.bisect(self.totals, budget + self.totals[start] - self.repeated[start])
        by_outputs = bisect.bisect(self.outputs, OUTPUTS_PER_TOKEN * budget + self.outputs[start])
        return max(start + 1, min(by_tokens, by_outputs) - 1)

    def cut_to_fit(self, budget: int, unused_cost: float) -> list[int]:
        """Return cuts that make long spans within the budget, working back from the end.

        A span is cut shorter where that saves more repeated tokens than its unused budget costs, at `unused_cost` each.
        """
        costs = [cost + total * unused_cost for cost, total in zip(self.repeated, self.totals, strict=True)]
        saved = [total - cost for cost, total in zip(self.repeated, self.totals, strict=True)]  # by starting there
        cuts = [len(self.units)]
        while end := cuts[-1]:
            earliest = bisect.bisect_left(saved, self.totals[end] - budget, hi=end - 1)
            earliest = bisect.bisect_left(
                self.outputs, self.outputs[end] - OUTPUTS_PER_TOKEN * budget, earliest, end - 1
            )
            cuts.append(min(range(earliest, end), key=costs.__getitem__))
        return cuts[::-1]

    def cut_evenly(self, budget: int, replicas: int, fitting: list[int]) -> list[int]:
        """Return cuts that make spans of about equal size, in as many passes as the cuts in `fitting` need.

        No cut comes before its counterpart in `fitting`, so the remaining units always fit the remaining spans.
        """
        last, count = len(self.units), max(1, -(-(len(fitting) - 1) // replicas)) * replicas
        # Replicas wait for the largest micro-batch of a pass, which matters more the fewer passes there are.
        weight = UNUSED_TOKEN_COST + (replicas - 1) * replicas / count
        earliest = [0] * (count - len(fitting) + 1) + fitting
        cuts = [0]
        for left in range(count, 0, -1):
            if (start := cuts[-1]) == last:
                break
            goal = self.totals[start] + (self.totals[last] - self.totals[start]) / left
            choices = range(max(start + 1, earliest[len(cuts)]), self.furthest(start, budget) + 1)
            cuts.append(min(choices, key=lambda cut: self.repeated[cut] + weight * abs(self.totals[cut] - goal)))
        return cuts


def _depth_first(sequences: Sequence[TokenSequence]) -> tuple[list[int], list[int], list[int]]:
    """Sort sequences as `sort_by_prefix` does, without copying a group's prompt for each of its members.

    Returns their indices in that order, the tokens that each shares with the one before, and each one's group number. A
    prompt that continues another belongs to that one's group.
    """
    by_array: dict[int, list[int]] = {}
    for index, sequence in enumerate(sequences):
        by_array.setdefault(id(sequence.prompt), []).append(index)
    groups = list(by_array.values())
    prompts = [sequences[group[0]].prompt for group in groups]

    # A root is a prompt that starts with no other. Sequences of two roots differ within them.
    roots: list[tuple[int, int, list[int]]] = []  # length, overlap with the root before, sequences that start with it
    for number, overlap in zip(*sort_by_prefix(prompts), strict=True):
        if not roots or overlap < roots[-1][0]:
            roots.append((len(prompts[number]), overlap, []))
        roots[-1][2].extend(groups[number])

    order, overlaps, group_of = [], [], []
    for group, (length, overlap, indices) in enumerate(roots):
        indices.sort()
        ranked, further = sort_by_prefix([_input_after(length, sequences[index]) for index in indices])
        order += [indices[number] for number in ranked]
        overlaps += [overlap, *(length + more for more in further[1:])]
        group_of += [group] * len(indices)
    return order, overlaps, group_of


def _input_after(start: int, sequence: TokenSequence) -> TokenIds:
    """Return the tokens that a model reads of a sequence, from position `start` of its prompt on."""
    rest = sequence.response[:-1]
    return rest if start == len(sequence.prompt) else np.concatenate([sequence.prompt[start:], rest])
