"""Each held-out row with how often it was solved, in a file that can be filtered and then trained on."""

import itertools
import json
from collections.abc import Iterable, Iterator
from statistics import fmean

from rlhf.config.recipe import Recipe
from rlhf.data.sources import EVAL_SPLITS
from rlhf.data.table import Table
from rlhf.rewards import needs_reference


class PassRates:
    """Reads the sources at once, so that an edit during a long evaluation cannot shift the rows."""

    def __init__(self, recipe: Recipe) -> None:
        data, required = recipe.data, needs_reference(recipe.rewards)
        self._tables = {name: Table(source, data, EVAL_SPLITS, required) for name, source in data.eval.items()}
        self._by_greedy = not recipe.eval.samples_per_prompt
        self._judge = (recipe.eval.metric or "").partition("/")[2]  # a bonus would pass every response

    def rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """From the rows of `eval_samples.jsonl`, in which a prompt's responses of one mode stand together."""
        responses = (row for row in map(json.loads, lines) if row["greedy"] == self._by_greedy)
        for (name, index), group in itertools.groupby(responses, lambda row: (row["set"], row["row"])):
            scored = [row for row in group if row["reward"] is not None]
            rewards = [row["reward"] for row in scored]
            passes = [row["rewards"].get(self._judge, row["reward"]) > 0 for row in scored]
            figures = {
                "eval_set": name,
                "eval_row": index,
                "pass_rate": fmean(passes) if passes else None,
                "mean_reward": fmean(rewards) if rewards else None,
                "scored_samples": len(rewards),
            }
            yield json.dumps(self._tables[name].row(index) | figures).encode()
