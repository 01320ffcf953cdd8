"""An episode's tokens as they grow: one or more sequences, each a prompt and then turns with replies between."""

from dataclasses import dataclass, field, replace

import numpy as np

from rlhf.samplers.interface import Completion
from rlhf.types import SAMPLER_LOGPROBS, TokenIds, TokenSequence, Turn


@dataclass(eq=False)
class _GrowingSequence:
    prompt: TokenIds
    context: TokenIds  # of its last turn
    turns: list[Turn] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)


class Transcript:
    """Collects an episode's turns into token sequences. Turns are numbered in the order of sampling."""

    def __init__(self) -> None:
        self.sampled = 0  # tokens
        self._sequences: list[_GrowingSequence] = []
        self._places: list[tuple[_GrowingSequence, int]] = []

    def __len__(self) -> int:
        return len(self._places)

    def tokens_through(self, number: int) -> TokenIds:
        """Return the context of turn `number`, followed by that turn's own tokens."""
        sequence, index = self._places[number]
        start = len(sequence.prompt) + sequence.turns[index].start
        return np.concatenate([sequence.context[:start], sequence.completions[index].tokens])

    def add(self, context: TokenIds, completion: Completion, after: int | None, malformed_thinking: bool) -> None:
        """Add a turn whose `context` continues turn `after`. It starts a new sequence unless that turn ends one."""
        if after is not None and self._places[after][1] == len(self._places[after][0].turns) - 1:
            sequence = self._places[after][0]
            sequence.context = context
        else:
            self._sequences.append(sequence := _GrowingSequence(context, context))
        start, number = len(context) - len(sequence.prompt), len(self)
        self._places.append((sequence, len(sequence.turns)))
        sequence.turns.append(Turn(start, start + len(completion.tokens), False, malformed_thinking, number))
        sequence.completions.append(completion)
        self.sampled += len(completion.tokens)

    def flag_invalid_call(self) -> None:
        sequence, index = self._places[-1]
        sequence.turns[index] = replace(sequence.turns[index], invalid_tool_call=True)

    def sequences(self, has_mask: bool) -> list[TokenSequence]:
        """Return the finished sequences. An episode of one turn needs no mask."""
        return [self._finished(sequence, has_mask) for sequence in self._sequences]

    def _finished(self, sequence: _GrowingSequence, has_mask: bool) -> TokenSequence:
        response = np.concatenate([sequence.context[len(sequence.prompt) :], sequence.completions[-1].tokens])
        mask = np.zeros(len(response), bool)
        for turn in sequence.turns:
            mask[turn.start : turn.end] = True
        logprobs = np.concatenate([completion.logprobs for completion in sequence.completions], dtype=np.float32)
        turns = sequence.turns if len(self._sequences) > 1 else [replace(turn, order=None) for turn in sequence.turns]
        return TokenSequence(sequence.prompt, response, mask if has_mask else None, {SAMPLER_LOGPROBS: logprobs}, turns)
