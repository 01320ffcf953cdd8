"""The examples of SFT, reward models and DPO: read at start-up, and tokenized with their loss masks when drawn."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlhf.chat.prefixes import render_prefixes
from rlhf.chat.rendering import TemplateFailure, Tools
from rlhf.chat.template import ChatFormat
from rlhf.config.algorithm import OfflineAlgorithmConfig
from rlhf.config.data import SourceConfig
from rlhf.config.recipe import OfflineRecipe
from rlhf.data.chat_tokens import ChatTokenizer, Overlong, Tokenize
from rlhf.data.document_layout import Document, DocumentLayout
from rlhf.data.legacy_fingerprint import LegacyLayout
from rlhf.data.messages import is_masked, is_trained
from rlhf.data.rows import Rows
from rlhf.data.sources import EVAL_SPLITS, OpenSource, best_rollouts, is_rollout, open_source
from rlhf.data.table import LENGTH_TRIAL_ROWS, TEMPLATE_TRIAL_ROWS, RowTable, errors_from, require_few_template_failures
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import digest
from rlhf.types import Example, Mask, Message, TokenIds, TokenSequence

OVERLONG, FAILED = "num_overlong_rows", "num_template_errors"  # why a row is dropped, by the name of its metric


class ExampleTable(RowTable):
    """One source of SFT or preference data. Opening it checks every row, and tokenizes a random sample."""

    def __init__(self, source: SourceConfig, splits: Sequence[str], recipe: OfflineRecipe, encoder: "Encoder") -> None:
        self._splits, self._recipe, self.encoder = splits, recipe, encoder
        self.is_log = False  # whether any of its files is a run's rollouts.jsonl
        layout = self._make_layout(DocumentLayout, source)
        super().__init__(source, self._open(source, layout), layout, encoder.chat.given_template)
        self._dropped: dict[int, str] = {}  # by row index, so that no later epoch tokenizes the row again
        layout.unused.report(source.path, encoder.chat, self.origin, is_rl=False)
        self._require_usable_rows()

    @functools.cached_property
    def tokens_key(self) -> str:
        """The name of its rows' tokens within a run. Two sources of one file differ in it if their chat settings do."""
        own = self.source.model_dump(mode="json", include={"system_prompt", "chat_template_kwargs"}, exclude_none=True)
        return f"{self.fingerprint}-{digest([json.dumps(own, sort_keys=True)])}" if own else self.fingerprint

    def draw(self, index: int) -> Example | str:
        """Return a row as a tokenized example, or the reason that it is dropped: OVERLONG or FAILED.

        Such a row raises no error, since mending it would change the fingerprint and prevent a resume.
        """
        if index not in self._dropped:
            try:
                return self._example(index)
            except Overlong:
                self._dropped[index] = OVERLONG
            except TemplateFailure as failure:
                self._dropped[index] = FAILED
                self.warn_skipped(failure)
        return self._dropped[index]

    def legacy_fingerprint(self) -> str | None:
        """Read the source again, and return the fingerprint that a checkpoint of formats 1 to 3 has for it.

        Returns None if the old releases would have refused the source.
        """
        layout = self._make_layout(LegacyLayout, self.source)
        try:
            table = RowTable(self.source, self._open(self.source, layout), layout, self.encoder.chat.given_template)
        except InputError:
            return None
        return table.fingerprint

    def _make_layout(self, kind: type[DocumentLayout], source: SourceConfig) -> DocumentLayout:
        has_chat_template = self.encoder.chat.has_template
        return kind(source, self._recipe.data, self._recipe.algorithm, has_chat_template, self._splits == EVAL_SPLITS)

    def _open(self, source: SourceConfig, layout: DocumentLayout) -> OpenSource:
        """Open the source, and reduce each file that is a run's rollout log to its best responses."""
        recipe, opened = self._recipe, open_source(source, self._splits, layout.header_columns)

        def parts() -> Iterator[tuple[str, Rows]]:
            for label, rest in opened.parts:
                first = list(itertools.islice(rest, 1))
                rows: Rows = itertools.chain(first, rest)
                if first and is_rollout(first[0][1]):
                    self.is_log = True
                    rows = best_rollouts(rows, label, recipe.algorithm.spec.reads_pairs, recipe.data.min_reward)
                yield label, rows

        return opened._replace(parts=parts())

    def _example(self, index: int) -> Example:
        document, origin = self.row(index), self.origin(index)
        with errors_from(origin):
            completions = self.encoder.encode(document)
        return Example(origin, (self.tokens_key, index), completions, document.get("margin", 0.0))

    def _require_usable_rows(self) -> None:
        """Tokenize a random sample of rows, and raise InputError if over a tenth fail or none fits the token limit."""
        has_usable, failures, tried = False, dict[int, str](), 0
        for index in self.random_rows(LENGTH_TRIAL_ROWS):
            if tried >= TEMPLATE_TRIAL_ROWS and (has_usable or failures):
                break
            tried += 1
            try:
                self._example(index)
                has_usable = True
            except Overlong:
                self._dropped[index] = OVERLONG
            except TemplateFailure as failure:
                failures[index] = str(failure)
        require_few_template_failures(failures, tried)
        if not has_usable:
            which = "every row" if tried == len(self) else f"each of {tried} random rows"
            raise InputError(
                f"{self.source.path}: {which} is over the limit of {self.encoder.limit} tokens, and rows are never "
                "cut. Raise data.max_tokens, if the model's context allows."
            )
        unembedded, _ = self.encoder.chat.tokens_without_embedding()
        for index in self.rows_containing(unembedded):
            self.draw(index)  # raises now what it would raise in mid-run


@dataclass
class _MaskedTokens:
    tokens: TokenIds
    trained: Mask  # for each token, whether it is in the loss

    @classmethod
    def ending_with(cls, tokens: TokenIds, trained_count: int) -> Self:
        """Return the tokens with only the last `trained_count` of them in the loss."""
        trained = np.zeros(len(tokens), bool)
        trained[len(tokens) - trained_count :] = True
        return cls(tokens, trained)


class Encoder:
    """Tokenizes documents into the sequences that are trained, each with its loss mask and at most `limit` tokens."""

    def __init__(self, chat: ChatFormat, algorithm: OfflineAlgorithmConfig, limit: int) -> None:
        self.chat, self.limit, self._algorithm = chat, limit, algorithm
        self._tokenizer = chat.tokenizer
        self.has_met_a_chat = False
        self._cached_for_kwargs = functools.lru_cache(64)(self._for_kwargs)

    def encode(self, document: Document) -> list[list[TokenSequence]]:
        """Return the token sequences of each of a document's completions. Raises Overlong or TemplateFailure.

        A completion has several sequences if the chat template rewrites earlier turns when it adds a later one.
        """
        prompt, completions = document["prompt"], document["completions"]
        if isinstance(prompt, str):
            encoded = [[self._encode_plain(prompt, completion)] for completion in completions]
        else:
            self.has_met_a_chat = True
            template_kwargs = document.get("chat_template_kwargs")
            encoder = self._cached_for_kwargs(json.dumps(template_kwargs)) if template_kwargs else self
            encoded = encoder._encode_chats(prompt, completions, document.get("tools"))
        to_sequence = self._scored_sequence if self._algorithm.spec.scores else self._predicted_sequence
        return [list(map(to_sequence, sequences)) for sequences in encoded]

    def _for_kwargs(self, template_kwargs: str) -> "Encoder":
        """Make an encoder for a row's template arguments, given as JSON. They may change how a turn starts and ends."""
        chat = self.chat.for_row(None, json.loads(template_kwargs))
        return Encoder(chat, self._algorithm, self.limit)

    def _encode_plain(self, prompt: str, completion: str) -> _MaskedTokens:
        if not (end := self._tokenizer.eos_token):
            raise TemplateFailure("plain text is given an end token, and the tokenizer has none")
        completion = completion.removesuffix(end) + end
        if self._algorithm.spec.scores or self._algorithm.train_on == "all":
            prompt, completion = "", prompt + completion
        context, target = self._tokenize_apart(prompt, completion, self._tokenize)
        tokens = self.chat.with_bos(context.tolist() + target.tolist())
        return _MaskedTokens.ending_with(np.array(tokens, np.int32), len(target))

    def _encode_chats(
        self, prompt: list[Message], completions: list[list[Message]], tools: Tools
    ) -> list[list[_MaskedTokens]]:
        tokenize = ChatTokenizer(self._tokenize, self.chat.separators, self.limit)
        encoded = []
        for completion in completions:
            messages = self.chat.messages(prompt + completion)
            self.chat.require_tools_shown(messages, tools)
            if self._algorithm.spec.scores or self._algorithm.train_on == "all":
                encoded.append([self._encode_whole_chat(messages, tools, tokenize)])
            else:
                encoded.append(self._encode_turns(messages, len(messages) - len(completion), tools, tokenize))
        return encoded

    def _encode_whole_chat(self, messages: list[Message], tools: Tools, tokenize: Tokenize) -> _MaskedTokens:
        """Tokenize a chat as one sequence, for a reward model or for `train_on: all`."""
        scores = self._algorithm.spec.scores
        messages = list(map(self.chat.with_own_reasoning, messages))
        text = self.chat.turns.whole(messages, tools)
        if not scores and messages[-1]["role"] == "assistant" and not self.chat.turns.writes_its_end:
            text += self.chat.turns.end
        tokens = tokenize(text)
        masked = _MaskedTokens.ending_with(tokens, len(tokens))
        if not scores:
            self._mask_messages(masked, messages, tools, tokenize)
        return masked

    def _encode_turns(
        self, messages: list[Message], start: int, tools: Tools, tokenize: Tokenize
    ) -> list[_MaskedTokens]:
        """Tokenize the trained assistant turns from index `start` on, each after the context that it has when served.

        A turn whose context continues the previous sequence joins it. Any other starts a new sequence.
        """

        def render(history: list[Message], index: int) -> tuple[str, str]:
            return self.chat.turns.turn([*history, self.chat.with_own_reasoning(messages[index])], tools)

        trained = [index for index in range(max(start, 1), len(messages)) if is_trained(messages[index])]
        if self._algorithm.train_on == "last":
            trained = trained[-1:]
        sequences: list[_MaskedTokens] = []
        for prompt, completion in render_prefixes(messages, trained, render, bool(self.chat.given_template)):
            context, target = self._tokenize_apart(prompt, completion, tokenize)
            masked = _MaskedTokens.ending_with(np.concatenate([context, target]), len(target))
            if sequences and _starts_with(context, sequences[-1].tokens):
                earlier = sequences.pop().trained
                masked.trained[: len(earlier)] = earlier
            sequences.append(masked)
        return sequences

    def _mask_messages(self, masked: _MaskedTokens, messages: list[Message], tools: Tools, tokenize: Tokenize) -> None:
        """Take the tokens of each masked message out of the loss of a whole chat, in place."""

        def render(history: list[Message], _: int) -> tuple[str, str]:
            return self.chat.render_chat(history, False, tools), ""

        hidden = [index for index, message in enumerate(messages) if is_masked(message)]
        tokens_before = {0: 0, len(messages): len(masked.tokens)}  # by the index of a message
        ends = sorted({end for index in hidden for end in (index, index + 1)} - tokens_before.keys())
        prefixes = render_prefixes(messages, ends, render, bool(self.chat.given_template))
        for end, (text, _) in zip(ends, prefixes, strict=True):
            tokens = tokenize(text)
            if not _starts_with(masked.tokens, tokens):
                raise TemplateFailure(
                    "the chat template rewrites earlier turns, so a masked message cannot be found in the whole chat. "
                    "Set algorithm.train_on=assistant."
                )
            tokens_before[end] = len(tokens)
        for index in hidden:
            masked.trained[tokens_before[index] : tokens_before[index + 1]] = False

    def _tokenize_apart(self, context: str, target: str, tokenize: Tokenize) -> tuple[TokenIds, TokenIds]:
        """Return the tokens of a context and of the text that follows it, with no token merged across the boundary.

        The context thus has the tokens that it has when the model is served.
        """
        before, whole = tokenize(context), tokenize(context + target)
        if _starts_with(whole, before):
            return before, whole[len(before) :]
        # Tokenize the target after an anchor, since SentencePiece would put a space at the start of a text.
        for anchor in ("\n", "."):
            start, joined = self._tokenize(anchor), np.array(self.chat.ids_until(anchor + target, self.limit), np.int32)
            if _starts_with(joined, start):
                return before, joined[len(start) :]
        return before, self._tokenize(target)

    def _tokenize(self, text: str) -> TokenIds:
        tokens = np.array(self.chat.ids_until(text, self.limit), np.int32)
        if len(tokens) > self.limit + 1:  # the spare token is the separator that `ChatTokenizer` puts in front
            raise Overlong
        return tokens

    def _predicted_sequence(self, masked: _MaskedTokens) -> TokenSequence:
        """Return the sequence for SFT or DPO, whose response starts at the first trained token."""
        if not masked.trained[1:].any():  # nothing predicts a sequence's first token
            raise TemplateFailure("there is nothing to train")
        tokens, start = self._checked(masked.tokens), 1 + int(masked.trained[1:].argmax())
        mask = masked.trained[start:]
        return TokenSequence(tokens[:start], tokens[start:], None if mask.all() else mask)

    def _scored_sequence(self, masked: _MaskedTokens) -> TokenSequence:
        """Return the sequence for a reward model: the tokens without trailing padding, and a dummy one-token response.

        The model's one output is thus at the last token that is not padding. Transformers' classifiers read that token,
        even if the end token is also the pad token.
        """
        tokens = self._checked(masked.tokens)
        last = np.flatnonzero(tokens != self._tokenizer.pad_token_id).max(initial=0)
        return TokenSequence(tokens[: last + 1], np.zeros(1, np.int32))

    def _checked(self, tokens: TokenIds) -> TokenIds:
        """Return `tokens`. Raise Overlong if they are too many, and InputError if one has no embedding."""
        if len(tokens) > self.limit:
            raise Overlong
        self.chat.require_embedded([int(tokens.max(initial=0))])
        return tokens


def _starts_with(tokens: TokenIds, prefix: TokenIds) -> bool:
    return np.array_equal(tokens[: len(prefix)], prefix)
