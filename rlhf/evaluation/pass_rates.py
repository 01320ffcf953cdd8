"""Each held-out row with how often it was solved, in a file that can be filtered and then trained on."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from rlhf.config.recipe import Recipe
from rlhf.data.sources import EVAL_SPLITS
from rlhf.data.table import Table
from rlhf.evaluation.responses import lines_of
from rlhf.rewards.scorer import needs_reference


class PassRates:
    """Reads the sources at once, so that an edit during a long evaluation cannot shift the rows."""

    def __init__(self, recipe: Recipe) -> None:
        data, required = recipe.data, needs_reference(recipe.rewards)
        self._tables = {name: Table(source, data, EVAL_SPLITS, required) for name, source in data.eval.items()}
        self._by_greedy = not recipe.eval.samples_per_prompt

    def rows(self, path: Path) -> Iterator[bytes]:
        """Read an `eval_samples.jsonl`, in which a prompt's responses of one mode stand together."""
        floors = _floors(path)
        responses = (row for row in map(json.loads, lines_of(path)) if row["greedy"] == self._by_greedy)
        for (name, index), members in itertools.groupby(responses, lambda row: (row["set"], row["row"])):
            group = list(members)
            rewards = [row["reward"] for row in group if row["reward"] is not None and not row["failure"]]
            is_measured = bool(rewards) or any(row["failure"] == "response" for row in group)
            unscored = [floors[name]] * (len(group) - len(rewards))
            figures = {
                "eval_set": name,
                "eval_row": index,
                "pass_rate": fmean(row["correct"] for row in group) if is_measured else None,
                "mean_reward": fmean(rewards + unscored) if rewards else None,
                "scored_samples": len(rewards),
            }
            yield json.dumps(self._tables[name].row(index) | figures).encode()


def _floors(path: Path) -> dict[str, float]:
    """Find what an unscored response counts as in each set, as in the set's own mean."""
    floors: dict[str, float] = defaultdict(float)
    for row in map(json.loads, lines_of(path)):
        if row["reward"] is not None:
            floors[row["set"]] = min(floors[row["set"]], row["reward"])
    return floors
