"""Builds the requests for `eval.endpoint`.

APIs differ in the fields that they accept, so trial requests find out first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reward_server.chat_api import REFUSED, TRIAL_PROMPT, NoAnswer
from rlhf.config.recipe import Recipe
from rlhf.samplers.interface import derived_seed
from rlhf.samplers.openai.client import ChatClient, Reply
from rlhf.types import Prompt, Task


@dataclass(frozen=True)
class Dialect:
    """The request fields that one API accepts. Greedy and sampled requests each have their own."""

    limit: str = "max_tokens"  # the token limit's field; the old name is tried first, as old servers ignore the new one
    left_out: frozenset[str] = frozenset()  # the optional fields that it refuses
    sends_stop: bool = False


def request_body(recipe: Recipe, task: Task, dialect: Dialect) -> dict[str, Any]:
    """Return the JSON body of the chat request for one task, with the fields that `dialect` allows."""
    body = {
        "model": recipe.model.name,
        "messages": task.prompt.messages,
        dialect.limit: task.max_tokens,
    }
    body |= {name: value for name, value in _optional_fields(recipe, task).items() if name not in dialect.left_out}
    # What the recipe asks for is sent whatever the dialect, so that an API that refuses it is reported.
    if template_kwargs := recipe.data.chat_template_kwargs | task.prompt.template_kwargs:
        body["chat_template_kwargs"] = template_kwargs
    if dialect.sends_stop and recipe.rollout.stop:
        body["stop"] = recipe.rollout.stop
    if task.temperature:
        if recipe.eval.temperature:
            body["temperature"] = task.temperature
        if task.top_p < 1:
            body["top_p"] = task.top_p
        if task.top_k:
            body["top_k"] = task.top_k
    return body


def _optional_fields(recipe: Recipe, task: Task) -> dict[str, Any]:
    """Return the sampling fields that are sent only if the API accepts them.

    They include neutral values such as `top_p: 1`, because a server fills in missing fields, often from the model's
    generation_config.json.
    """
    fields = {"temperature": task.temperature, "repetition_penalty": 1.0}
    if task.temperature:
        seed = (derived_seed(recipe.seed, task.group, 0) + task.member) % 2**31
        fields |= {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "seed": seed}
    return fields


def trial_task(recipe: Recipe, is_sampled: bool) -> Task:
    """Return a task with a trivial prompt and the recipe's evaluation settings, for testing the endpoint."""
    config, rollout = recipe.eval, recipe.rollout
    return Task(
        group="trial",
        member=0,
        prompt=Prompt(content=TRIAL_PROMPT, system_prompt=recipe.data.system_prompt),
        temperature=(config.temperature or rollout.temperature) if is_sampled else 0.0,
        max_tokens=config.max_new_tokens or rollout.max_new_tokens,
        top_p=config.top_p,
        top_k=config.top_k,
    )


async def find_dialect(client: ChatClient, recipe: Recipe, task: Task) -> Dialect:
    """Find the fields that the API accepts, by sending `task` with different ones. Raise NoAnswer if all fail.

    Only acceptance is looked at, since each API words its refusals differently.
    """

    def body(dialect: Dialect) -> dict[str, Any]:
        return request_body(recipe, task, dialect)

    optional = _optional_fields(recipe, task)
    bare = Dialect(left_out=frozenset(optional))
    dialect, reply = await _first_accepted(client, body, Dialect(), bare, replace(bare, limit="max_completion_tokens"))
    if dialect.left_out:
        for name in optional:
            dialect = await _if_accepted(client, body, replace(dialect, left_out=dialect.left_out - {name})) or dialect
    # Responses must keep their stop string. Servers strip it, so stops are sent only to one that reports which it met.
    if recipe.rollout.stop and reply.names_stops:
        dialect = await _if_accepted(client, body, replace(dialect, sends_stop=True)) or dialect
    return dialect


Body = Callable[[Dialect], dict[str, Any]]


async def _first_accepted(client: ChatClient, body: Body, *dialects: Dialect) -> tuple[Dialect, Reply]:
    """Return the first of `dialects` that the API accepts, and its reply. Raise NoAnswer if it accepts none."""
    refusals = []
    for dialect in dialects:
        try:
            return dialect, await client.complete(body(dialect), ())
        except NoAnswer as error:
            if error.status not in REFUSED:
                raise
            refusals.append(error)
    # The first refusal may be about an optional field, which the later attempts left out.
    raise NoAnswer("; then ".join(dict.fromkeys(map(str, refusals[1:] or refusals))), refusals[-1].status)


async def _if_accepted(client: ChatClient, body: Body, dialect: Dialect) -> Dialect | None:
    """Return `dialect` if the API accepts a request in it, and None if the API refuses it."""
    try:
        await client.complete(body(dialect), ())
    except NoAnswer as error:
        if error.status not in REFUSED:
            raise
        return None
    return dialect
