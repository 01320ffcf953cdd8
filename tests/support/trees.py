"""Random sequences that share prefixes at any depth."""

import random

import numpy as np
from hypothesis import strategies as st

from rlhf.types import TokenSequence


def forests(longest, most=7):
    """Each entry is (an earlier sequence, how many of its tokens to start with, how many tokens to add)."""
    entry = st.tuples(st.integers(0, most), st.integers(0, 3 * longest), st.integers(0, longest))
    return st.lists(entry, min_size=1, max_size=most)


def grow(shape, vocabulary=2**17):
    rng, sequences = random.Random(str(shape)), []
    for earlier, kept, added in shape:
        start = sequences[min(earlier, len(sequences) - 1)][:kept] if sequences else []
        sequences.append(start + rng.choices(range(vocabulary), k=added if start else max(1, added)))
    return [np.array(tokens, np.int32) for tokens in sequences]


def token_sequences(shape, vocabulary=2**17):
    """The prompt ends anywhere, so one may hold another's response. Some responses are empty, and some are masked."""
    rng, sequences = random.Random(str(shape)), []
    for tokens in grow(shape, vocabulary):
        prompt, response = np.split(tokens, [rng.randint(1, len(tokens))])
        mask = np.array([rng.random() < 0.7 for _ in response], bool) if rng.random() < 0.4 else None
        sequences.append(TokenSequence(prompt, response, mask))
    return sequences


def distinct_prefixes(sequences):
    """How many tokens a model must compute."""
    read = [(*sequence.prompt.tolist(), *sequence.response[:-1].tolist()) for sequence in sequences]
    return len({tokens[:end] for tokens in read for end in range(1, len(tokens) + 1)})
