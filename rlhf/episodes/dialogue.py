"""One episode as requests and turns. A request that extends an earlier one keeps the tokens that were sampled."""

import functools
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from rlhf.chat.codec import ChatCodec
from rlhf.chat.detokenizer import TAIL, StopStrings
from rlhf.chat.reasoning import END_THINKING, REASONING, THINKING, has_malformed_thinking, is_unfinished, opens_thinking
from rlhf.chat.rendering import Tools
from rlhf.data.messages import read_conversation
from rlhf.data.rows import BadRow, without_nulls
from rlhf.episodes.environment import AssistantTurn
from rlhf.episodes.transcript import Transcript
from rlhf.samplers.interface import Completion, Request, Sampler, derived_seed
from rlhf.types import SAMPLER_LOGPROBS, Activity, Message, Sample, Task, TokenIds, TokenSequence, prefill_of


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What all episodes of a run have in common."""

    codec: ChatCodec
    seed: int
    context_length: int
    stop: tuple[str, ...]
    max_turns: int | None  # None: a single answer

    def seed_of(self, *key: object) -> int:
        return derived_seed(self.seed, *key)


@dataclass(frozen=True, kw_only=True)
class Query:
    """A request, as tokens."""

    tokens: TokenIds
    tools: Tools
    messages: list[Message]
    text: str = ""  # as a server would render it
    after: int | None = None  # the turn whose tokens it keeps
    digests: list[int]  # of each beginning of `messages`, from the empty one
    new: int = 0  # where the messages begin that no earlier turn has seen


@dataclass(frozen=True)
class _Exchange:
    """Just enough of a turn to know a request that extends it."""

    length: int  # of its messages, with its answer
    digest: int  # of those
    text: tuple[int, int | None]  # the length and hash of its rendered request
    answer: Message


class Dialogue:
    def __init__(self, task: Task, rules: Rules, sampler: Sampler) -> None:
        self._task, self._rules, self._sampler = task, rules, sampler
        self._codec = rules.codec.for_prompt(task.prompt)
        self.sample = Sample(group=task.group, prompt=task.prompt, sequences=[], finish_reason="stop")
        self.transcript, self.activity = Transcript(), Activity()
        self._exchanges: list[_Exchange] = []
        self.history: list[Message] = []  # the latest turn's request and answer
        self._digests = [0]  # of that
        self._texts: list[str] = []
        self._logged: set[tuple[str, ...]] = set()
        self._requests = self._in_flight = 0
        self._idle_since, self._at_limit = time.monotonic(), False
        self._ends_in_reasoning = False  # the latest turn
        self._full_context: int | None = None  # the length of the latest request, if the context ended its turn

    def can_go_on(self) -> bool:
        """Asked for one more turn. If the recipe's limits leave none, the sample is truncated."""
        self._at_limit |= self._requests == self._rules.max_turns or self.transcript.sampled >= self._task.max_tokens
        return not self._at_limit

    def opening(self, tools: Tools) -> Query:
        """The sample's own prompt, whose tokens a group shares."""
        prompt, chat = self.sample.prompt, self._codec.chat
        messages, has_more = list(map(_well_formed, chat.messages(prompt.content))), self._rules.max_turns is not None
        text, digests = (chat.text(prompt.content, tools), _digests(messages)) if has_more else ("", [])
        return Query(tokens=prompt.token_ids, tools=tools, messages=messages, text=text, digests=digests)

    def query(self, messages: list[Message], tools: Tools) -> Query:
        """Raises TemplateFailure. Of a request that is far over the context, it has only enough tokens to show that."""
        codec, text, limit = self._codec, self._codec.render(messages, tools), self._rules.context_length
        known = self.history if messages[: len(self.history)] == self.history else []
        digests = _digests(messages[len(known) :], self._digests[: len(known) + 1])
        after, rest, new = self._extended(digests[:-1]), None, 0
        query = functools.partial(Query, tools=tools, messages=messages, text=text, digests=digests)
        if after is not None:
            earlier = self._exchanges[after]
            new, (size, digest) = earlier.length, earlier.text
            if not codec.chat.tokenizer.chat_template:
                rest = codec.render(messages[new:], tools)
            elif hash(text[:size]) == digest:  # or the template rewrites the past
                rest = codec.text_after(messages, new - 1, tools, text[size:], earlier.answer)
        tokens = codec.chat.require_embedded(codec.chat.ids_until(text if rest is None else rest, limit))
        if after is None or rest is None:
            return query(tokens=np.array(tokens, np.int32), new=new)
        kept = self.transcript.tokens_through(after)
        tokens = codec.without_closer(tokens, int(kept[-1]), tools)
        return query(tokens=np.concatenate([kept, np.array(tokens, np.int32)]), after=after, new=new)

    async def speak(
        self, query: Query, max_tokens: int | None = None, stop: tuple[str, ...] = ()
    ) -> AssistantTurn | None:
        """None if there is no room for a token. `max_tokens` and `stop` are an agent's own."""
        task, rules = self._task, self._rules
        budget = task.max_tokens - self.transcript.sampled
        room = min(budget, rules.context_length - len(query.tokens))
        strings, stop_tokens = (*rules.stop, *stop), self._codec.stop_tokens(query.tools)
        self.sample.finish_reason = "length"
        if room < 1:
            self._full_context = len(query.tokens) if budget > 0 else None
            return None
        request = Request(
            group=task.group,
            tokens=query.tokens,
            max_tokens=min(room, max_tokens or room),
            temperature=task.temperature,
            seed=rules.seed_of(task.group, self._requests) + task.member,
            stop_tokens=stop_tokens,
            stop_strings=StopStrings(strings, self._codec.detokenizer) if strings else None,
            top_p=task.top_p,
            top_k=task.top_k,
        )
        self._requests += 1
        self._count_waiting(1)
        try:
            completion = await self._sampler.sample(request)
        finally:
            self._count_waiting(-1)
        is_short = completion.finish_reason == "length" and len(completion.tokens) < min(budget, max_tokens or budget)
        self._full_context = len(query.tokens) if is_short else None
        if len(completion.tokens) > (left := task.max_tokens - self.transcript.sampled):  # parallel turns took the rest
            tokens, logprobs = completion.tokens[:left], completion.logprobs[:left]
            completion = Completion(tokens=tokens, logprobs=logprobs, finish_reason="length")
        is_agents_cut = len(completion.tokens) == max_tokens and request.max_tokens < room
        self.sample.finish_reason = "stop" if is_agents_cut else completion.finish_reason
        return self._record(query, completion, stop_tokens, stop) if len(completion.tokens) else None

    def finish(self) -> Sample:
        sample, is_dialogue = self.sample, self._rules.max_turns is not None
        self._count_waiting(0)
        sample.activity = self.activity if is_dialogue else None
        if self._at_limit:
            sample.finish_reason = "length"
        if self._full_context and (sample.failure is None or not self.transcript):
            sample.failure = "response"
            sample.details["context"] = f"the context was full in a turn that began at {self._full_context} tokens"
            if not self.transcript:  # there is nothing to score
                sample.environment_reward = None
        sample.sequences, sample.response = self.transcript.sequences(has_mask=is_dialogue), "\n".join(self._texts)
        if not sample.sequences:
            no_logprobs = {SAMPLER_LOGPROBS: np.zeros(0, np.float32)}
            sample.sequences = [TokenSequence(sample.prompt.token_ids, np.zeros(0, np.int32), None, no_logprobs)]
        return sample

    def _record(
        self, query: Query, completion: Completion, stop_tokens: frozenset[int], stop: tuple[str, ...]
    ) -> AssistantTurn:
        codec, detokenize, tokens, is_first = self._codec, self._codec.detokenizer, completion.tokens, not self._texts
        prefill, tail = prefill_of(query.messages), query.tokens[-TAIL:].tolist()
        continues = prefill or not self._codec.chat.tokenizer.chat_template
        prompt_end = detokenize.decode(tail)
        follows_mark = THINKING in prefill or prompt_end.rstrip().endswith((THINKING, END_THINKING))
        written = tokens[:-1] if tokens[-1] in stop_tokens else tokens
        text, plain = detokenize(written, tail if continues else (), follows_mark)
        in_own_form = codec.reasoning.is_left_open(prompt_end, prefill)
        is_open = in_own_form or (not prefill and opens_thinking(prompt_end))
        said = codec.translate(plain, in_own_form)
        self.transcript.add(query.tokens, completion, query.after, has_malformed_thinking(prefill + said, is_open))
        self.sample.thinking_is_open |= is_open and is_first
        if self._ends_in_reasoning:  # or this turn would be read as more of that one's reasoning
            self._texts[-1] += END_THINKING
        self._texts.append(said if is_first else THINKING * is_open + prefill + said)
        self._ends_in_reasoning = is_unfinished(prefill + said, is_open)

        turn = AssistantTurn(text=said, message={}, truncated=completion.finish_reason == "length", tokens=len(tokens))
        self.activity.whole_turns += not turn.truncated
        if self._rules.max_turns is None and not query.tools:
            return turn
        message, error = codec.read(_before(text, stop), _before(plain, stop), query.tools, in_own_form)
        # A call may hold a tag in an argument, so it counts unless the whole turn lies within the reasoning.
        is_all_reasoning = is_unfinished(prefill, is_open) and END_THINKING not in said
        if self._ends_in_reasoning and (is_all_reasoning or "tool_calls" not in message):
            thought = _before(said, stop).replace(THINKING, "").replace(END_THINKING, "").strip()
            message, error = {"role": "assistant", "content": "", REASONING: thought}, None
        turn = replace(turn, text="" if self._ends_in_reasoning else codec.translate(text, in_own_form))
        for call in message.get("tool_calls", ()):
            self.activity.tool_calls += 1
            call["id"] = f"call{self.activity.tool_calls:05d}"  # Mistral's templates want 9 characters
        if error and not turn.truncated:
            self.transcript.flag_invalid_call()
            self.activity.tool_calls += 1
            self.activity.tool_errors += 1
        self._log(query, message, is_first)
        if self._rules.max_turns is not None:
            self._remember(query, message, is_whole=_before(text, stop) == text)
        return replace(turn, message=message, call_error=error)

    def _log(self, query: Query, answer: Message, is_first: bool) -> None:
        """Each message once, so that every assistant's message in the log is a turn that is trained."""
        new = [message for message in query.messages[query.new :] if message["role"] != "assistant"]
        keys = list(map(_key, new))
        if not is_first:
            self.sample.messages += [
                m for m, key in zip(new, keys, strict=True) if query.new or key not in self._logged
            ]
        elif query.tokens is not self.sample.prompt.token_ids:
            self.sample.opening = query.messages
        self.sample.messages.append(answer)
        self._logged.update(keys)

    def _remember(self, query: Query, answer: Message, is_whole: bool) -> None:
        """No request extends an answer whose end the agent never saw."""
        kept = len(query.messages) - (query.messages[-1]["role"] == "assistant")  # an answer replaces its own start
        answer = self._codec.escape_specials(answer | {"content": prefill_of(query.messages) + answer["content"]})
        self.history, self._digests = [*query.messages[:kept], answer], _digests([answer], query.digests[: kept + 1])
        text = (len(query.text), hash(query.text) if is_whole else None)
        self._exchanges.append(_Exchange(kept + 1, self._digests[-1], text, answer))

    def _extended(self, digests: list[int]) -> int | None:
        """The turn with the longest history that a chat with these digests begins with; the latest of equals."""
        fitting = [
            (exchange.length, number)
            for number, exchange in enumerate(self._exchanges)
            if digests[exchange.length : exchange.length + 1] == [exchange.digest]
        ]
        return max(fitting)[1] if fitting else None

    def _count_waiting(self, requests: int) -> None:
        now = time.monotonic()
        self.activity.waited += 0 if self._in_flight else now - self._idle_since
        self._idle_since, self._in_flight = now, self._in_flight + requests


def _well_formed(message: Message) -> Message:
    """A prompt's example calls come in several forms. One that we cannot read is left to the template."""
    if message.get("tool_calls") or not isinstance(message.get("content"), str):
        with suppress(BadRow):
            return read_conversation([dict(message)], "the prompt")[0]
    return message


def _before(text: str, stop: tuple[str, ...]) -> str:
    """OpenAI's route leaves a client's stop string out of the answer."""
    return min((text.partition(string)[0] for string in stop), key=len, default=text)


def _digests(messages: list[Message], earlier: Sequence[int] = (0,)) -> list[int]:
    digests = list(earlier)
    for message in messages:
        digests.append(hash((digests[-1], _key(message))))
    return digests


def _key(message: Message) -> tuple[str, ...]:
    """Equal for a message and a client's copy of it, which may be trimmed, and lose its ids and null arguments."""
    calls = (without_nulls(call.get("function", call)) for call in message.get("tool_calls") or ())
    texts = (json.dumps(call, sort_keys=True, default=str) for call in calls)
    return message["role"], str(message.get("content") or "").strip(), *texts
