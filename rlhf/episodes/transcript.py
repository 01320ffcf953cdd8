"""An episode's tokens as they grow: one or more sequences, each a prompt and then turns with replies between."""

from dataclasses import dataclass, field, replace

import numpy as np

from rlhf.samplers.interface import Completion
from rlhf.types import Part, TokenIds, Turn


@dataclass(eq=False)
class _Sequence:
    prompt: TokenIds
    context: TokenIds  # of its last turn
    turns: list[Turn] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)


class Transcript:
    """A turn is known by its number, in the order of sampling."""

    def __init__(self) -> None:
        self.sampled = 0  # tokens
        self._sequences: list[_Sequence] = []
        self._places: list[tuple[_Sequence, int]] = []

    def __len__(self) -> int:
        return len(self._places)

    def tokens_through(self, number: int) -> TokenIds:
        """That turn's context and its own tokens."""
        sequence, index = self._places[number]
        start = len(sequence.prompt) + sequence.turns[index].start
        return np.concatenate([sequence.context[:start], sequence.completions[index].tokens])

    def add(self, context: TokenIds, completion: Completion, after: int | None, malformed_thinking: bool) -> None:
        """`context` begins with the tokens through turn `after`. If that is its sequence's last, the new turn joins."""
        if after is not None and self._places[after][1] == len(self._places[after][0].turns) - 1:
            sequence = self._places[after][0]
            sequence.context = context
        else:
            self._sequences.append(sequence := _Sequence(context, context))
        start, number = len(context) - len(sequence.prompt), len(self)
        self._places.append((sequence, len(sequence.turns)))
        sequence.turns.append(Turn(start, start + len(completion.tokens), False, malformed_thinking, number))
        sequence.completions.append(completion)
        self.sampled += len(completion.tokens)

    def flag_invalid_call(self) -> None:
        sequence, index = self._places[-1]
        sequence.turns[index] = replace(sequence.turns[index], invalid_tool_call=True)

    def parts(self) -> list[Part]:
        return [self._part(sequence) for sequence in self._sequences]

    def _part(self, sequence: _Sequence) -> Part:
        tokens = np.concatenate([sequence.context[len(sequence.prompt) :], sequence.completions[-1].tokens])
        logprobs, mask = np.zeros(len(tokens), np.float32), np.zeros(len(tokens), bool)
        for turn, completion in zip(sequence.turns, sequence.completions, strict=True):
            logprobs[turn.start : turn.end], mask[turn.start : turn.end] = completion.logprobs, True
        turns = sequence.turns if len(self._sequences) > 1 else [replace(turn, order=None) for turn in sequence.turns]
        return Part(sequence.prompt, tokens, mask, logprobs, turns)
