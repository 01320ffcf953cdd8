"""`rlhf check --show`: the first rows of a recipe's data, as the model will see them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlhf.chat.rendering import TemplateFailure
from rlhf.config.offline import AnyRecipe, OfflineRecipe
from rlhf.config.recipe import Recipe
from rlhf.data.examples import OVERLONG, ExampleTable
from rlhf.data.sources import EVAL_SPLITS, TRAIN_SPLITS
from rlhf.data.table import Table
from rlhf.data.trial import require_working_templates
from rlhf.episodes.runner import EpisodeRunner
from rlhf.methods.offline.setup import encoder_for
from rlhf.models.pretrained import Pretrained
from rlhf.runtime.errors import InputError
from rlhf.runtime.text import printable
from rlhf.trainer.model_set import open_policy
from rlhf.types import Example, TokenSequence

OPEN, CLOSE = "⟦", "⟧"


def preview(recipe: AnyRecipe, count: int) -> Iterator[str]:
    """`count` rows of each training source or, with none, of each held-out one."""
    data = recipe.data
    if not data.train and not data.eval:
        raise InputError("--show needs data.train or data.eval.")
    policy, splits = open_policy(recipe), TRAIN_SPLITS if data.train else EVAL_SPLITS
    for source in data.train or data.eval.values():
        if isinstance(recipe, OfflineRecipe):
            shown = _examples(ExampleTable(source, splits, recipe, encoder_for(recipe, policy)), recipe, policy)
        else:
            shown = _prompts(Table(source, recipe.data, splits, require_reference=False), recipe, policy)
        yield from map(printable, itertools.islice(shown, count))


def _examples(table: ExampleTable, recipe: OfflineRecipe, policy: Pretrained) -> Iterator[str]:
    spec = recipe.algorithm.spec
    for index in range(len(table)):
        if not isinstance(example := table.draw(index), Example):
            cause = "too long" if example == OVERLONG else "its template fails"
            yield f"--- {table.origin(index)}: dropped, as {cause}\n"
            continue
        lines = []
        for name, side in zip((", chosen", ", rejected") if spec.reads_pairs else ("",), example.sides, strict=True):
            for number, sequence in enumerate(side, 1):
                tokens, marked = _marks(sequence, spec.scores)
                which = f", sequence {number} of {len(side)}" * (len(side) > 1)
                what = "the last is scored" if spec.scores else f"{sequence.length} trained"
                lines += [f"--- {example.origin}{name}{which}: {len(tokens)} tokens, {what}"]
                lines += [_text(policy.tokenizer, tokens, marked)]
        yield "\n".join(lines) + "\n"


def _prompts(table: Table, recipe: Recipe, policy: Pretrained) -> Iterator[str]:
    chat = EpisodeRunner(recipe, policy).chat
    require_working_templates(table, chat)
    table.report_unused(chat)
    limit = min(recipe.data.max_prompt_tokens or policy.context, policy.context - recipe.rollout.max_new_tokens)
    for index in range(len(table)):
        try:
            tokens = table.prompt(index, chat, limit).tokens
        except TemplateFailure as failure:
            yield f"--- {failure}\n"
            continue
        if len(tokens) > limit:
            yield f"--- {table.origin(index)}: dropped, as too long\n"
        else:
            heading = f"--- {table.origin(index)}: {len(tokens)} tokens, and then the response is trained"
            yield f"{heading}\n{policy.tokenizer.decode(tokens)}{OPEN}…{CLOSE}\n"


def _marks(sequence: TokenSequence, scored: bool) -> tuple[list[int], list[bool]]:
    tokens = sequence.prompt if scored else np.concatenate([sequence.prompt, sequence.response])
    marked = np.zeros(len(tokens), bool)
    marked[len(sequence.prompt) + sequence.actions - scored] = True
    return tokens.tolist(), marked.tolist()


def _text(tokenizer: Any, tokens: list[int], marked: list[bool]) -> str:
    """Each stretch is decoded with all before it, since a decoder drops or adds spaces at the start of a text."""
    parts, end, decoded = [], 0, ""
    for is_marked, stretch in itertools.groupby(marked):
        end += len(list(stretch))
        before, decoded = len(decoded), tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        parts.append(f"{OPEN}{decoded[before:]}{CLOSE}" if is_marked else decoded[before:])
    return "".join(parts)
