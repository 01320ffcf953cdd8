"""Loads the evaluation prompts for `eval.endpoint`, and refuses those that a chat API cannot be asked."""

import logging
from dataclasses import replace

from rlhf.config.recipe import Recipe
from rlhf.data.prompts import PromptTable
from rlhf.data.sources import EVAL_SPLITS
from rlhf.evaluation.evaluator import EvalSet, EvalSets
from rlhf.rewards.scorer import needs_reference
from rlhf.runtime.errors import InputError
from rlhf.types import Prompt

log = logging.getLogger(__name__)

_INSTEAD = "or score a model on rollout.engine=local or vllm"


def open_endpoint_sets(recipe: Recipe) -> EvalSets:
    """Load the recipe's evaluation sets as untokenized chats. Raise InputError if a chat API cannot score them."""
    unusable = {
        "rollout.environment": (recipe.rollout.environment, "its turns are played in the model's own tokens"),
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
