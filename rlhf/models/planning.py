"""Decides which sequences share a micro-batch.

Sequences stand in the depth-first order of their prefix tree, and a micro-batch is a stretch of that order. A cut
between two neighbours costs the tokens that they share, since both sides must then compute them. Where
such cuts would part a group that fits the budget, whole groups are packed instead.
"""

import bisect
import heapq
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from rlhf.models.prefix_tree import sort_by_prefix
from rlhf.types import TokenIds, TokenSequence

UNUSED_TOKEN_COST = 1 / 8  # of a computed token's: room that is left unused makes for more passes
OUTPUTS_A_TOKEN = 4  # of the budget, at most. Equal responses cost no tokens, yet each has its own rows in the head.
WHOLE_GROUPS_SLACK = 1 / 8  # the extra time that replicas may wait for one another, to keep groups whole

Stretch = tuple[int, int]  # the units between two cuts


def plan_micro_batches(
    sequences: Sequence[TokenSequence], budget: int, replicas: int, units: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Micro-batches of about equal size, largest first, in a number that `replicas` divides. Some may be empty.

    ZeRO-3 gathers weights in lockstep, so every replica must run the same number of passes. `budget` counts tokens
    after sharing. Sequences with the same entry in `units` stay together, even if they exceed it. A group, which
    is the sequences of one prompt, stays together if it fits, unless that would leave replicas idle for long.
    """
    line = _Line(sequences, range(len(sequences)) if units is None else units)
    # Cuts that spare tokens may cost a pass more than full micro-batches would. A pass takes as long as its largest.
    ways = [line.stretches(budget, replicas, unused_cost) for unused_cost in (UNUSED_TOKEN_COST, budget)]
    best = min(([[stretch] for stretch in way] for way in ways), key=lambda way: line.duration(way, replicas))
    if any(line.parts_a_fitting_group(start, budget) for [(start, _)] in best):
        whole = line.pack_groups(budget, replicas, len(best))
        if line.duration(whole, replicas) <= (1 + WHOLE_GROUPS_SLACK) * line.duration(best, replicas):
            best = whole
    batches = [sorted(i for start, end in batch for unit in line.units[start:end] for i in unit) for batch in best]
    batches = batches or [[]]
    return batches + [[] for _ in range(-len(batches) % replicas)]


class _Line:
    """Units in depth-first order. Cut `i` is before unit `i`."""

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
        # What each cut costs. It is exact for units of neighbours, and no stretch is larger than `tokens` says.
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
        return self.repeated[start] + self.totals[end] - self.totals[start]

    def batch_tokens(self, batch: list[Stretch]) -> int:
        return self.common + sum(self.tokens(*stretch) - self.common for stretch in batch)

    def duration(self, batches: list[list[Stretch]], replicas: int) -> int:
        """The tokens of each pass's largest micro-batch, summed. The `batches` come largest first."""
        return sum(map(self.batch_tokens, batches[::replicas]))

    def parts_a_fitting_group(self, cut: int, budget: int) -> bool:
        following = bisect.bisect(self.group_cuts, cut)
        start, end = self.group_cuts[following - 1 : following + 1]
        return start < cut and end <= self.furthest(start, budget)

    def groups(self, budget: int) -> list[Stretch]:
        """A stretch for each group, or as few as possible for one that exceeds the budget."""
        cuts = [0]
        for end in self.group_cuts:
            while cuts[-1] < end:
                cuts.append(min(end, self.furthest(cuts[-1], budget)))
        return list(itertools.pairwise(cuts))

    def pack_groups(self, budget: int, replicas: int, least: int) -> list[list[Stretch]]:
        """Deal out the groups, largest first, each to the emptiest of `least` or more micro-batches."""
        batches: list[list[Stretch]] = [[] for _ in range(least + -least % replicas)]
        loads = [(self.common, 0, number) for number in range(len(batches))]  # a heap of (tokens, outputs, batch)
        for start, end in sorted(self.groups(budget), key=lambda group: -self.tokens(*group)):
            tokens, outputs = self.tokens(start, end) - self.common, self.outputs[end] - self.outputs[start]
            held, held_outputs, number = heapq.heappop(loads)
            if batches[number] and (held + tokens > budget or held_outputs + outputs > OUTPUTS_A_TOKEN * budget):
                heapq.heappush(loads, (held, held_outputs, number))
                held, held_outputs, number = self.common, 0, len(batches)  # the first of one more pass
                batches += [[] for _ in range(replicas)]
                for other in range(number + 1, len(batches)):
                    heapq.heappush(loads, (self.common, 0, other))
            heapq.heappush(loads, (held + tokens, held_outputs + outputs, number))
            batches[number].append((start, end))
        return sorted(filter(None, batches), key=self.batch_tokens, reverse=True)

    def stretches(self, budget: int, replicas: int, unused_cost: float) -> list[Stretch]:
        """Largest first."""
        cuts = self.cut_evenly(budget, replicas, self.cut_to_fit(budget, unused_cost))
        return sorted(itertools.pairwise(cuts), key=lambda stretch: -self.tokens(*stretch))

    def furthest(self, start: int, budget: int) -> int:
        by_tokens = bisect.bisect(self.totals, budget + self.totals[start] - self.repeated[start])
        by_outputs = bisect.bisect(self.outputs, OUTPUTS_A_TOKEN * budget + self.outputs[start])
        return max(start + 1, min(by_tokens, by_outputs) - 1)

    def cut_to_fit(self, budget: int, unused_cost: float) -> list[int]:
        """Long stretches, from the end. One falls short where that spares more tokens than its unused room is worth."""
        costs = [cost + total * unused_cost for cost, total in zip(self.repeated, self.totals, strict=True)]
        spared = [total - cost for cost, total in zip(self.repeated, self.totals, strict=True)]  # by starting there
        cuts = [len(self.units)]
        while end := cuts[-1]:
            earliest = bisect.bisect_left(spared, self.totals[end] - budget, hi=end - 1)
            earliest = bisect.bisect_left(self.outputs, self.outputs[end] - OUTPUTS_A_TOKEN * budget, earliest, end - 1)
            cuts.append(min(range(earliest, end), key=costs.__getitem__))
        return cuts[::-1]

    def cut_evenly(self, budget: int, replicas: int, fitting: list[int]) -> list[int]:
        """As many passes as `fitting` takes. No cut comes before its match there, so what is left always fits."""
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
    """`sort_by_prefix` of what a model reads of each sequence, without a copy of a group's prompt for each member.

    Also returns the number of each one's group, in that order. Prompts that continue a prompt belong to its group.
    """
    by_array: dict[int, list[int]] = {}
    for index, sequence in enumerate(sequences):
        by_array.setdefault(id(sequence.prompt), []).append(index)
    groups = list(by_array.values())
    prompts = [sequences[group[0]].prompt for group in groups]

    # A stem is a prompt that starts with no other. Sequences of two stems differ within them.
    stems: list[tuple[int, int, list[int]]] = []  # length, overlap with the stem before, sequences that start with it
    for number, overlap in zip(*sort_by_prefix(prompts), strict=True):
        if not stems or overlap < stems[-1][0]:
            stems.append((len(prompts[number]), overlap, []))
        stems[-1][2].extend(groups[number])

    order, overlaps, group_of = [], [], []
    for group, (length, overlap, indices) in enumerate(stems):
        indices.sort()
        ranked, further = sort_by_prefix([_after(length, sequences[index]) for index in indices])
        order += [indices[number] for number in ranked]
        overlaps += [overlap, *(length + more for more in further[1:])]
        group_of += [group] * len(indices)
    return order, overlaps, group_of


def _after(start: int, sequence: TokenSequence) -> TokenIds:
    rest = sequence.response[:-1]
    return rest if start == len(sequence.prompt) else np.concatenate([sequence.prompt[start:], rest])
