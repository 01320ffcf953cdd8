"""An episode is a coroutine that asks an engine for turns and an environment for replies, and returns a sample."""

import asyncio
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from rlhf.chat.codec import ChatCodec
from rlhf.chat.rendering import Tools
from rlhf.chat.template import ChatFormat
from rlhf.config.recipe import Recipe
from rlhf.episodes.agent import Agent
from rlhf.episodes.dialogue import Dialogue, Query, Rules
from rlhf.episodes.environment import (
    AssistantTurn,
    Environment,
    Session,
    ToolReply,
    Unsupported,
    blame,
    describe,
    record_failure,
)
from rlhf.episodes.environments import open_environment
from rlhf.episodes.patches import patched_process
from rlhf.episodes.user_calls import UserCode
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.text import printable
from rlhf.samplers.interface import Engine, Sampler
from rlhf.types import Sample, Task

log = logging.getLogger(__name__)

# Threads for users' code. Each rank of the local engine has its own; with servers, rank 0 has them all.
LOCAL_THREADS, SERVER_THREADS = 32, 256


class EpisodeRunner:
    def __init__(self, recipe: Recipe, policy: Pretrained, ranks: int = 1) -> None:
        with ExitStack() as stack:
            stack.enter_context(patched_process(recipe.rollout.environment))
            self._open(recipe, policy, ranks, stack)
            self._cleanup = stack.pop_all()

    def _open(self, recipe: Recipe, policy: Pretrained, ranks: int, stack: ExitStack) -> None:
        rollout, self._model = recipe.rollout, policy.name
        self._config = config = rollout.environment
        self._environment: Environment | None = None
        self._agent = Agent(config) if config and config.agent else None
        if config and not config.agent:
            is_local = rollout.engine == "local"
            threads = config.concurrency or (LOCAL_THREADS if is_local else SERVER_THREADS)
            code = UserCode(threads, config.timeout, bounds_async_calls=bool(config.concurrency))
            stack.enter_context(closing(code))
            can_call = functools.partial(_can_call, recipe, policy)
            self._environment = open_environment(recipe, code, ranks if is_local else 1, can_call)
        tools = self._environment.tools if self._environment else None
        self.chat = ChatFormat(policy.tokenizer, recipe.data, tools, policy.vocabulary, policy.stop_tokens)
        if missing := self.chat.missing_stop_token:
            policy.stop_at(missing)
        self._codec, self._checked_tools, self._warned = ChatCodec(self.chat), False, False
        self._rules = Rules(
            codec=self._codec,
            seed=recipe.seed,
            context_length=policy.context,
            stop=tuple(rollout.stop),
            max_turns=config.max_turns if config else None,
        )
        player = self._agent or self._environment
        self.max_episodes = player.max_episodes if player else None
        self._places: AbstractAsyncContextManager[Any] = (
            asyncio.Semaphore(self.max_episodes) if self.max_episodes else nullcontext()
        )
        if self._agent:
            self.chat.require_template("rollout.environment.agent")
        self._require_usable(tools)

    def close(self) -> None:
        self._cleanup.close()

    def play(
        self, engine: Engine, tasks: Sequence[Task], on_finished: Callable[[Sample], None]
    ) -> Callable[[], list[Sample]]:
        """Returns a function that waits for the samples, which are in the order of `tasks`."""
        # Prompts of like length then share a local batch, whose cache is as long as its longest.
        order = sorted(range(len(tasks)), key=lambda index: -len(tasks[index].prompt.token_ids))
        wait = engine.play([functools.partial(self._episode, tasks[index], on_finished) for index in order])
        return lambda: [sample for _, sample in sorted(zip(order, wait(), strict=True))]

    async def _episode(self, task: Task, on_finished: Callable[[Sample], None], sampler: Sampler) -> Sample:
        async with self._places:
            dialogue = Dialogue(task, self._rules, sampler)
            if self._agent:
                reward, failure = await self._agent.play(dialogue, self._codec)
                with _recording_failure(dialogue):
                    if failure:
                        raise failure
                    _add_reward(dialogue, reward)
            elif self._environment:
                session = self._environment.open()
                dialogue.sample.environment = session.lease
                try:
                    await self._converse(dialogue, session)
                finally:
                    await self._close(session)
            else:
                await dialogue.speak(dialogue.opening(task.prompt.tools))
        on_finished(sample := dialogue.finish())
        return sample

    async def _converse(self, dialogue: Dialogue, session: Session) -> None:
        sample, query = dialogue.sample, None
        with _recording_failure(dialogue):
            query = await self._reset(dialogue, session)
        while query and (turn := await dialogue.speak(query)):
            asked, query = query, None
            if turn.truncated:
                # Half an action is not safe to take. No action may cost a penalty, but earns nothing.
                with suppress(Exception):
                    _add_reward(dialogue, min(0.0, await session.forfeit()))
            else:
                with _recording_failure(dialogue):
                    query = await self._step(dialogue, session, asked, turn)
        dialogue.activity.broke_off = session.broke_off
        if sample.environment_reward is not None:
            with _recording_failure(dialogue):
                if (reward := await session.final_reward()) != 0:
                    _add_reward(dialogue, reward)

    async def _reset(self, dialogue: Dialogue, session: Session) -> Query:
        sample, context = dialogue.sample, self._rules.context_length
        opening = await session.reset(sample.prompt.copy(), self._rules.seed_of(sample.group) % 2**31)
        self._require_usable(session.tools)
        tools = session.tools or sample.prompt.tools
        if opening is not None or (session.tools and session.tools != self.chat.tools):
            content = sample.prompt.content if opening is None else opening
            tokens = self.chat.for_prompt(sample.prompt).encode(content, context, tools)
            if not 0 < len(tokens) < context:
                sample.failure = "response"  # as any prompt that fills the context
                raise ValueError(f"reset gave {len(tokens)} tokens; the context holds {context}")
            sample.prompt = dataclasses.replace(sample.prompt, content=content, token_ids=np.array(tokens, np.int32))
        return dialogue.opening(tools)

    async def _step(self, dialogue: Dialogue, session: Session, asked: Query, turn: AssistantTurn) -> Query | None:
        """The next request, unless the episode has ended."""
        assert self._config
        reply = await session.step(turn)
        if reply.invalid_tool_call:
            dialogue.transcript.flag_invalid_call()
        dialogue.sample.mask_sample |= reply.mask_sample
        dialogue.activity.tool_errors += reply.errors if isinstance(reply, ToolReply) else 0
        _add_reward(dialogue, reply.reward)
        if reply.done or not dialogue.can_go_on():
            return None
        content, codec, limit = reply.content, self._codec, self._config.max_reply_tokens
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = messages or [{"role": "user", "content": ""}]  # or the last answer would be continued
        messages = [each | {"content": codec.truncate(str(each["content"]), limit)} for each in messages]
        return dialogue.query([*dialogue.history, *map(codec.escape_specials, messages)], asked.tools)

    async def _close(self, session: Session) -> None:
        try:
            await asyncio.shield(session.close())
        except Exception as error:  # the episode's reward still stands
            if not self._warned:
                self._warned = True
                log.warning("Closing an environment failed: %s", printable(describe(error)))

    def _require_usable(self, tools: Tools) -> None:
        if tools and not self._checked_tools:
            if not self.chat.shows_tools(tools):
                raise Unsupported(
                    f"rollout.environment: the chat template of model.name={self._model} does not show tools to the "
                    "model. Choose one whose template does, such as Qwen's, or describe each in data.system_prompt."
                )
            if error := self.chat.call_format_error:
                raise Unsupported(error)
            self._checked_tools = True


def _can_call(recipe: Recipe, policy: Pretrained, tools: Tools) -> bool:
    chat = ChatFormat(policy.tokenizer, recipe.data, stop_tokens=policy.stop_tokens)
    return chat.shows_tools(tools or []) and chat.call_format is not None


def _add_reward(dialogue: Dialogue, reward: float | None) -> None:
    sample, activity = dialogue.sample, dialogue.activity
    if reward is None or sample.environment_reward is None or not math.isfinite(reward):
        sample.environment_reward = None
    else:
        sample.environment_reward += float(reward)
        activity.penalties += min(0.0, float(reward))
        activity.ended_on_penalty = bool(reward < 0)


@contextmanager
def _recording_failure(dialogue: Dialogue) -> Iterator[None]:
    """For an environment's work only: an engine's failure ends the run."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        failure = blame(error) if dialogue.transcript else "outage"  # before its first turn, a model can cause nothing
        record_failure(dialogue.sample, error, dialogue.sample.failure or failure)
