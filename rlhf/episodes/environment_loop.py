"""Episodes with an environment: the policy takes a turn and the environment replies, until one of them ends it."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlhf.chat.rendering import Tools
from rlhf.config.environment import EnvironmentConfig
from rlhf.episodes.dialogue import Dialogue, EpisodeSettings, Query
from rlhf.episodes.environment import AssistantTurn, Environment, Session, ToolReply, Unsupported, describe
from rlhf.runtime.text import WarnOnce, printable

log = logging.getLogger(__name__)

QUERIES_PER_ITERATION = 16  # of the event loop


class EnvironmentLoop:
    """Plays episodes against one environment. It raises InputError if the model cannot use the environment's tools."""

    def __init__(
        self, environment: Environment, config: EnvironmentConfig, settings: EpisodeSettings, model_name: str
    ) -> None:
        self._environment, self._config, self._settings, self._model_name = environment, config, settings, model_name
        self._chat = settings.codec.chat
        self._has_checked_tools = False
        self._pacing = asyncio.Semaphore(QUERIES_PER_ITERATION)
        self._warn_once = WarnOnce(log)
        self._require_tool_support(environment.tools)

    async def play(self, dialogue: Dialogue) -> None:
        """Play one episode in a new session. If the environment fails, the dialogue's sample is left unscored."""
        session = self._environment.open()
        dialogue.sample.environment = session.lease
        try:
            await self._take_turns(dialogue, session)
        finally:
            await self._close(session)

    async def _take_turns(self, dialogue: Dialogue, session: Session) -> None:
        """Reset the session, alternate between the policy's turns and its replies, and add its final reward."""
        query = None
        with dialogue.recording_failure():
            query = await self._reset(dialogue, session)
        while query and (turn := await dialogue.sample_turn(query)):
            tools, query = query.tools, None
            if turn.truncated:
                # Half an action is not safe to take. No action may cost a penalty, but earns nothing.
                with suppress(Exception):
                    dialogue.add_reward(min(0.0, await session.forfeit()))
            else:
                with dialogue.recording_failure():
                    query = await self._step(dialogue, session, turn, tools)
        dialogue.activity.broke_off = session.broke_off
        if dialogue.sample.environment_reward is not None:
            with dialogue.recording_failure():
                if (reward := await session.final_reward()) != 0:
                    dialogue.add_reward(reward)

    async def _reset(self, dialogue: Dialogue, session: Session) -> Query:
        """Reset the session and return the first query. The prompt is encoded again if its text or tools change."""
        sample, context = dialogue.sample, self._settings.context_length
        opening = await session.reset(sample.prompt, self._settings.seed_for(sample.group) % 2**31)
        self._require_tool_support(session.tools)
        tools = session.tools or sample.prompt.tools
        if opening is not None or (session.tools and session.tools != self._chat.tools):
            content = sample.prompt.content if opening is None else opening
            tokens = self._chat.for_prompt(sample.prompt).encode(content, context, tools)
            if not 0 < len(tokens) < context:
                sample.failure = "response"  # as for any prompt that fills the context
                raise ValueError(f"reset gave {len(tokens)} tokens; the context holds {context}")
            sample.prompt = replace(sample.prompt, content=content, token_ids=np.array(tokens, np.int32))
        return dialogue.first_query(tools)

    async def _step(self, dialogue: Dialogue, session: Session, turn: AssistantTurn, tools: Tools) -> Query | None:
        """Give `turn` to the session and record its reply. Return the next query, or None if the episode has ended."""
        reply = await session.step(turn)
        if reply.invalid_tool_call:
            dialogue.transcript.flag_invalid_call()
        if isinstance(reply, ToolReply):
            dialogue.activity.tool_errors += reply.errors
        dialogue.sample.mask_sample |= reply.mask_sample
        dialogue.add_reward(reply.reward)
        if reply.done or not dialogue.allow_turn():
            return None
        await self._wait_in_line()
        content, codec, limit = reply.content, self._settings.codec, self._config.max_reply_tokens
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = messages or [{"role": "user", "content": ""}]  # with none, the last answer would be continued
        messages = [each | {"content": codec.truncate(str(each["content"]), limit)} for each in messages]
        return dialogue.query([*dialogue.history, *map(codec.escape_specials, messages)], tools)

    async def _wait_in_line(self) -> None:
        """Let only a few episodes build their next query in each iteration of the event loop, oldest first.

        Otherwise thousands of replies that arrive together are all rendered before one request is sent. The episodes
        then move in lockstep, and the trainer, the servers and the tools each work while the other two are idle.
        """
        async with self._pacing:
            await asyncio.sleep(0)

    async def _close(self, session: Session) -> None:
        """Close the session, also if the episode is cancelled. A failure to close leaves the reward as it is."""
        try:
            await asyncio.shield(session.close())
        except Exception as error:
            self._warn_once("Closing an environment failed: %s", printable(describe(error)))

    def _require_tool_support(self, tools: Tools) -> None:
        """Raise Unsupported if the chat template hides `tools` or its calls cannot be parsed. This is checked once."""
        if not tools or self._has_checked_tools:
            return
        if not self._chat.shows_tools(tools):
            raise Unsupported(
                f"rollout.environment: the chat template of model.name={self._model_name} does not show tools to the "
                "model. Choose one whose template does, such as Qwen's, or describe each in data.system_prompt."
            )
        if error := self._chat.call_format_error:
            raise Unsupported(error)
        self._has_checked_tools = True
