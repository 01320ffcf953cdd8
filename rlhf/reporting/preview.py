"""`rlhf check --show`: the first rows of a recipe's data, as the model will see them."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from rlhf.chat.rendering import TemplateFailure
from rlhf.config.recipe import AnyRecipe, OfflineRecipe, Recipe
from rlhf.data.examples import OVERLONG, ExampleTable
from rlhf.data.prompts import PromptTable, prompt_limit
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.episodes.rollouts import EpisodeRunner
from rlhf.methods.offline import open_table
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.trainer.recipe_models import open_policy
from rlhf.types import Example, TokenSequence

OPEN, CLOSE = "⟦", "⟧"  # around the tokens that are trained or scored


def preview(recipe: AnyRecipe, count: int) -> Iterator[str]:
    """Yield the first `count` rows of each training source as printable text. With no such source, held-out ones."""
    data = recipe.data
    if not data.train and not data.eval:
        raise InputError("--show needs data.train or data.eval.")
    policy, splits = open_policy(recipe), TRAIN_SPLITS if data.train else EVAL_SPLITS
    for key in data.train_keys or data.eval_keys:
        source = data.sources[key]
        if isinstance(recipe, OfflineRecipe):
            shown = _show_examples(open_table(source, splits, recipe, policy), recipe, policy)
        else:
            table = PromptTable(source, recipe.data, splits, require_reference=False)
            shown = _show_prompts(table, key, recipe, policy)
        yield from map(printable, itertools.islice(shown, count))


def _show_examples(table: ExampleTable, recipe: OfflineRecipe, policy: Pretrained) -> Iterator[str]:
    """Yield each SFT or preference row as text with its trained tokens marked, or the reason that it is dropped."""
    spec = recipe.algorithm.spec
    names = (", chosen", ", rejected") if spec.reads_pairs else ("",)
    for index in range(len(table)):
        if not isinstance(example := table.draw(index), Example):
            cause = "too long" if example == OVERLONG else "its template fails"
            yield f"--- {table.origin(index)}: dropped, as {cause}\n"
            continue
        lines = []
        for name, sequences in zip(names, example.completions, strict=True):
            for number, sequence in enumerate(sequences, 1):
                tokens, marked = _tokens_and_marks(sequence, spec.scores)
                which = f", sequence {number} of {len(sequences)}" if len(sequences) > 1 else ""
                what = "the last is scored" if spec.scores else f"{sequence.length} trained"
                lines.append(f"--- {example.origin}{name}{which}: {len(tokens)} tokens, {what}")
                lines.append(_decode_with_marks(policy.tokenizer, tokens, marked))
        yield "\n".join(lines) + "\n"


def _show_prompts(table: PromptTable, source_key: str, recipe: Recipe, policy: Pretrained) -> Iterator[str]:
    """Yield each RL row as the text that the model continues, or the reason that it is dropped."""
    with closing(EpisodeRunner(recipe, policy)) as runner:
        runner.open(source_key)
        chat = runner.chat_of(source_key)
    table.require_working_templates(chat)
    table.report_unused(chat)
    limit = prompt_limit(recipe.data, policy.context - recipe.response_limit(source_key)[1])
    for index in range(len(table)):
        try:
            tokens = table.prompt(index, chat, limit).token_ids.tolist()
        except TemplateFailure as failure:
            yield f"--- {failure}\n"
            continue
        if len(tokens) > limit:
            yield f"--- {table.origin(index)}: dropped, as too long\n"
        else:
            heading = f"--- {table.origin(index)}: {len(tokens)} tokens, and then the response is trained"
            yield f"{heading}\n{policy.tokenizer.decode(tokens)}{OPEN}…{CLOSE}\n"


def _tokens_and_marks(sequence: TokenSequence, is_scored: bool) -> tuple[list[int], list[bool]]:
    """Return a sequence's tokens, and for each whether it is trained or, if `is_scored`, read by the reward head."""
    if is_scored:
        return sequence.prompt.tolist(), [False] * (len(sequence.prompt) - 1) + [True]
    tokens = np.concatenate([sequence.prompt, sequence.response])
    marked = np.zeros(len(tokens), bool)
    marked[len(sequence.prompt) + sequence.actions] = True
    return tokens.tolist(), marked.tolist()


def _decode_with_marks(tokenizer: Any, tokens: list[int], marked: list[bool]) -> str:
    """Decode tokens, and put brackets around each run of marked ones."""
    parts, end, decoded = [], 0, ""
    for is_marked, run in itertools.groupby(marked):
        end += len(list(run))
        # Each run is decoded with all before it, since a decoder drops or adds spaces at the start of a text.
        start, decoded = len(decoded), tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        parts.append(f"{OPEN}{decoded[start:]}{CLOSE}" if is_marked else decoded[start:])
    return "".join(parts)
