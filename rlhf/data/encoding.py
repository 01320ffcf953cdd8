"""From a document to the token sequences that are trained."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlhf.chat.rendering import TemplateFailure, Tools
from rlhf.chat.template import ChatFormat
from rlhf.config.offline import OfflineAlgorithmConfig
from rlhf.data.documents import Document
from rlhf.data.masks import is_masked, is_trained
from rlhf.types import Message, TokenSequence

Tokenize = Callable[[str], list[int]]


class Overlong(Exception):
    """A row has more tokens than the limit."""


@dataclass
class _Marked:
    tokens: list[int]
    trained: list[bool]


class Encoder:
    def __init__(self, chat: ChatFormat, algorithm: OfflineAlgorithmConfig, limit: int) -> None:
        self.chat, self.limit, self._algorithm = chat, limit, algorithm
        self._tokenizer = chat.tokenizer
        self.has_met_a_chat = False
        self._with_kwargs = functools.lru_cache(64)(self._another)

    def encode(self, document: Document) -> list[list[TokenSequence]]:
        """Each completion's sequences. It has several if the template rewrites the turns before a later one."""
        prompt, completions = document["prompt"], document["completions"]
        if isinstance(prompt, str):
            sides = [[self._plain(prompt, completion)] for completion in completions]
        else:
            self.has_met_a_chat = True
            template_kwargs = document.get("chat_template_kwargs")
            encoder = self._with_kwargs(json.dumps(template_kwargs)) if template_kwargs else self
            sides = encoder._chats(prompt, completions, document.get("tools"))
        finish = self._scored if self._algorithm.spec.scores else self._predicted
        return [list(map(finish, side)) for side in sides]

    def _another(self, template_kwargs: str) -> "Encoder":
        """Make an encoder for a row's template arguments, given as JSON. They may change how a turn starts and ends."""
        chat = self.chat.for_row(None, json.loads(template_kwargs))
        return Encoder(chat, self._algorithm, self.limit)

    def _chats(self, prompt: list[Message], completions: list[list[Message]], tools: Tools) -> list[list[_Marked]]:
        tokenize, sides = functools.partial(self._by_turns, functools.cache(self._ids)), []
        for said in completions:
            messages = self.chat.messages(prompt + said)
            self.chat.require_tools_shown(messages, tools)
            sides.append(self._chat(messages, len(messages) - len(said), tools, tokenize))
        return sides

    def _plain(self, prompt: str, completion: str) -> _Marked:
        if not (end := self._tokenizer.eos_token):
            raise TemplateFailure("plain text is given an end token, and the tokenizer has none")
        completion = completion.removesuffix(end) + end
        if self._algorithm.spec.scores or self._algorithm.train_on == "all":
            prompt, completion = "", prompt + completion
        context, said = self._split(prompt, completion, self._ids)
        tokens = self.chat.with_bos(context + said)
        return _Marked(tokens, [False] * (len(tokens) - len(said)) + [True] * len(said))

    def _chat(self, messages: list[Message], start: int, tools: Tools, tokenize: Tokenize) -> list[_Marked]:
        train_on, scores = self._algorithm.train_on, self._algorithm.spec.scores
        if scores or train_on == "all":
            messages = list(map(self.chat.with_own_reasoning, messages))
            whole = self.chat.turns.whole(messages, tools)
            lacks_an_end = not scores and messages[-1]["role"] == "assistant" and not self.chat.turns.writes_its_end
            tokens = tokenize(whole + self.chat.turns.end * lacks_an_end)
            marked = _Marked(tokens, [True] * len(tokens))
            if not scores:
                self._mask_messages(marked, messages, tools, tokenize)
            return [marked]
        trained = [index for index in range(max(start, 1), len(messages)) if is_trained(messages[index])]
        sequences: list[_Marked] = []
        for index in trained[-1:] if train_on == "last" else trained:
            answer = self.chat.with_own_reasoning(messages[index])
            context, said = self._split(*self.chat.turns.turn([*messages[:index], answer], tools), tokenize)
            goes_on = sequences and context[: len(sequences[-1].tokens)] == sequences[-1].tokens
            earlier = sequences.pop().trained if goes_on else []
            sequences.append(
                _Marked(context + said, earlier + [False] * (len(context) - len(earlier)) + [True] * len(said))
            )
        return sequences

    def _mask_messages(self, marked: _Marked, messages: list[Message], tools: Tools, tokenize: Tokenize) -> None:
        """Under `train_on: all`, take out of the loss the tokens of each message that says so."""

        def tokens_before(index: int) -> int:
            if index in (0, len(messages)):
                return len(marked.tokens) if index else 0
            tokens = tokenize(self.chat.render_chat(messages[:index], False, tools))
            if marked.tokens[: len(tokens)] != tokens:
                raise TemplateFailure(
                    "the chat template rewrites earlier turns, so a masked message cannot be found in the whole chat. "
                    "Set algorithm.train_on=assistant."
                )
            return len(tokens)

        for index, message in enumerate(messages):
            if is_masked(message):
                start, end = tokens_before(index), tokens_before(index + 1)
                marked.trained[start:end] = [False] * (end - start)

    def _split(self, context: str, said: str, tokenize: Tokenize) -> tuple[list[int], list[int]]:
        """The context has the tokens that it has when it is served, even if its last would merge with the next."""
        before, whole = tokenize(context), tokenize(context + said)
        if whole[: len(before)] == before:
            return before, whole[len(before) :]
        # At the start of a text, SentencePiece would put a space first.
        for anchor in ("\n", "."):
            start, joined = self._ids(anchor), self.chat.ids_until(anchor + said, self.limit)
            if joined[: len(start)] == start:
                return before, joined[len(start) :]
        return before, self._ids(said)

    def _by_turns(self, ids: Tokenize, text: str) -> list[int]:
        """A tokenizer splits at special tokens first. So a chat costs its length once, and not once for each turn."""
        end, tokens = self.chat.turns.end, list[int]()
        pieces = text.split(end)
        for number, piece in enumerate(pieces):
            is_first, is_last = number == 0, number == len(pieces) - 1
            tokens += ids(end * (not is_first) + piece + end * (not is_last))[not is_first :]
            self._require_room(tokens)
        return tokens

    def _ids(self, text: str) -> list[int]:
        return self._require_room(self.chat.ids_until(text, self.limit), spare=1)

    def _require_room(self, tokens: list[int], spare: int = 0) -> list[int]:
        if len(tokens) > self.limit + spare:
            raise Overlong
        return tokens

    def _predicted(self, marked: _Marked) -> TokenSequence:
        if not any(marked.trained[1:]):  # nothing predicts a sequence's first token
            raise TemplateFailure("there is nothing to train")
        tokens, start = self._array(marked.tokens), marked.trained.index(True, 1)
        mask = np.array(marked.trained[start:])
        return TokenSequence(tokens[:start], tokens[start:], None if mask.all() else mask)

    def _scored(self, marked: _Marked) -> TokenSequence:
        """Transformers' classifier reads the last token that is not padding, even if the end token is the pad token."""
        tokens = self._array(marked.tokens)
        read = np.flatnonzero(tokens != self._tokenizer.pad_token_id).max(initial=0)
        return TokenSequence(tokens[: read + 1], np.zeros(1, np.int32))

    def _array(self, tokens: list[int]) -> np.ndarray:
        return np.array(self.chat.require_embedded(self._require_room(tokens)), np.int32)
