"""What an evaluation writes: a row for each response, and the figures and pass rates of `rlhf eval`."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from reward_server.secrets import redact
from rlhf.config.recipe import Recipe
from rlhf.data.prompts import PromptTable
from rlhf.data.sources import EVAL_SPLITS
from rlhf.evaluation.figures import is_scored
from rlhf.rewards.scorer import needs_reference
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import (
    EVAL_COMMAND_LOGS,
    EVAL_FIGURES,
    EVAL_SAMPLES,
    EVAL_SETTINGS,
    PASS_RATES,
    SettingsRow,
    read_responses,
    responses_draft,
)
from rlhf.runs.writing import set_aside, sync, write_error, write_whole
from rlhf.types import Prompt, Sample

MAX_REFERENCE_CHARS = 10_000  # a problem's tests can take megabytes, and every response would repeat them


def encode_group(step: int, name: str, row: int, greedy: bool, prompt: Prompt, group: list[Sample]) -> Iterator[bytes]:
    """Yield a line of `eval_samples.jsonl` for each response to the prompt at index `row` of the set `name`.

    The lines are ASCII with escapes, so that lone surrogates are kept.
    """
    reference = prompt.reference if len(str(prompt.reference)) <= MAX_REFERENCE_CHARS else None
    for sample in group:
        fields: dict[str, Any] = {
            "step": step,
            "set": name,
            "row": row,
            "greedy": greedy,
            "prompt": prompt.content,
            "response": sample.response,
            "reward": sample.reward,
            "correct": is_scored(sample) and bool(sample.correct),
            "failure": sample.failure,
            "details": {name: redact(text) for name, text in sample.details.items()},
            "reference": reference,
            "rewards": sample.rewards,
            "length": sample.length,
            "truncated": sample.truncated,
        }
        if sample.messages:
            fields["messages"] = sample.messages
        yield json.dumps(fields, default=str).encode() + b"\n"


class PassRates:
    """Builds `pass_rates.jsonl`: each held-out row with how often it was solved, to filter and train on.

    It reads the held-out files when it is constructed, so that an edit during a long evaluation cannot shift the rows.
    """

    def __init__(self, recipe: Recipe) -> None:
        data, required = recipe.data, needs_reference(recipe.rewards)
        self._tables = {name: PromptTable(source, data, EVAL_SPLITS, required) for name, source in data.eval.items()}
        self._by_greedy = not recipe.eval.samples_per_prompt

    def rows(self, path: Path) -> Iterator[bytes]:
        """Yield a line for each held-out row, with its pass rate and mean reward over the responses logged in `path`.

        A prompt's responses of one mode must be adjacent in that log.
        """
        floors = _floors_by_set(path)
        responses = (response for response in read_responses(path) if response.greedy == self._by_greedy)
        for (name, index), members in itertools.groupby(responses, lambda response: (response.set, response.row)):
            group = list(members)
            rewards = [one.reward for one in group if one.reward is not None and not one.failure]
            is_measured = bool(rewards) or any(one.failure == "response" for one in group)
            unscored = [floors[name]] * (len(group) - len(rewards))
            figures = {
                "eval_set": name,
                "eval_row": index,
                "pass_rate": fmean(bool(one.correct) for one in group) if is_measured else None,
                "mean_reward": fmean(rewards + unscored) if rewards else None,
                "scored_samples": len(rewards),
            }
            yield json.dumps(self._tables[name].row(index) | figures).encode()


def _floors_by_set(path: Path) -> dict[str, float]:
    """Return the value that an unscored response counts as in each set: the set's lowest reward, at most 0."""
    floors: dict[str, float] = defaultdict(float)
    for response in read_responses(path):
        if response.reward is not None:
            floors[response.set] = min(floors[response.set], response.reward)
    return floors


def set_last_eval_aside(folder: RunFolder) -> Path | None:
    """Move the files of the previous `rlhf eval` to a new `earlier/N`, and return that, or None if there are none.

    The old figures move first and the new ones are written last, so that a kill never leaves one model's figures beside
    another's responses.
    """
    place, top_copy = folder.place_for_eval(), folder.path / EVAL_FIGURES
    figures = place / EVAL_FIGURES if (place / EVAL_FIGURES).exists() else top_copy
    try:
        if figures != top_copy and top_copy.exists():
            if top_copy.read_bytes() == figures.read_bytes():
                top_copy.unlink()
            else:
                set_aside(folder.path, [top_copy])
        found = [path for path in (figures, *(place / name for name in EVAL_COMMAND_LOGS)) if path.exists()]
        return set_aside(folder.path, found) if found else None
    except OSError as error:
        raise write_error(place, error) from None


def write_responses(folder: RunFolder, settings: dict[str, Any], pass_rates: PassRates) -> None:
    """Write `pass_rates.jsonl` and `eval_settings.jsonl`, and rename the drafted responses to `eval_samples.jsonl`.

    They go into `folder`, or into its `rlhf-eval/` if it holds a training run.
    """
    draft, place = responses_draft(folder.path), folder.place_for_eval()
    try:
        place.mkdir(exist_ok=True)
        write_whole(place / PASS_RATES, pass_rates.rows(draft))
        write_whole(place / EVAL_SETTINGS, [SettingsRow(step=0, settings=settings).encode()])
        sync(draft)
        draft.replace(place / EVAL_SAMPLES)
    except OSError as error:
        raise write_error(place, error) from None


def write_figures(folder: RunFolder, figures: dict[str, Any]) -> None:
    """Write `eval.json` into `folder`, and a copy into its `rlhf-eval/` if that exists beside a training run."""
    for place in dict.fromkeys((folder.place_for_eval(), folder.path)):
        if place.is_dir():
            write_whole(place / EVAL_FIGURES, json.dumps(figures, indent=1) + "\n")
