"""Experiment trackers: copies of the metrics, and excerpts of a few responses, in TensorBoard and Weights & Biases."""

import importlib.util
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from reward_server.secrets import for_sharing, masked_arguments
from rlhf.config.recipe import AnyRecipe, Recipe
from rlhf.config.stored import recorded_settings
from rlhf.reporting.console import best_and_worst, describe_reward
from rlhf.runs.logs import ResponseRow
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.types import Message, Sample, by_group

GROUPS_PER_STEP = 2
PROMPTS_PER_SET = 4  # the same ones at each evaluation, so that one can watch their responses change
MAX_EXCERPT_CHARS = 4000

_PROMPT_KEYS = ("system_prompt", "prompt_template", "chat_template_kwargs")
_PRIVATE_KEYS = ("url", "urls", "options", "vllm", "openenv")  # they may hold a secret under any name


class Excerpt(NamedTuple):
    """A prompt and one response to it, shortened for a tracker, with the response's reward."""

    prompt: str
    response: str
    reward: float | None


Excerpts = dict[str, list[Excerpt]]  # by the name under which they are logged
Tracker = Callable[[int, dict[str, float], Excerpts], None]  # takes a step, its metrics and its excerpts


def require_trackers(recipe: AnyRecipe) -> None:
    """Raise InputError if the package of one of the recipe's trackers is not installed."""
    for name in recipe.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"trackers: {name} is not installed. Run `pip install {name}`.")


def open_trackers(recipe: AnyRecipe, folder: Path, steps_done: int, stack: ExitStack) -> list[Tracker]:
    """Start the recipe's trackers, and return a logging function for each. `stack` closes them."""
    trackers = []
    for name in recipe.trackers:
        gets_responses = isinstance(recipe, Recipe) and name in recipe.log.responses_to
        if name == "tensorboard":
            tracker = _open_tensorboard(folder, steps_done, stack)
        else:
            tracker = _open_wandb(recipe, folder, gets_responses, stack)
        trackers.append(tracker if gets_responses else _metrics_only(tracker))
    return trackers


def _metrics_only(tracker: Tracker) -> Tracker:
    return lambda step, metrics, _: tracker(step, metrics, {})


def _open_tensorboard(folder: Path, steps_done: int, stack: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(closing(SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)))

    def log(step: int, metrics: dict[str, float], shown: Excerpts) -> None:
        for name, value in metrics.items():
            writer.add_scalar(printable(name), value, step)
        for name, excerpts in shown.items():
            writer.add_text(name, "\n\n---\n\n".join(map(as_markdown, excerpts)), step)
        writer.flush()

    return log


def as_markdown(excerpt: Excerpt) -> str:
    """Return an excerpt as Markdown, with its texts in code fences so that TensorBoard renders no markup in them."""
    longest_run = max(map(len, re.findall("`+", f"{excerpt.prompt} {excerpt.response}")), default=0)
    fence = "`" * max(3, longest_run + 1)
    parts = {"Prompt": excerpt.prompt, f"Response, {describe_reward(excerpt.reward)}": excerpt.response}
    return "\n\n".join(f"**{title}**\n\n{fence}\n{text}\n{fence}" for title, text in parts.items())


def _open_wandb(recipe: AnyRecipe, folder: Path, gets_responses: bool, stack: ExitStack) -> Tracker:
    """Start a W&B run, in a group named after `folder` so that a resume joins it, and return its logging function.

    W&B's own environment variables choose the project and the mode.
    """
    import wandb

    name = folder.resolve().name
    left_out = _PRIVATE_KEYS if gets_responses else _PRIVATE_KEYS + _PROMPT_KEYS
    config = for_sharing(_without_keys(recorded_settings(recipe), left_out))
    # The console shows responses, and the program's source and its git diff may hold a key.
    settings = {"silent": True, "console": "off", "save_code": False}
    # W&B copies the command line as it starts. The overrides there are in `config`, as far as they may be shown.
    arguments, sys.argv = sys.argv, [word.partition("=")[0] for word in masked_arguments(sys.argv)]
    try:
        run = wandb.init(dir=folder, name=name, group=name, config=config, settings=settings)
    finally:
        sys.argv = arguments
    stack.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))  # its own exit would print the raw error

    def log(step: int, metrics: dict[str, float], shown: Excerpts) -> None:
        columns: list[str | int] = list(Excerpt._fields)
        tables = {name: wandb.Table(columns=columns, data=list(map(list, rows))) for name, rows in shown.items()}
        run.log({printable(name): value for name, value in (metrics | tables).items()}, step=step)

    return log


def _without_keys(settings: Any, keys: tuple[str, ...]) -> Any:
    """Return a copy of nested settings with `keys` removed at every depth."""
    if isinstance(settings, dict):
        return {key: _without_keys(value, keys) for key, value in settings.items() if key not in keys}
    return [_without_keys(item, keys) for item in settings] if isinstance(settings, list) else settings


def step_excerpts(samples: Sequence[Sample]) -> Excerpts:
    """Return excerpts of the best and the worst response in the first few groups of a training step."""
    with_text = (sample for sample in samples if sample.prompt.content)  # replayed rollouts may have none
    shown = [
        Excerpt(_excerpt_text(one.prompt.content), _excerpt_text(one.messages or one.response), one.reward)
        for group in by_group(with_text)[:GROUPS_PER_STEP]
        for one in best_and_worst(group)
    ]
    return {"responses/train": shown} if shown else {}


def evaluation_excerpts(responses: Iterable[ResponseRow]) -> Excerpts:
    """Return excerpts of the first few greedy responses of each held-out set."""
    shown: Excerpts = {}
    for row in responses:
        kept = shown.setdefault(f"responses/eval/{printable(row.set)}", [])
        if row.greedy and len(kept) < PROMPTS_PER_SET:
            kept.append(Excerpt(_excerpt_text(row.prompt), _excerpt_text(row.messages or row.response), row.reward))
    return shown


def _excerpt_text(content: str | list[Message]) -> str:
    """Return a text or a chat as printable text, without its middle if it is too long."""
    text = content if isinstance(content, str) else "\n".join(map(_message_text, content))
    if len(text) > MAX_EXCERPT_CHARS:
        half = MAX_EXCERPT_CHARS // 2
        text = f"{text[:half]}\n…\n{text[-half:]}"
    return printable(text)


def _message_text(message: Message) -> str:
    calls = f" {json.dumps(message['tool_calls'], default=str)}" if message.get("tool_calls") else ""
    return f"{message.get('role')}: {message.get('content') or ''}{calls}"
