"""Which prompts of two evaluations are the same, wherever they stand and whatever their sets are called."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping

from rlhf.evaluation.compare.reading import Answered, Evaluation

Pair = tuple[Answered, Answered]


def matching_sets(first: Evaluation, second: Evaluation) -> Iterator[tuple[str, str]]:
    """A set goes with its namesake if they share a prompt, and otherwise with every set that it shares one with."""
    ours, theirs = (
        {name: {one.prompt for mode in modes.values() for one in mode.values()} for name, modes in each.sets.items()}
        for each in (first, second)
    )
    alike = {name for name in ours if ours[name] & theirs.get(name, set())}
    for name, prompts in ours.items():
        for other, others in theirs.items():
            is_settled = name in alike and other in alike
            if name == other if is_settled else not prompts.isdisjoint(others):
                yield name, other


def matching_prompts(first: Collection[Answered], second: Collection[Answered]) -> Iterator[Pair]:
    """A prompt that a set holds several times is told apart by its reference, and then by its order."""
    ours, theirs = _by_prompt(first), _by_prompt(second)
    for prompt, copies in ours.items():
        others = theirs.get(prompt, [])
        if len(copies) == len(others) == 1:
            yield copies[0], others[0]
            continue
        waiting: dict[bytes, deque[Answered]] = defaultdict(deque)
        for other in others:
            waiting[other.reference].append(other)
        yield from ((one, waiting[one.reference].popleft()) for one in copies if waiting[one.reference])


def matching_rows(first: Mapping[int, Answered], second: Mapping[int, Answered], rows: int) -> Iterator[Pair]:
    """Pair every row of one and the same set. A prompt that was dropped has no responses."""
    for row in range(rows):
        dropped = Answered(row, b"", b"")
        yield first.get(row, dropped), second.get(row, dropped)


def _by_prompt(answers: Collection[Answered]) -> dict[bytes, list[Answered]]:
    grouped = defaultdict(list)
    for answered in answers:
        grouped[answered.prompt].append(answered)
    return grouped
