"""The dialogue of one episode: it asks a sampler for each turn, and collects the turns into a `Sample`.

An episode of one turn is `first_query`, `sample_turn` and `finish`. The rest serves later turns, whose contexts keep
the tokens that were sampled before, and do not tokenize their text again.
"""

import functools
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from rlhf.chat.codec import ChatCodec
from rlhf.chat.detokenizer import TAIL, StopStrings
from rlhf.chat.reasoning import END_THINKING, REASONING, THINKING, has_malformed_thinking, is_unfinished, opens_thinking
from rlhf.chat.rendering import Tools
from rlhf.data.messages import read_conversation
from rlhf.data.rows import BadRow, without_nulls
from rlhf.episodes.environment import AssistantTurn, Unsupported, blame, record_failure
from rlhf.samplers.interface import Completion, Request, Sampler, derived_seed
from rlhf.types import (
    SAMPLER_LOGPROBS,
    Activity,
    Message,
    Sample,
    Task,
    TokenIds,
    TokenSequence,
    Turn,
    TurnSpan,
    prefill_of,
)

_CALL_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings:
    """The settings that all episodes of a run share."""

    codec: ChatCodec
    seed: int
    context_length: int
    stop: tuple[str, ...]
    max_turns: int | None  # None without an environment or an agent

    def seed_for(self, *key: object) -> int:
        """Return a seed that depends only on the run's seed and `key`."""
        return derived_seed(self.seed, *key)


@dataclass(frozen=True, kw_only=True)
class Query:
    """A conversation that the policy is to answer, as messages and as tokens."""

    tokens: TokenIds
    tools: Tools
    messages: list[Message]
    text: str  # as the chat template renders it; empty in a single-turn run
    prefix_hashes: list[int]  # entry i is the hash of `messages[:i]`; empty in a single-turn run
    continues_turn: int | None = None  # the earlier turn whose context and sampled tokens begin `tokens`
    first_new_message: int = 0  # the index of the first message that no earlier turn has seen


@dataclass(frozen=True)
class _PastTurn:
    """What is kept of a turn in order to recognize a later query that extends its conversation."""

    message_count: int  # with its answer
    messages_hash: int
    text_length: int  # of its query's rendered text
    text_hash: int | None  # None if its tokens must not be reused
    answer: Message


@dataclass(frozen=True, kw_only=True)
class _TurnText:
    """The decoded text of a sampled turn, without its stop token."""

    with_specials: str
    plain: str  # without special tokens
    response: str  # `plain`, with any reasoning in <think> tags
    prefill: str  # the start of the answer, if the query ends with one
    starts_in_reasoning: bool  # the query has opened a reasoning block
    starts_in_native_reasoning: bool  # it has done so in the model's own format

    @property
    def ends_in_reasoning(self) -> bool:
        return is_unfinished(self.prefill + self.response, self.starts_in_reasoning)


class Dialogue:
    """One episode in progress. Whoever drives it builds a query, awaits `sample_turn`, and at last calls `finish`."""

    def __init__(self, task: Task, settings: EpisodeSettings, sampler: Sampler) -> None:
        self._task, self._settings, self._sampler = task, settings, sampler
        self._codec = settings.codec.for_prompt(task.prompt)
        self._is_multi_turn = settings.max_turns is not None
        self.sample = Sample(group=task.group, prompt=task.prompt, sequences=[], finish_reason="stop")
        self.transcript, self.activity = Transcript(), Activity()
        self.history: list[Message] = []  # the latest turn's messages and its answer
        self._history_hashes = [0]  # as `Query.prefix_hashes`
        self._past_turns: list[_PastTurn] = []
        self._responses: list[str] = []  # the text of each turn, after what parts it from the one before
        self._logged_messages: set[tuple[str, ...]] = set()
        self._requests = self._in_flight = 0
        self._idle_since = time.monotonic()
        self._was_denied_a_turn = False
        self._ends_in_reasoning = False
        self._overflow_at: int | None = None  # the latest query's length, if its turn filled the model's context

    def first_query(self, tools: Tools) -> Query:
        """Return the query for the sample's own prompt, which has already been tokenized."""
        prompt, chat = self.sample.prompt, self._codec.chat
        messages = list(map(_normalized, chat.messages(prompt.content)))
        text, hashes = (chat.text(prompt.content, tools), _prefix_hashes(messages)) if self._is_multi_turn else ("", [])
        return Query(tokens=prompt.token_ids, tools=tools, messages=messages, text=text, prefix_hashes=hashes)

    async def sample_turn(
        self, query: Query, max_tokens: int | None = None, stop: tuple[str, ...] = ()
    ) -> AssistantTurn | None:
        """Sample the policy's answer to `query`, record it and return it. Return None if not even one token fits.

        `max_tokens` and `stop` are an outside agent's own limits, which apply beside the recipe's.
        """
        task, settings = self._task, self._settings
        budget = self._tokens_left
        limit = min(budget, settings.context_length - len(query.tokens))
        stop_strings, stop_tokens = (*settings.stop, *stop), self._codec.stop_tokens(query.tools)
        self.sample.finish_reason = "length"  # until the turn has ended otherwise
        if limit < 1:
            self._overflow_at = len(query.tokens) if budget > 0 else None
            return None
        request = Request(
            group=task.group,
            tokens=query.tokens,
            max_tokens=min(limit, max_tokens or limit),
            temperature=task.temperature,
            seed=settings.seed_for(task.group, self._requests) + task.member,
            stop_tokens=stop_tokens,
            stop_strings=StopStrings(stop_strings, self._codec.detokenizer) if stop_strings else None,
            top_p=task.top_p,
            top_k=task.top_k,
        )
        self._requests += 1
        with self._sampling():
            completion = await self._sampler.sample(request)

        allowed = min(budget, max_tokens or budget)
        filled_context = completion.finish_reason == "length" and len(completion.tokens) < allowed
        self._overflow_at = len(query.tokens) if filled_context else None
        if len(completion.tokens) > (left := self._tokens_left):  # an agent's parallel turns have used the budget
            tokens, logprobs = completion.tokens[:left], completion.logprobs[:left]
            completion = Completion(tokens=tokens, logprobs=logprobs, finish_reason="length")
        met_agents_limit = len(completion.tokens) == max_tokens and request.max_tokens < limit
        self.sample.finish_reason = "stop" if met_agents_limit else completion.finish_reason
        return self._record_turn(query, completion, stop_tokens, stop) if len(completion.tokens) else None

    def finish(self) -> Sample:
        """End the episode, and return its sample with the token sequences and the text of all its turns."""
        sample = self.sample
        self._count_idle_time()
        sample.activity = self.activity if self._is_multi_turn else None
        if self._was_denied_a_turn:
            sample.finish_reason = "length"
        if self._overflow_at and (sample.failure is None or not self.transcript):
            sample.failure = "response"
            sample.details["context"] = f"the context was full in a turn that began at {self._overflow_at} tokens"
            if not self.transcript:  # there is nothing to score
                sample.environment_reward = None
        sample.response = "".join(self._responses)
        sample.sequences = self.transcript.sequences(has_mask=self._is_multi_turn)
        if not sample.sequences:
            no_logprobs = {SAMPLER_LOGPROBS: np.zeros(0, np.float32)}
            sample.sequences = [TokenSequence(sample.prompt.token_ids, np.zeros(0, np.int32), None, no_logprobs)]
        return sample

    @property
    def _tokens_left(self) -> int:
        return self._task.max_tokens - self.transcript.sampled_tokens

    def _record_turn(
        self, query: Query, completion: Completion, stop_tokens: frozenset[int], stop: tuple[str, ...]
    ) -> AssistantTurn:
        """Add a completion to the sample's tokens, text and messages, and return it as an environment receives it."""
        tokens, is_first = completion.tokens, not self._responses
        text = self._decode(query, tokens[:-1] if tokens[-1] in stop_tokens else tokens)
        is_malformed = has_malformed_thinking(text.prefill + text.response, text.starts_in_reasoning)
        self.transcript.add(query.tokens, completion, query.continues_turn, is_malformed)
        self._add_response(text)
        truncated = completion.finish_reason == "length"
        turn = AssistantTurn(text=text.response, message={}, truncated=truncated, tokens=len(tokens))
        if not truncated:
            self.activity.whole_turns += 1
        if not self._is_multi_turn and not query.tools:
            return turn

        message, error = self._parse(text, query.tools, stop)
        for call in message.get("tool_calls", ()):
            self.activity.tool_calls += 1
            call["id"] = f"call{self.activity.tool_calls:05d}"  # Mistral's templates want 9 characters
        if error and not truncated:
            self.transcript.flag_invalid_call()
            self.activity.tool_calls += 1
            self.activity.tool_errors += 1
        self._log_messages(query, message, is_first)
        if self._is_multi_turn:
            self._remember_turn(query, message, was_cut=_cut_at(text.with_specials, stop) != text.with_specials)
        shown = self._codec.translate(text.with_specials, text.starts_in_native_reasoning)
        return replace(turn, text="" if self._ends_in_reasoning else shown, message=message, call_error=error)

    def _decode(self, query: Query, tokens: TokenIds) -> _TurnText:
        """Decode the `tokens` that were sampled after `query`."""
        codec, detokenize = self._codec, self._codec.detokenizer
        prefill, tail = prefill_of(query.messages), query.tokens[-TAIL:].tolist()
        prompt_end = detokenize.decode_tail(tuple(tail))
        continues_text = prefill or not codec.chat.tokenizer.chat_template
        follows_think_tag = THINKING in prefill or prompt_end.rstrip().endswith((THINKING, END_THINKING))
        with_specials, plain = detokenize(tokens, tail if continues_text else (), follows_think_tag)
        is_native = codec.reasoning.is_left_open(prompt_end, prefill)
        return _TurnText(
            with_specials=with_specials,
            plain=plain,
            response=codec.translate(plain, is_native),
            prefill=prefill,
            starts_in_reasoning=is_native or (not prefill and opens_thinking(prompt_end)),
            starts_in_native_reasoning=is_native,
        )

    def _add_response(self, text: _TurnText) -> None:
        """Append a turn to the text that rewards see. The scorer adds the first turn's prefill and opening tag."""
        spans, lead, start = self.sample.turn_spans, "", 0
        if spans:
            # Unclosed, the previous turn's reasoning would take in this turn.
            closing_tag = END_THINKING if self._ends_in_reasoning else ""
            opening_tag = THINKING if text.starts_in_reasoning else ""
            lead = f"{closing_tag}\n{opening_tag}{text.prefill}"
            start = spans[-1].end + len(lead)
        else:
            self.sample.thinking_is_open = text.starts_in_reasoning
        self._responses.append(lead + text.response)
        native_text = None if text.response == text.plain else text.plain
        spans.append(TurnSpan(start, start + len(text.response), 0.0, native_text, text.starts_in_native_reasoning))
        self._ends_in_reasoning = text.ends_in_reasoning

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """Count a request as being with the sampler inside the block, so that its time is not in `activity.waited`."""
        self._count_idle_time()
        self._in_flight += 1
        try:
            yield
        finally:
            self._count_idle_time()
            self._in_flight -= 1

    def _count_idle_time(self) -> None:
        """Add the time since the previous call to `activity.waited`, unless a request was with the sampler."""
        now = time.monotonic()
        if not self._in_flight:
            self.activity.waited += now - self._idle_since
        self._idle_since = now

    # The rest of the class is for episodes with tools, an environment or an agent.

    def allow_turn(self) -> bool:
        """Return whether the recipe's turn and token limits allow another turn. If not, the sample is truncated."""
        if self._requests == self._settings.max_turns or self._tokens_left <= 0:
            self._was_denied_a_turn = True
        return not self._was_denied_a_turn

    def query(self, messages: list[Message], tools: Tools) -> Query:
        """Render and tokenize a conversation, reusing the tokens of the longest earlier turn that it extends.

        One that is far longer than the context is tokenized only far enough to show that. Raises TemplateFailure.
        """
        codec, text, limit = self._codec, self._codec.render(messages, tools), self._settings.context_length
        hashed = len(self.history) if messages[: len(self.history)] == self.history else 0
        hashes = _prefix_hashes(messages[hashed:], self._history_hashes[: hashed + 1])
        parent, new_text, first_new = self._longest_past_turn(hashes[:-1]), None, 0
        if parent is not None:
            past = self._past_turns[parent]
            first_new = past.message_count
            if not codec.chat.tokenizer.chat_template:
                new_text = codec.render(messages[first_new:], tools)
            elif hash(text[: past.text_length]) == past.text_hash:  # some templates rewrite earlier turns
                new_text = codec.text_after(messages, first_new - 1, tools, text[past.text_length :], past.answer)
        query = functools.partial(
            Query, tools=tools, messages=messages, text=text, prefix_hashes=hashes, first_new_message=first_new
        )
        tokens = codec.chat.require_embedded(codec.ids_until(text if new_text is None else new_text, limit))
        if parent is None or new_text is None:
            return query(tokens=np.array(tokens, np.int32))
        kept = self.transcript.tokens_through(parent)
        tokens = codec.without_closer(tokens, int(kept[-1]), tools)
        return query(tokens=np.concatenate([kept, np.array(tokens, np.int32)]), continues_turn=parent)

    def add_reward(self, reward: float | None) -> None:
        """Add an environment's or agent's reward for the latest turn. None, NaN or infinity unscores the sample."""
        if reward is None or self.sample.environment_reward is None or not math.isfinite(reward):
            self.sample.environment_reward = None
        else:
            self.sample.environment_reward += float(reward)
            if self.sample.turn_spans:
                self.sample.turn_spans[-1].reward += float(reward)
            self.activity.penalties += min(0.0, float(reward))
            self.activity.ended_on_penalty = bool(reward < 0)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Catch an environment's or agent's error, and leave the sample unscored with that cause.

        Do not sample inside it, since a sampler's error must end the run.
        """
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:
            failure = blame(error) if self.transcript else "outage"  # before its first turn, a model can cause nothing
            record_failure(self.sample, error, self.sample.failure or failure)

    def _parse(self, text: _TurnText, tools: Tools, stop: tuple[str, ...]) -> tuple[Message, str | None]:
        """Return a turn as an assistant message, and the reason that its tool call is malformed, or None."""
        with_specials, plain = _cut_at(text.with_specials, stop), _cut_at(text.plain, stop)
        message, error = self._codec.read(with_specials, plain, tools, text.starts_in_native_reasoning)
        # A call may hold a think tag in an argument, so it counts unless the whole turn lies within the reasoning.
        is_all_reasoning = is_unfinished(text.prefill, text.starts_in_reasoning) and END_THINKING not in text.response
        if self._ends_in_reasoning and (is_all_reasoning or "tool_calls" not in message):
            thought = _cut_at(text.response, stop).replace(THINKING, "").replace(END_THINKING, "").strip()
            return {"role": "assistant", "content": "", REASONING: thought}, None
        return message, error

    def _log_messages(self, query: Query, answer: Message, is_first: bool) -> None:
        """Add a query's new messages, except the assistant's, and then the sampled answer to `sample.messages`.

        If `is_first`, only the answer is added. A first query that is not the sample's prompt goes in `sample.opening`.
        """
        new = [message for message in query.messages[query.first_new_message :] if message["role"] != "assistant"]
        keys = list(map(_message_key, new))
        if not is_first:
            for message, key in zip(new, keys, strict=True):
                if query.first_new_message or key not in self._logged_messages:
                    self.sample.messages.append(message)
        elif query.tokens is not self.sample.prompt.token_ids:
            self.sample.opening = query.messages
        self.sample.messages.append(answer)
        self._logged_messages.update(keys)

    def _remember_turn(self, query: Query, answer: Message, was_cut: bool) -> None:
        """Make a query and its answer the `history`, and keep what a later query needs to reuse their tokens.

        `was_cut` says that an agent's stop string hid the answer's end from it, so that the tokens cannot be reused.
        """
        earlier = query.messages
        if earlier[-1]["role"] == "assistant":  # a prefill, which becomes part of the answer
            earlier = earlier[:-1]
        answer = self._codec.escape_specials(answer | {"content": prefill_of(query.messages) + answer["content"]})
        self.history = [*earlier, answer]
        self._history_hashes = _prefix_hashes([answer], query.prefix_hashes[: len(earlier) + 1])
        text_hash = None if was_cut else hash(query.text)
        past = _PastTurn(len(self.history), self._history_hashes[-1], len(query.text), text_hash, answer)
        self._past_turns.append(past)

    def _longest_past_turn(self, prefix_hashes: list[int]) -> int | None:
        """Return the number of the turn whose conversation is the longest of these prefixes; the latest if tied."""
        matches = [
            (past.message_count, number)
            for number, past in enumerate(self._past_turns)
            if past.message_count < len(prefix_hashes) and prefix_hashes[past.message_count] == past.messages_hash
        ]
        return max(matches)[1] if matches else None


@dataclass(eq=False)
class _GrowingSequence:
    """A token sequence that may still get more turns."""

    prompt: TokenIds
    context: TokenIds  # all the tokens before its last turn
    turns: list[Turn] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)


class Transcript:
    """Collects an episode's turns into token sequences. Turns are numbered in the order of sampling."""

    def __init__(self) -> None:
        self.sampled_tokens = 0
        self._sequences: list[_GrowingSequence] = []
        self._turns: list[tuple[_GrowingSequence, int]] = []  # each turn's sequence, and its index there

    def __len__(self) -> int:
        return len(self._turns)

    def add(self, context: TokenIds, completion: Completion, parent: int | None, malformed_thinking: bool) -> None:
        """Record a sampled turn. `context` is all the tokens before it, and `parent` is the turn that it continues.

        It extends the sequence of `parent` if that is the sequence's last turn, and otherwise starts a new sequence.
        """
        if parent is not None and self._is_last_of_its_sequence(parent):
            sequence, _ = self._turns[parent]
            sequence.context = context
        else:
            sequence = _GrowingSequence(context, context)
            self._sequences.append(sequence)
        start, length = len(context) - len(sequence.prompt), len(completion.tokens)
        sequence.turns.append(Turn(start, start + length, malformed_thinking=malformed_thinking, order=len(self)))
        sequence.completions.append(completion)
        self._turns.append((sequence, len(sequence.turns) - 1))
        self.sampled_tokens += length

    def sequences(self, has_mask: bool) -> list[TokenSequence]:
        """Return the finished sequences with their sampler logprobs, and with action masks if `has_mask`."""
        return [self._finished(sequence, has_mask) for sequence in self._sequences]

    def tokens_through(self, number: int) -> TokenIds:
        """Return the context of turn `number`, followed by that turn's own tokens."""
        sequence, index = self._turns[number]
        start = len(sequence.prompt) + sequence.turns[index].start
        return np.concatenate([sequence.context[:start], sequence.completions[index].tokens])

    def flag_invalid_call(self) -> None:
        """Mark the latest turn as having made an invalid tool call."""
        sequence, index = self._turns[-1]
        sequence.turns[index] = replace(sequence.turns[index], invalid_tool_call=True)

    def _is_last_of_its_sequence(self, number: int) -> bool:
        sequence, index = self._turns[number]
        return index == len(sequence.turns) - 1

    def _finished(self, sequence: _GrowingSequence, has_mask: bool) -> TokenSequence:
        response = np.concatenate([sequence.context[len(sequence.prompt) :], sequence.completions[-1].tokens])
        mask = np.zeros(len(response), bool)
        for turn in sequence.turns:
            mask[turn.start : turn.end] = True
        logprobs = np.concatenate([completion.logprobs for completion in sequence.completions], dtype=np.float32)
        turns = sequence.turns if len(self._sequences) > 1 else [replace(turn, order=None) for turn in sequence.turns]
        return TokenSequence(sequence.prompt, response, mask if has_mask else None, {SAMPLER_LOGPROBS: logprobs}, turns)


def _normalized(message: Message) -> Message:
    """Convert a prompt's message with example tool calls to the standard form. Return it as it is if that fails."""
    if message.get("tool_calls") or not isinstance(message.get("content"), str):
        with suppress(BadRow):
            return read_conversation([dict(message)], "the prompt")[0]
    return message


def _cut_at(text: str, stop: tuple[str, ...]) -> str:
    """Return `text` up to, and without, the first of the `stop` strings, as OpenAI's API does."""
    return min((text.partition(string)[0] for string in stop), key=len, default=text)


def _prefix_hashes(messages: list[Message], earlier: Sequence[int] = (0,)) -> list[int]:
    """Return `earlier`, the prefix hashes of what precedes `messages`, followed by a running hash after each one."""
    hashes = list(earlier)
    for message in messages:
        hashes.append(hash((hashes[-1], _message_key(message))))
    return hashes


def _message_key(message: Message) -> tuple[str, ...]:
    """Return a key for comparing messages, which ignores outer whitespace, call ids and null arguments.

    An agent's copy of a message may have lost those.
    """
    calls = (without_nulls(call.get("function", call)) for call in message.get("tool_calls") or ())
    return message["role"], str(message.get("content") or "").strip(), *map(_CALL_ENCODER.encode, calls)
