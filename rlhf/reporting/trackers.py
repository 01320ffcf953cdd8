"""Optional copies of the metrics, and a few responses, in TensorBoard and Weights & Biases."""

import importlib.util
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from reward_server.secrets import for_sharing, masked_arguments
from rlhf.config.offline import AnyRecipe
from rlhf.config.recipe import Recipe
from rlhf.config.stored import recorded_settings
from rlhf.reporting.excerpts import Excerpt, Excerpts
from rlhf.runtime.errors import InputError

Tracker = Callable[[int, dict[str, float], Excerpts], None]

_PROMPT_KEYS = ("system_prompt", "prompt_template", "chat_template_kwargs")
_PRIVATE_KEYS = ("url", "urls", "options", "vllm", "openenv")  # they may hold a secret under any name


def require_trackers(recipe: AnyRecipe) -> None:
    for name in recipe.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"trackers: {name} is not installed. Run `pip install {name}`.")


def open_trackers(recipe: AnyRecipe, folder: Path, steps_done: int, stack: ExitStack) -> list[Tracker]:
    trackers = []
    for name in recipe.trackers:
        tracker = {"tensorboard": _tensorboard, "wandb": _wandb}[name](recipe, folder, steps_done, stack)
        trackers.append(tracker if _gets_responses(recipe, name) else _metrics_only(tracker))
    return trackers


def _gets_responses(recipe: AnyRecipe, tracker: str) -> bool:
    return isinstance(recipe, Recipe) and tracker in recipe.log.responses_to


def _metrics_only(tracker: Tracker) -> Tracker:
    return lambda step, row, _: tracker(step, row, {})


def _without(settings: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(settings, dict):
        return {key: _without(value, keys) for key, value in settings.items() if key not in keys}
    return [_without(item, keys) for item in settings] if isinstance(settings, list) else settings


def _tensorboard(recipe: AnyRecipe, folder: Path, steps_done: int, stack: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(closing(SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)))

    def log(step: int, row: dict[str, float], shown: Excerpts) -> None:
        for name, value in row.items():
            writer.add_scalar(name, value, step)
        for name, excerpts in shown.items():
            writer.add_text(name, "\n\n---\n\n".join(map(as_markdown, excerpts)), step)
        writer.flush()

    return log


def as_markdown(excerpt: Excerpt) -> str:
    """TensorBoard renders Markdown and HTML, except inside a fence that the text cannot close."""
    fence = "`" * max([2, *map(len, re.findall("`+", f"{excerpt.prompt} {excerpt.response}"))]) + "`"
    reward = "unscored" if excerpt.reward is None else f"reward {excerpt.reward:g}"
    parts = {"Prompt": excerpt.prompt, f"Response, {reward}": excerpt.response}
    return "\n\n".join(f"**{title}**\n\n{fence}\n{text}\n{fence}" for title, text in parts.items())


def _wandb(recipe: AnyRecipe, folder: Path, steps_done: int, stack: ExitStack) -> Tracker:
    """W&B's own environment variables choose the project and the mode. A resumed run joins the same group."""
    import wandb

    name = folder.resolve().name
    left_out = _PRIVATE_KEYS if _gets_responses(recipe, "wandb") else _PRIVATE_KEYS + _PROMPT_KEYS
    config = for_sharing(_without(recorded_settings(recipe), left_out))
    # The console shows responses, and the program's source and its git diff may hold a key.
    settings = {"silent": True, "console": "off", "save_code": False}
    # W&B copies the command line as it starts. The overrides there are in `config`, as far as they may be shown.
    arguments, sys.argv = sys.argv, [word.partition("=")[0] for word in masked_arguments(sys.argv)]
    try:
        run = wandb.init(dir=folder, name=name, group=name, config=config, settings=settings)
    finally:
        sys.argv = arguments
    stack.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))  # its own exit would print the raw error

    def log(step: int, row: dict[str, float], shown: Excerpts) -> None:
        columns: list[str | int] = list(Excerpt._fields)
        tables = {name: wandb.Table(columns=columns, data=list(map(list, rows))) for name, rows in shown.items()}
        run.log({**row, **tables}, step=step)

    return log
