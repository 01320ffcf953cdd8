"""Optional copies of the metrics, and a few responses, in TensorBoard and Weights & Biases."""

import importlib.util
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from rlhf.config.offline import AnyRecipe
from rlhf.reporting.excerpts import Excerpt, Excerpts
from rlhf.runtime.errors import InputError

Tracker = Callable[[int, dict[str, float], Excerpts], None]


def require_trackers(recipe: AnyRecipe) -> None:
    for name in recipe.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"trackers: {name} is not installed. Run `pip install {name}`.")


def open_trackers(recipe: AnyRecipe, folder: Path, steps_done: int, stack: ExitStack) -> list[Tracker]:
    return [
        {"tensorboard": _tensorboard, "wandb": _wandb}[name](recipe, folder, steps_done, stack)
        for name in recipe.trackers
    ]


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
    # Addresses, options and arguments may hold secrets.
    config = recipe.model_dump(
        mode="json", exclude={"rewards": {"__all__": {"url", "options"}}, "rollout": {"urls", "vllm"}}
    )
    run = stack.enter_context(wandb.init(dir=folder, name=name, group=name, config=config, settings={"silent": True}))

    def log(step: int, row: dict[str, float], shown: Excerpts) -> None:
        columns: list[str | int] = list(Excerpt._fields)
        tables = {name: wandb.Table(columns=columns, data=list(map(list, rows))) for name, rows in shown.items()}
        run.log({**row, **tables}, step=step)

    return log
