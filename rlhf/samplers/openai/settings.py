"""The fields of a request. APIs differ in which they take, so each is tried before any prompt is sent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reward_server.verifiers.judge_client import NoAnswer
from rlhf.config.recipe import Recipe
from rlhf.episodes.dialogue import Task, derived_seed
from rlhf.samplers.openai.client import ChatClient
from rlhf.samplers.openai.replies import Reply
from rlhf.types import Prompt

REFUSED = (400, 413, 422)  # the request is at fault, and not the server or the key
_TRIAL = "Reply with the word OK."


@dataclass(frozen=True)
class Dialect:
    """What one API takes, for greedy or for sampled responses."""

    limit: str = "max_tokens"  # first, as older servers ignore its newer name without a word
    left_out: frozenset[str] = frozenset()
    sends_stop: bool = False


def request_body(recipe: Recipe, task: Task, dialect: Dialect) -> dict[str, Any]:
    body = {
        "model": recipe.model.name,
        "messages": task.prompt.messages,
        dialect.limit: task.max_tokens,
    }
    body |= {name: value for name, value in _optional(recipe, task).items() if name not in dialect.left_out}
    asked_for: dict[str, Any] = {
        "chat_template_kwargs": recipe.data.chat_template_kwargs | task.prompt.template_kwargs,
        "stop": dialect.sends_stop and recipe.rollout.stop,
    }
    if task.temperature:
        asked_for["temperature"] = recipe.eval.temperature and task.temperature
        asked_for |= {"top_p": task.top_p < 1 and task.top_p, "top_k": task.top_k}
    return body | {name: value for name, value in asked_for.items() if value}


def _optional(recipe: Recipe, task: Task) -> dict[str, Any]:
    """A server fills in what is left out, often from the model's generation_config.json, so "off" is said too."""
    fields = {"temperature": task.temperature, "repetition_penalty": 1.0}
    if task.temperature:
        seed = (derived_seed(recipe.seed, task.group, 0) + task.member) % 2**31
        fields |= {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "seed": seed}
    return fields


def trial_task(recipe: Recipe, is_sampled: bool) -> Task:
    config, rollout = recipe.eval, recipe.rollout
    return Task(
        group="trial",
        member=0,
        prompt=Prompt(content=_TRIAL, tokens=[], system_prompt=recipe.data.system_prompt),
        temperature=(config.temperature or rollout.temperature) if is_sampled else 0.0,
        max_tokens=config.max_new_tokens or rollout.max_new_tokens,
        top_p=config.top_p,
        top_k=config.top_k,
    )


async def find_dialect(client: ChatClient, recipe: Recipe, task: Task) -> Dialect:
    """Goes by what is accepted, as each API words a refusal in its own way. Raises NoAnswer."""

    def body(dialect: Dialect) -> dict[str, Any]:
        return request_body(recipe, task, dialect)

    optional = _optional(recipe, task)
    bare = Dialect(left_out=frozenset(optional))
    dialect, reply = await _first_taken(client, body, Dialect(), bare, replace(bare, limit="max_completion_tokens"))
    for name in optional if dialect.left_out else ():
        dialect = await _if_taken(client, body, replace(dialect, left_out=dialect.left_out - {name})) or dialect
    # A stop string is part of the response. A server leaves it out, so it gets them only if it says which it met.
    if recipe.rollout.stop and reply.names_stops:
        dialect = await _if_taken(client, body, replace(dialect, sends_stop=True)) or dialect
    return dialect


Body = Callable[[Dialect], dict[str, Any]]


async def _first_taken(client: ChatClient, body: Body, *dialects: Dialect) -> tuple[Dialect, Reply]:
    refusals = []
    for dialect in dialects:
        try:
            return dialect, await client.complete(body(dialect), ())
        except NoAnswer as error:
            if error.status not in REFUSED:
                raise
            refusals.append(error)
    # The first may be of a field that the others do without.
    raise NoAnswer("; then ".join(dict.fromkeys(map(str, refusals[1:] or refusals))), refusals[-1].status)


async def _if_taken(client: ChatClient, body: Body, dialect: Dialect) -> Dialect | None:
    try:
        await client.complete(body(dialect), ())
    except NoAnswer as error:
        if error.status not in REFUSED:
            raise
        return None
    return dialect
