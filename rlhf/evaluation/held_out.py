"""Loads the held-out sets in `data.eval`: as prompts for the policy or an endpoint, or as an offline method's rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rlhf.config.data import SourcesConfig
from rlhf.config.recipe import Recipe
from rlhf.data import eval_sets
from rlhf.data.examples import ExampleTable
from rlhf.data.prompts import PromptTable
from rlhf.data.sources import EVAL_SPLITS
from rlhf.data.table import RowTable
from rlhf.episodes.rollouts import Rollouts
from rlhf.rewards.scorer import needs_reference
from rlhf.runtime.errors import InputError
from rlhf.runtime.fingerprints import digest
from rlhf.types import Example, Prompt

log = logging.getLogger(__name__)

_INSTEAD = "or score a model on rollout.engine=local or vllm"


@dataclass(frozen=True)
class EvalSet:
    """A held-out set of prompts."""

    table: PromptTable
    prompts: Sequence[Prompt]  # those within the token budget
    dropped: Sequence[int] = ()  # the indices of the rows that are too long


EvalSets = dict[str, EvalSet]  # by the set's name


@dataclass(frozen=True)
class HeldOutExamples:
    """A held-out set of SFT's rows or preference pairs, as tokens."""

    examples: list[Example]
    dropped: int  # the rows that could not be used
    fingerprint: str

    @classmethod
    def of(cls, table: ExampleTable) -> Self:
        """Tokenize every row of `table`, and count those that cannot be used."""
        examples = [drawn for drawn in map(table.draw, range(len(table))) if isinstance(drawn, Example)]
        return cls(examples, len(table) - len(examples), table.fingerprint)


def response_budget(recipe: Recipe) -> tuple[str, int]:
    """Return the recipe key that allows a held-out response the most tokens, and its value."""
    return recipe.largest_response_limit(recipe.data.eval_keys)


def open_held_out_prompts(recipe: Recipe, rollouts: Rollouts) -> EvalSets:
    """Load and tokenize the sets in `data.eval`, dropping the prompts that are too long."""
    sets = eval_sets(recipe.data, rollouts.format_of, needs_reference(recipe.rewards))
    return {
        name: EvalSet(kept.table, kept, sorted(set(range(len(kept.table))) - set(kept.rows)))
        for name, (kept, _) in sets.items()
    }


def open_endpoint_sets(recipe: Recipe) -> EvalSets:
    """Load the recipe's evaluation sets as untokenized chats. Raise InputError if a chat API cannot score them."""
    played = [key for key in recipe.data.eval_keys if recipe.environment_of(key)]
    own = [f"{key}.environment" for key in played if recipe.data.sources[key].environment]
    unusable = {
        next(iter(own), "rollout.environment"): (played, "its turns are played in the model's own tokens"),
        "data.chat_template": (recipe.data.chat_template, "the endpoint applies its own"),
        "eval.load_weights": (recipe.eval.load_weights, "the endpoint takes no weights"),
    }
    for key, (value, reason) in unusable.items():
        if value:
            raise InputError(f"{key} cannot be used with eval.endpoint: {reason}. Remove the key, {_INSTEAD}.")
    if recipe.data.max_prompt_tokens:
        log.warning("data.max_prompt_tokens drops no prompt here, as eval.endpoint has no tokenizer to count with.")
    sets: EvalSets = {}
    for name, source in recipe.data.eval.items():
        table = PromptTable(source, recipe.data, EVAL_SPLITS, needs_reference(recipe.rewards))
        table.report_unused(None)
        sets[name] = EvalSet(
            table, [_check_prompt(replace(table.prompt(row, None), row=row)) for row in range(len(table))]
        )
    return sets


def _check_prompt(prompt: Prompt) -> Prompt:
    """Return the prompt unchanged. Raise InputError if it has tools or a prefilled answer."""
    if prompt.messages[-1]["role"] == "assistant":
        reason = "ends with the start of an answer, which a chat API would not continue"
    elif prompt.tools:
        reason = "has tools, and a chat API does not return a call as the model wrote it"
    else:
        return prompt
    raise InputError(f"{prompt.origin} {reason}. Remove such rows for eval.endpoint, {_INSTEAD}.")


def rows_fingerprint(table: RowTable, data: SourcesConfig) -> str:
    """Hash a set's rows and the recipe keys that make prompts of them. The path of its file does not count."""
    keys = ("prompt_key", "answer_key", "prompt_template")
    return digest([table.fingerprint, *(str(getattr(table.source, key) or getattr(data, key)) for key in keys)])
