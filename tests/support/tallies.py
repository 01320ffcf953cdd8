"""The figures of samples that a test made itself."""

from rlhf.evaluation.figures import ScoreAccumulator, lowered_floors
from rlhf.types import by_group


def summarize(samples):
    """A sample that no scorer has seen is right if its reward is 1, and has failed if it has none."""
    groups = by_group(samples)
    tally = ScoreAccumulator(len(groups[0]))
    for one in samples:
        if one.correct is None and one.failure is None:
            one.correct, one.failure = one.reward == 1, "response" if one.reward is None else None
    for group in groups:
        tally.add(group, [])
    return tally.figures(lowered_floors({}, [tally]))
